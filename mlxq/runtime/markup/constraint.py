"""The tokens that keep an answer within a grammar, by llguidance."""

import functools
import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from mlxq import limits
from mlxq.errors import MlxqError, cause_of
from mlxq.files.textfiles import parse_json
from mlxq.runtime.markup.detection import Markup
from mlxq.runtime.markup.grammar import Grammar, Shape
from mlxq.runtime.markup.reader import Stage
from mlxq.runtime.markup.schemas import count_parts
from mlxq.text.tokenizer import Tokenizer


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> NDArray[np.bool_]:
        """Return, for each token of the vocabulary, whether it may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise MlxqError(f"The schema cannot be followed: {_cause(self._matcher)}.")
        return np.unpackbits(mask, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


class Constraints:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, markup: Markup, vocabulary: int) -> None:
        self._tokenizer, self._markup, self._size = tokenizer, markup, vocabulary

    def compile(self, shape: Shape, stage: Stage) -> Constraint | None:
        """Return the constraint, or None if it would hold the answer to nothing."""
        _check_size(shape)
        markup = self._markup
        grammar = Grammar(markup.marks, self._vocabulary.is_special_token)
        spellings = markup.calls.spellings if shape.functions and markup.calls else ()
        calls = spellings[0] if spellings else None
        is_framed = markup.reasoning and markup.reasoning.answer_opening
        if shape.allows_text and not (calls and (is_framed or grammar.starts_with_token(calls))):
            return None
        if shape.functions and not calls:
            raise MlxqError(f"mlxq cannot force the tool calls of {self._tokenizer.name}.")
        try:
            lark = grammar.lark(shape, markup.reasoning, calls, stage)
        except (TypeError, ValueError, RecursionError) as error:
            raise MlxqError(f"The schema is not valid ({cause_of(error)}).") from None
        bounds = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=bounds)
        matcher.compute_bitmask()  # one that is too complex fails here, before any answer
        if matcher.is_error():
            raise MlxqError(f"The schema cannot be compiled: {_cause(matcher)}.")
        return Constraint(matcher)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        tokenizer = self._tokenizer
        ends, size = self._markup.end_ids, max(self._size, len(tokenizer))
        try:
            stored = tokenizer.backend.backend_tokenizer.to_str()
            return LLTokenizer(stored, n_vocab=size, eos_token=sorted(t for t in ends if t < size))
        except (AttributeError, ValueError) as error:
            raise MlxqError(
                f"The tokenizer of {tokenizer.name} cannot be held to a schema ({cause_of(error)})."
            ) from None


def _check_size(shape: Shape) -> None:
    schemas = [shape.json_schema, *(each.get("parameters") for each in shape.functions)]
    try:
        texts = [*map(json.dumps, schemas)]
    except (TypeError, ValueError, RecursionError) as error:
        raise MlxqError(f"The schema is not JSON ({cause_of(error)}).") from None
    if sum(map(len, texts)) > limits.SCHEMA_BYTES:
        raise MlxqError(f"The schema is over the limit of {limits.SCHEMA_BYTES:,} bytes.")
    # llguidance recurses through properties and references, and a stack overflow would be fatal.
    for text in texts:
        if count_parts(parse_json(text, "The schema")) > limits.SCHEMA_PARTS:
            raise MlxqError(f"The schema is over the limit of {limits.SCHEMA_PARTS:,} parts.")


def _cause(matcher: Any) -> str:
    """Return llguidance's error without its listing of the grammar, which the user never saw."""
    first = str(matcher.get_error()).partition("\n")[0]
    return first.partition("failed to compile JSON schema: ")[2][:300].rstrip(".") or first[:300]
