"""Everything that a conversion settles before it writes: the source, the text and the plan."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

from mlxq.conversion.calibration.splits import (
    WINDOW_TOKENS,
    CalibrationText,
    calibration_text,
    evenly_spaced,
)
from mlxq.conversion.constant_logits import refuse_constant_logits
from mlxq.conversion.draft_head import check_draft_output, plan_draft_head
from mlxq.conversion.dtype import choose_storage, wanted_storage
from mlxq.conversion.forecast.memory import peak_bytes, warn_if_short_of_memory
from mlxq.conversion.mixed_precision.budget import Budget, budget_for
from mlxq.conversion.mixed_precision.fit import Fit, Kept, without_fit
from mlxq.conversion.passthrough import kept_packings, other_format
from mlxq.conversion.plan import Plan, plan_layers
from mlxq.conversion.recipe import Recipe
from mlxq.conversion.request import ConversionRequest
from mlxq.conversion.vision import VisionSetup, prepare_vision
from mlxq.converters.source import open_checkpoint
from mlxq.device import full_precision
from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CARD, holds_model, is_processor_file
from mlxq.files.staging import check_output
from mlxq.formatting.lists import listed
from mlxq.hub.outline import stand_in_for
from mlxq.listener import Listener, Quiet
from mlxq.models.context_limit import vocabulary_rows
from mlxq.network.build import build_network
from mlxq.network.cache_size import CacheBytes, cache_growth
from mlxq.network.layers import Layer, quantizable_layers
from mlxq.network.plain_rounding import nearest_stock_format, stock_formats
from mlxq.network.run_memory import context_for, warn_of_shorter_context
from mlxq.network.streaming import StreamedNetwork
from mlxq.quantize.formats import WeightFormat
from mlxq.quantize.storage import Storage
from mlxq.report.card import edited_card, renewed_card
from mlxq.report.command import Command
from mlxq.tensors.checkpoint import Checkpoint
from mlxq.text.portable import portable_files
from mlxq.text.tokenizer import Tokenizer, load_tokenizer
from mlxq.text.user_file import read_user_file
from mlxq.text.windows import Windows, calibration_windows
from mlxq.version import __version__

_RANGE_TOKENS = 512  # enough to see how large a model's values get


@dataclass(frozen=True)
class Job:
    request: ConversionRequest
    checkpoint: Checkpoint
    streamed: StreamedNetwork
    tokenizer: Tokenizer
    text: CalibrationText | None  # if the method takes any
    plan: Plan  # uniform, until the sweeps have spent any budget
    budget: Budget | None
    memory: int  # the bytes that it is expected to need
    vision: VisionSetup | None  # if the folder is to hold towers
    draft_head: Plan | None
    output: Path
    command: Command

    @property
    def most_bytes(self) -> int:
        """The size of the weight files, which mixed precision may fall a little short of."""
        return self.budget.most_bytes(self.plan) if self.budget else self.plan.size

    @property
    def context(self) -> int:
        """The tokens that the memory to run is given for."""
        return context_for(self.plan.network, self.request.recipe.context)

    @cached_property
    def cache(self) -> CacheBytes | None:
        return cache_growth(self.streamed, self.plan.dtype)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """The towers' layers that can be quantized, and the language model's."""
        return (self.vision.layers if self.vision else {}) | self.streamed.layers

    @property
    def layers_to_solve(self) -> set[str]:
        planned = {name for name, each in self.plan.formats.items() if each}
        return planned.union(self.budget.sizes if self.budget else ()) - self.plan.carried.keys()

    @property
    def towers(self) -> StreamedNetwork | None:
        """Their network, if calibration pictures are to go through it."""
        vision = self.vision
        return vision.streamed.towers if vision and vision.streamed and vision.chats else None

    @cached_property
    def plain(self) -> Plan:
        """What `mlx_lm.convert -q` would write at these bits, or for a budget at the nearest."""
        plan, usual = self.plan, self.plan.nominal or self.request.recipe.format
        if self.request.recipe.has_budget:
            usual = _nearest_format(plan, self.budget)
        carried = {name: plan.formats[name] for name in plan.carried}
        formats = dict.fromkeys(self.streamed.layers) | stock_formats(self.streamed, usual)
        return plan.with_formats(formats | carried)

    @property
    def fingerprint(self) -> str:
        """The same for two runs, on any machines, that are asked for the same thing."""
        shapes = {name: tensor.shape for name, tensor in self.plan.weights.items()}
        facts = (
            __version__,
            self.request.recipe.method,
            self.plan.config(),
            self.most_bytes,
            shapes,
        )
        parts = (self.text.fitted, self.text.probed, self.text.scored) if self.text else ()
        text = b"".join(part.tobytes() for part in parts if part is not None)
        pictures = [chat.digest for chat in self.vision.chats] if self.vision else []
        return hashlib.sha256(b"".join([repr(facts).encode(), text, *pictures])).hexdigest()


@full_precision()
def prepare(
    request: ConversionRequest, listener: Listener, writes: bool = True, dry_run: bool = False
) -> list[Job]:
    """Return a job for each folder. They share all but their plans."""
    recipe, members = request.recipe, request.members()
    # A plan needs only the headers, so it may be made of files that hold no more.
    options = request.options if writes else replace(request.options, allow_zeros=True)
    checkpoint = open_checkpoint(request.source, options, listener)
    origin = checkpoint.origin
    network = build_network(checkpoint, listener)
    layers = quantizable_layers(network.model)
    # Looking for a trained grid would cost an outline several requests for each layer.
    is_remote = recipe.stream or any(map(stand_in_for, origin.weight_files))
    probed = network.without_values() if is_remote else network
    network = network.without_values() if dry_run else network
    packings = [kept_packings(checkpoint, probed, layers, without_fit(m.recipe)) for m in members]
    outputs = [
        each.output_for(origin, other_format(kept, network.weights, each.recipe))
        for each, kept in zip(members, packings, strict=True)
    ]
    if request.widths and request.output and holds_model(request.output):
        raise MlxqError(
            f"{request.output} holds a model. With several --bits, -o names a folder that gets "
            "one folder for each."
        )
    for output in outputs if writes else ():
        check_output(output, force=request.force, sources=request.inputs(origin))
        edited_card(output)  # one that cannot be read is refused before the work
    trusted = request.options.trust_remote_code
    tokenizer = load_tokenizer(checkpoint.files, checkpoint.config, trusted, name=request.source)
    streamed = StreamedNetwork(network)
    if writes:
        refuse_constant_logits(streamed, options.allow_zeros, listener)
    _warn_of_chat_faults(tokenizer, streamed, listener)
    text = None
    tokens = recipe.calibration_tokens or recipe.method.tokens_for(streamed.wiring.filling)
    file = read_user_file(recipe.calibration, tokens, listener) if recipe.calibration else None
    if recipe.calibrates:
        text = calibration_text(streamed, tokenizer, file, recipe, tokens, listener)
    files = portable_files(checkpoint.files, checkpoint.config, tokenizer, trusted, listener)
    vision = prepare_vision(request, network, files, file, listener)
    files = {name: data for name, data in files.items() if vision or not is_processor_file(name)}
    checkpoint = replace(checkpoint, files=files)
    memory = peak_bytes(streamed, recipe, text, files, vision)
    warn_if_short_of_memory(memory, streamed, recipe, listener)

    def sample() -> Windows:
        if text:
            return evenly_spaced(text.fitted, _RANGE_TOKENS)
        length = network.window_length(WINDOW_TOKENS)
        return calibration_windows(tokenizer, None, _RANGE_TOKENS, length, Quiet(listener))

    @cache
    def storage(carries: bool) -> Storage:
        if dry_run:  # the check could only turn one 16-bit type into the other
            return wanted_storage(streamed, recipe.dtype)
        vision_model, weights = vision.streamed if vision else None, plan.weights
        text = None if recipe.stream else sample
        return choose_storage(
            streamed, vision_model, weights, recipe.dtype, carries, text, listener
        )

    def planned(recipe: Recipe, kept: Kept, listener: Listener) -> Plan:
        float_only, head = streamed.wiring.float_only, streamed.head
        found = plan_layers(
            network, streamed.layers, recipe, listener, float_only, vision, kept, head
        )
        return replace(found, storage=wanted_storage(streamed, recipe.dtype))

    warn_of_shorter_context(network, recipe.context, listener)
    jobs = []
    for each, own, output in zip(members, packings, outputs, strict=True):
        command, settled, kept = each.command(keeps_formats=bool(own)), each.recipe, own
        if fit := Fit.of(settled, streamed):
            settled, kept = fit.settled(settled, kept, partial(planned, listener=Quiet()))
        plan = planned(settled, kept, listener)
        _warn_of_second_loss(request, checkpoint, plan, listener)
        plan = replace(plan, storage=storage(bool(plan.carried)))
        small_files = {**checkpoint.files, CARD: renewed_card("", output)}
        budget = budget_for(plan, settled, small_files, None if recipe.stream else vision, fit)
        about = replace(plan, nominal=_nearest_format(plan, budget)) if settled.has_budget else plan
        draft_head = plan_draft_head(checkpoint.draft_tensors, about, listener)
        if writes:
            check_draft_output(draft_head, output, request.force, request.inputs(origin), listener)
        jobs.append(Job(
            replace(each, recipe=settled), checkpoint, streamed, tokenizer, text, plan, budget,
            memory, vision, draft_head, output, command,
        ))  # fmt: skip
    return jobs


def _nearest_format(plan: Plan, budget: Budget | None) -> WeightFormat:
    """Return the uniform format of about the size that a budget will give."""
    size = budget.most_bytes(plan) if budget else plan.size
    return nearest_stock_format(8 * (size - plan.vision_bytes) / plan.parameters)


def _warn_of_second_loss(
    request: ConversionRequest, checkpoint: Checkpoint, plan: Plan, listener: Listener
) -> None:
    if checkpoint.quantized:
        listener.warn(
            f"{request.source} is already quantized, so its loss is kept and is not in the report. "
            "Convert the original if you can."
        )
        return
    packings = {name: plan.weights[f"{name}.weight"].packing for name in plan.formats}
    packed = (name for name, packing in packings.items() if packing and packing.table)
    if again := [name for name in packed if plan.formats[name] and name not in plan.carried]:
        listener.warn(
            f"{request.source} is already quantized, and {len(again):,} of its layers are expanded "
            f"and rounded again: {listed(again, 2)}. The two losses add up, and the report sees "
            "only the second."
        )


def _warn_of_chat_faults(
    tokenizer: Tokenizer, streamed: StreamedNetwork, listener: Listener
) -> None:
    """The tokenizer's files are copied as they are, so these would only show in generation."""
    if tokenizer.has_chat_template:
        try:
            tokenizer.render_chat(
                [{"role": "user", "content": "Hello"}], add_generation_prompt=True
            )
        except MlxqError as error:
            listener.warn(f"{error} (on a plain user message). Generating may need --raw.")
    rows = vocabulary_rows(streamed.network.model)
    if rows is not None and (tokenizer.backend.eos_token_id or 0) >= rows:
        listener.warn(
            f"The eos_token of {tokenizer.name}, {tokenizer.backend.eos_token!r}, is not among the "
            "model's tokens, so it will never end an answer."
        )
