"""A model's multi-token prediction head, as the folder beside it that mlx-vlm drafts with.

Among the model's own tensors it would make older releases of mlx-lm shift the norms twice.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlx.utils import tree_flatten

from mlxq.conversion.layer_quantizer import LayerQuantizer
from mlxq.conversion.layer_writer import LayerWriter
from mlxq.conversion.plan import Plan, plan_layers
from mlxq.conversion.recipe import Recipe
from mlxq.conversion.solvers import Solver
from mlxq.converters.architectures.sanitize import sanitized
from mlxq.errors import MODEL_FAULTS, DamagedModel, MlxqError, cause_of
from mlxq.files.mlx_folder import CARD, CONFIG, holds_model, is_licence_file, is_tokenizer_file
from mlxq.files.staging import check_free_space, check_output
from mlxq.files.textfiles import read_json_object, write_files
from mlxq.formatting.lists import listed
from mlxq.listener import Listener, Quiet
from mlxq.models.mlx_vlm_bridge import INSTALL, DraftSplitter, is_installed
from mlxq.network.build import Network, checked_weights
from mlxq.network.layers import quantizable_layers
from mlxq.report.card import draft_head_card
from mlxq.tensors.checkpoint import Checkpoint, LazyTensor


def draft_output(output: Path) -> Path:
    whole = output.resolve() if output.name in ("", "..") else output
    return whole.with_name(f"{whole.name}-mtp")


def _holds_draft_head(folder: Path) -> bool:
    with suppress(MlxqError):
        return holds_model(folder) and "mtp" in str(
            read_json_object(folder / CONFIG).get("model_type")
        )
    return False


def check_draft_output(
    head: Plan | None, output: Path, force: bool, sources: list[Path], listener: Listener
) -> None:
    folder = draft_output(output)
    if not (is_head := _holds_draft_head(folder)) and head and holds_model(folder):
        raise MlxqError(
            f"{folder} holds another model, where this one's multi-token prediction head belongs. "
            "Choose another output with -o."
        )
    if head:
        check_output(folder, force=force, sources=sources)
    elif is_head:
        listener.warn(f"{folder} is an earlier model's prediction head, not this one's.")


def plan_draft_head(
    tensors: Mapping[str, LazyTensor], model: Plan, listener: Listener
) -> Plan | None:
    """Return the head's plan, at the model's usual format; None if there is none to keep."""
    if not tensors:
        return None
    left_out = "The model's multi-token prediction head is left out"
    if not is_installed():
        listener.note(f"{left_out}. mlx-vlm can draft with some: {INSTALL}")
        return None
    try:
        splitter = DraftSplitter.of(model.source_config)
        if splitter is None or not any(map(splitter.takes, tensors)):
            listener.note(f"{left_out}, as mlx-vlm drafts with none of this type.")
            return None
        network = _network(splitter, tensors)
    except DamagedModel:
        raise
    except (MlxqError, KeyError, *MODEL_FAULTS) as error:
        cause = error if isinstance(error, MlxqError) else f"mlx-vlm failed ({cause_of(error)})."
        listener.warn(f"{left_out}. {cause}")
        return None
    layers, usual = quantizable_layers(network.model), model.usual
    recipe = Recipe(quantize=False)
    if usual:
        routers = {name: None for name in layers if not splitter.quantizes(name)}
        recipe = Recipe(
            bits=usual.bits, group_size=usual.group_size, mode=usual.mode, layers=routers
        )
    return replace(plan_layers(network, layers, recipe, Quiet()), storage=model.storage)


def _network(splitter: DraftSplitter, tensors: Mapping[str, LazyTensor]) -> Network:
    taken = {name: tensor for name, tensor in tensors.items() if splitter.takes(name)}
    found, made_from = sanitized(splitter, taken)
    drafter = splitter.drafter()
    parameters = dict(tree_flatten(drafter.parameters()))
    if unlike := sorted(parameters.keys() ^ found.keys()):
        raise MlxqError(f"It and mlx-vlm's drafter differ on {listed(unlike, 3)}.")
    return Network(drafter, checked_weights(parameters, found, made_from), splitter.config)


def write_draft_head(plan: Plan, source: Checkpoint, folder: Path, searches: bool) -> None:
    """Write it uncalibrated. The model checks each guess, so the head's loss costs only speed."""
    check_free_space(folder, plan.size)
    kept = {
        n: data for n, data in source.files.items() if is_tokenizer_file(n) or is_licence_file(n)
    }
    write_files(folder, kept | {CARD: draft_head_card(source.origin).encode()})
    plan.write_config(folder)
    with LayerWriter(folder, plan, lambda name: None) as writer:
        layers, solver = quantizable_layers(plan.network.model), Solver(plan.storage)
        quantizer = LayerQuantizer(layers, plan, writer, solver if searches else None)
        quantizer.quantize_unseen(plan.formats)
        writer.finish()
