"""A model's own processor, which turns a chat with pictures into tokens and pixels."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxq.arrays import view
from mlxq.errors import MlxqError, cause_of
from mlxq.files.mlx_folder import CONFIG, is_processor_file
from mlxq.files.scratch import scratch_folder
from mlxq.models import mlx_vlm_bridge
from mlxq.patches import without_warnings
from mlxq.text.tokenizer import Message, is_read_by_tokenizer, lone_template

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class PictureChat:
    messages: Sequence[Message]  # each with its text alone
    pictures: Sequence[tuple[int, "Image"]]  # the place of a message, and a picture in it
    name: str = "a picture"  # for a message
    variables: Mapping[str, Any] = field(default_factory=dict)  # tools and the template's options


@dataclass(frozen=True)
class Processed:
    ids: list[int]
    inputs: Mapping[str, Any]  # the pixels, and what else the towers take
    answer_tokens: int = 0  # how many of the last ids are the chat's final answer

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.ids).encode())
        for array in self._arrays:
            digest.update(view(array).tobytes())
        return digest.digest()

    @property
    def _arrays(self) -> list[mx.array]:
        leaves = dict(tree_flatten(dict(self.inputs))).values()
        return [leaf for leaf in leaves if isinstance(leaf, mx.array)]

    def start(self, length: int) -> "Processed":
        """Return the first `length` tokens, which must hold all the pictures."""
        whole = (1, len(self.ids))
        inputs = {
            key: value[:, :length] if getattr(value, "shape", None) == whole else value
            for key, value in self.inputs.items()
        }
        return Processed(self.ids[:length], inputs)


class Processor:
    def __init__(
        self,
        files: Mapping[str, bytes],
        config: Mapping[str, Any],
        trust_remote_code: bool,
        name: str,
        splits: bool = True,
    ) -> None:
        """Unless it `splits`, a picture is read whole, and not also as many enlarged tiles."""
        self._config, self._name = config, name
        if not any(map(is_processor_file, files)):
            raise MlxqError(f"{name} has no preprocessor_config.json or processor_config.json.")
        needed = {
            file: data
            for file, data in files.items()
            if is_processor_file(file) or is_read_by_tokenizer(file, trust_remote_code)
        } | {CONFIG: json.dumps(config).encode(), **lone_template(files)}
        if not trust_remote_code:
            needed = {file: _without_code(file, data) for file, data in needed.items()}
        with scratch_folder(needed) as folder, without_warnings:
            try:
                self._backend = mlx_vlm_bridge.load_processor(folder, config, trust_remote_code)
                self._backend.image_processor  # noqa: B018 (a bare tokenizer is its fallback)
            except MlxqError:
                raise
            except Exception as error:
                cause = cause_of(error).replace(str(folder), name)
                raise MlxqError(f"The processor of {name} cannot be loaded ({cause}).") from error
        if not splits and hasattr(self._backend.image_processor, "do_image_splitting"):
            self._backend.image_processor.do_image_splitting = False

    def process(self, chat: PictureChat) -> Processed:
        """Return a chat up to the end of its last answer, or to where the next answer starts."""
        owners = [owner for owner, _ in chat.pictures]
        counts = [owners.count(place) for place in range(len(chat.messages))]
        last, pictures = chat.messages[-1], [picture for _, picture in chat.pictures]
        answer = last["content"].strip() if last["role"] == "assistant" else ""
        try:
            text = mlx_vlm_bridge.render_chat(
                self._backend, self._config, chat.messages, counts, chat.variables
            )
            if answer and answer in text:
                text = text[: text.rindex(answer) + len(answer)]
            ids, inputs = mlx_vlm_bridge.process(self._backend, self._config, text, pictures)
            counted = self._backend.tokenizer.encode(answer, add_special_tokens=False)
        except Exception as error:  # templates and processors raise anything
            raise MlxqError(
                f"The processor of {self._name} failed on {chat.name} ({cause_of(error)})."
            ) from error
        if self._marks and self._marks.isdisjoint(ids):
            raise MlxqError(f"The chat template of {self._name} leaves the picture out.")
        return Processed(ids, inputs, len(counted))

    def pictures_end(self, ids: Sequence[int]) -> int:
        """Return a length, short of the last token, that holds every picture's tokens."""
        places = [place for place, token in enumerate(ids) if token in self._marks]
        return min(places[-1] + 2 if places else len(ids), len(ids) - 1)

    @property
    def _marks(self) -> set[int]:
        stated = map(self._config.get, ("image_token_id", "image_token_index"))
        return {token for token in stated if isinstance(token, int)}


def _without_code(file: str, data: bytes) -> bytes:
    """Drop each `auto_map` from a config. Some of mlx-vlm's loaders trust them unasked."""
    if not file.endswith("config.json"):
        return data
    stated = json.loads(data, object_hook=lambda o: {k: o[k] for k in o if k != "auto_map"})
    return json.dumps(stated).encode()
