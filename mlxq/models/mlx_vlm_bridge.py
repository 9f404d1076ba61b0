"""Every use of mlx-vlm, whose classes run the towers. It is an extra, so it is imported late."""

import copy
import dataclasses
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear

from mlxq.errors import MlxqError, cause_of
from mlxq.models.config_values import check_values
from mlxq.models.corrections.ropes import correct_ropes
from mlxq.models.corrections.stock_config import text_section
from mlxq.models.corrections.vision import correct_picture_masks
from mlxq.models.corrections.windows import correct_reader_windows

Arrays = dict[str, mx.array]
ModelInputs = Mapping[str, Any]  # what a model takes beside the token ids

INSTALL = "pip install 'mlxq[vision]'"
LANGUAGE = "language_model."
PICTURE_PLACE = "\ud800"  # a lone surrogate, which no text that is accepted has
HEAD = f"{LANGUAGE}lm_head"

# Layers of which mlx-vlm has its own copy. mlxq knows them by mlx-lm's class.
_SAME_LAYERS = {
    ("mlx_vlm.models.switch_layers", "SwitchLinear"): SwitchLinear,
    ("mlx_vlm.models.mla", "MultiLinear"): MultiLinear,
}
_POSITIONS = ("_position_ids", "_rope_deltas")  # a language model keeps these between calls


def is_installed() -> bool:
    return importlib.util.find_spec("mlx_vlm") is not None


def require() -> None:
    if not is_installed():
        raise MlxqError(f"Pictures need mlx-vlm, which is not installed: {INSTALL}")


def claims_vision(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("vision_config"), dict) and bool(config["vision_config"])


def declared_keys(config: Mapping[str, Any]) -> dict[str, set[str]]:
    """Return the keys that mlx-vlm takes from each section of `config`; "" is its top level."""
    family = _family(config)
    classes = {"": "Model", **{f"{p.lower()}_config": p for p in ("Text", "Vision", "Audio")}}
    return {
        section: {field.name for field in dataclasses.fields(found)}
        for section, name in classes.items()
        if dataclasses.is_dataclass(found := getattr(family, f"{name}Config", None))
    }


class Towers(nn.Module):
    """Mixed into mlx-vlm's whole model, so that a call ends where the language model begins."""

    language_model: Any

    def __call__(self, ids: mx.array, **processed: Any) -> dict[str, Any]:
        """Return the keywords with which a `LanguageModel` reads `ids` and their pictures."""
        _set_positions(self.language_model, {})
        pixels = processed.pop("pixel_values")
        features = self.get_input_embeddings(ids, pixels, **processed).to_dict()
        if features["inputs_embeds"].shape[:2] != ids.shape or any(
            features.get(key) is not None
            for key in ("cross_attention_states", "decoder_inputs_embeds")
        ):
            raise MlxqError("This model does not read a picture as tokens, which mlxq needs.")
        positions = {key: getattr(self.language_model, key, None) for key in _POSITIONS}
        kinds = {key: value for key, value in processed.items() if key.endswith("token_type_ids")}
        return {k: v for k, v in (features | positions | kinds).items() if v is not None}

    @property
    def layers(self) -> list[nn.Module]:
        """The towers' blocks."""
        return [
            module
            for name, module in self.named_modules()
            if re.fullmatch(r"([^.]*[^.\d][^.]*\.)+\d+", name)
            and not name.startswith(LANGUAGE)
            and module.children()
        ]

    @property
    def classes(self) -> set[type]:
        """mlx-vlm's classes that the towers are made of."""
        parts = (part for name, part in self.named_modules() if not name.startswith(LANGUAGE[:-1]))
        found = {base for part in parts for base in type(part).__mro__}
        return {each for each in found if each.__module__.startswith("mlx_vlm.")}

    def sanitize(self, weights: Arrays) -> Arrays:
        """Run each `sanitize` that mlx-vlm runs at loading."""
        for sanitize in self._sanitizers():
            weights = sanitize(weights)
        is_tied = "_tied_head" in vars(self)
        return {k: v for k, v in weights.items() if not (is_tied and k.startswith(f"{HEAD}."))}

    def tie_head(self, embedding: str) -> None:
        """Use the embedding as the head, in a class that always has a head of its own."""
        del self.language_model["lm_head"]
        self.language_model.lm_head = lambda x: _module_at(self, embedding).as_linear(x)
        self._tied_head = True


class LanguageModel(nn.Module):
    """The language model of `towers`, which is called as mlx-lm's models are."""

    def __init__(self, towers: Towers) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.language_model = towers.language_model
        self._sanitize = towers.sanitize
        self.eval()

    def __call__(self, ids: mx.array, cache: list[Any] | None = None, **seen: Any) -> mx.array:
        if seen or cache is None:
            _set_positions(self.language_model, {key: seen.pop(key, None) for key in _POSITIONS})
        seen = {key: copy.copy(value) for key, value in seen.items()}  # some scale them in place
        logits: mx.array = self.language_model(ids, cache=cache, **seen).logits
        return logits

    @property
    def layers(self) -> Any:
        return self.language_model.layers

    @property
    def quant_predicate(self) -> Any:
        return getattr(self.language_model, "quant_predicate", None)

    def make_cache(self) -> Any:
        _set_positions(self.language_model, {})
        return _part("models.cache").make_prompt_cache(self.language_model)

    def sanitize(self, weights: Arrays) -> Arrays:
        return {k: v for k, v in self._sanitize(weights).items() if k.startswith(LANGUAGE)}

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for module in self.modules():
            # Outside training, it takes a few tokens one by one, or past its layers' own code.
            if isinstance(module, _part("models.switch_layers").SwitchGLU):
                module.train()
        return self


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Stands in for mlx-lm's ModelArgs, for a type that only mlx-vlm has."""

    whole_config: Mapping[str, Any]

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Arguments":
        return cls(config)


def language_classes(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return a Model and ModelArgs for the language model of a type that mlx-lm lacks."""
    _family(config)
    return lambda arguments: LanguageModel(build_towers(arguments.whole_config)), Arguments


def build_towers(config: Mapping[str, Any]) -> Towers:
    """Return mlx-vlm's whole model of `config`. Its random weights are never computed."""
    family, utils = _family(config), _part("utils")
    check_values(config, "The config", with_towers=True)
    settings = copy.deepcopy({k: v for k, v in config.items() if "quantization" not in k})
    sections = ("text", "vision", "perceiver", "projector", "audio")
    try:
        arguments = family.ModelConfig.from_dict(settings)
        arguments = utils.update_module_configs(arguments, family, settings, sections)
        model = family.Model(arguments)
        language_model = model["language_model"]
    except Exception as error:  # the classes check little, so a bad value can raise anything
        raise MlxqError(
            f"mlx-vlm cannot build a {config['model_type']} model from this config "
            f"({cause_of(error)})."
        ) from error
    correct_ropes(language_model, text_section(config))
    correct_reader_windows(language_model, text_section(config))
    correct_picture_masks(language_model)
    base = type(model)

    def sanitizers(towers: Towers) -> list[Any]:
        parts = [getattr(family, f"{kind}Model", ()) for kind in ("Vision", "Language", "Audio")]
        members = [*towers.values(), language_model]
        found = [next((m for m in members if isinstance(m, part)), None) for part in parts]
        own = [base.sanitize.__get__(towers)] if hasattr(base, "sanitize") else []
        return own + [part.sanitize for part in found if hasattr(part, "sanitize")]  # type: ignore[union-attr]

    model.__class__ = type(base.__name__, (Towers, base), {"_sanitizers": sanitizers})
    towers: Towers = _with_familiar_layers(model)
    return towers


def is_left_float(layer: str) -> bool:
    """Return whether mlx-vlm's own converter would leave this layer outside the language model."""
    return bool(_part("utils").skip_multimodal_module(layer))


def expert_modules() -> list[ModuleType]:
    """Return mlx-vlm's copy of mlx-lm's `switch_layers`, if any model can be using it."""
    return list(filter(None, [sys.modules.get("mlx_vlm.models.switch_layers")]))


def load_processor(folder: Path, config: Mapping[str, Any], trust_remote_code: bool) -> Any:
    _family(config)  # importing it gives transformers a processor that needs no PyTorch
    return _part("utils").load_processor(
        folder, add_detokenizer=False, trust_remote_code=trust_remote_code, local_files_only=True
    )


def render_chat(
    processor: Any,
    config: Mapping[str, Any],
    messages: Sequence[Any],
    counts: Sequence[int],
    variables: Mapping[str, Any],
) -> str:
    """Return a chat as text, with `counts` pictures in its messages.

    A picture goes where PICTURE_PLACE stands, and else where mlx-vlm would put it.
    """
    prompts = _part("prompt_utils")

    def shaped(text: str, role: str, count: int, offset: int) -> Any:
        return prompts.get_message_json(
            config["model_type"],
            text,
            role,
            skip_image_token=count == 0,
            skip_audio_token=True,
            num_images=count,
            image_offset=offset,
        )

    def picture(offset: int) -> Any:
        """Return what stands for one picture: parts of a message, or a text."""
        turn = shaped(PICTURE_PLACE, "user", 1, offset)
        content = turn["content"] if isinstance(turn, dict) else turn
        if isinstance(content, str):
            return content.replace(PICTURE_PLACE, "")
        return [part for part in content if part["type"] != "text"]

    def spelt(shown: Any) -> str:
        """Return a picture as the template writes it for a user. Few do so for a tool."""
        if isinstance(shown, str):
            return shown
        edge = {"type": "text", "text": PICTURE_PLACE}
        turn = {"role": "user", "content": [edge, *shown, edge]}
        return str(prompts.get_chat_template(processor, [turn], False)).split(PICTURE_PLACE)[1]

    def turn_of(message: Any, count: int, offset: int) -> Any:
        role, texts = message["role"], message["content"].split(PICTURE_PLACE)
        if len(texts) == 1:
            return shaped(texts[0], role, count, offset)
        texts += [""] * (count + 1 - len(texts))
        shown = [picture(offset + n) for n in range(count)]
        if role != "user" or isinstance(shown[0], str):
            runs = zip(texts, [*map(spelt, shown), ""], strict=True)
            return shaped("".join(text + mark for text, mark in runs), role, 0, offset)
        worded = ([{"type": "text", "text": text}] if text else [] for text in texts)
        parts: Any = zip(worded, [*shown, []], strict=True)
        return {"content": [part for words, marks in parts for part in (*words, *marks)]}

    turns = [turn_of(m, counts[place], sum(counts[:place])) for place, m in enumerate(messages)]
    # It keeps only the role and the content, and a message may have tool calls too.
    turns = [{**m, **t} if isinstance(t, dict) else t for m, t in zip(messages, turns, strict=True)]
    asks = messages[-1]["role"] != "assistant"
    return str(prompts.get_chat_template(processor, turns, asks, **variables))


def process(
    processor: Any, config: Mapping[str, Any], text: str, pictures: Sequence[Any]
) -> tuple[list[int], dict[str, Any]]:
    """Return the ids of `text` with each picture's tokens, and what `Towers` takes beside them."""
    utils = _part("utils")
    processed = utils.prepare_inputs(
        processor,
        images=list(pictures),
        prompts=text,
        image_token_index=config.get("image_token_index"),
        add_special_tokens=utils.should_add_special_tokens(config["model_type"], processor),
    )
    processed.pop("attention_mask", None)  # one text has no padding
    return mx.array(processed.pop("input_ids"))[0].tolist(), processed  # type: ignore[return-value]


class DraftSplitter(nn.Module):
    """Takes a model's multi-token prediction tensors to the drafter that mlx-vlm reads."""

    def __init__(self, splitter: Any, config: Mapping[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        text = splitter.read_text_config(copy.deepcopy(dict(config)))
        tied = text.get("tie_word_embeddings", splitter.tie_word_embeddings_default)
        vars(self).update(_splitter=splitter, _text=text)
        vars(self)["config"] = {
            "model_type": splitter.output_model_type,
            "text_config": text,
            "block_size": splitter.depth(text) + splitter.block_size_extra,
            "tie_word_embeddings": bool(tied),
            **splitter.extra_config(text),
        }

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "DraftSplitter | None":
        find = _part("speculative.drafters.mtp_split").get_mtp_splitter
        splitter = find(source_config=dict(config))
        return None if splitter is None else cls(splitter, config)

    def takes(self, name: str) -> bool:
        return bool(self._splitter.select_keys(name, self._text))

    def quantizes(self, layer: str) -> bool:
        return bool(self._splitter.should_quantize_key(f"{layer}.weight"))

    def sanitize(self, weights: Arrays) -> Arrays:
        return dict(self._splitter.transform(weights, self._text, source_is_mlx=False))

    def drafter(self) -> nn.Module:
        family = _part("utils").get_model_and_args(self.config)[0]
        model = family.Model(family.ModelConfig.from_dict(copy.deepcopy(self.config)))
        drafter: nn.Module = _with_familiar_layers(model)
        return drafter


def _with_familiar_layers(model: Any) -> Any:
    for module in model.modules():
        if same := _SAME_LAYERS.get((type(module).__module__, type(module).__name__)):
            module.__class__ = same
    model.eval()
    return model


@contextmanager
def own_positions(network: Any, positions: dict[str, Any]) -> Iterator[None]:
    """Run `network` with one text's `positions`, and update them, so that texts can take turns."""
    language_model: Any = getattr(network, "language_model", None)
    _set_positions(language_model, positions)
    yield
    positions.update({key: getattr(language_model, key, None) for key in _POSITIONS})


def _set_positions(language_model: nn.Module, positions: Mapping[str, Any]) -> None:
    for key in _POSITIONS:
        if hasattr(language_model, key):
            setattr(language_model, key, positions.get(key))


def _module_at(model: Any, name: str) -> Any:
    for key in name.split("."):
        model = model[key]
    return model


def _family(config: Mapping[str, Any]) -> Any:
    """Return mlx-vlm's package for the model's type."""
    kind, utils = str(config.get("model_type")), _part("utils")
    name = utils.MODEL_REMAPPING.get(kind, kind)
    if re.fullmatch(r"[A-Za-z0-9]\w*", name) and importlib.util.find_spec(f"mlx_vlm.models.{name}"):
        family = _part(f"models.{name}")
        if hasattr(family, "Model") and hasattr(family, "ModelConfig"):
            return family
    raise MlxqError(f"The config's model_type is {kind!r}, which mlx-vlm does not run.")


def _part(name: str) -> Any:
    require()
    try:
        return importlib.import_module(f"mlx_vlm.{name}")
    except ImportError as error:
        raise MlxqError(f"mlx-vlm cannot be imported ({error}). Try {INSTALL}") from error
