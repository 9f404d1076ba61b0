"""Turning tokens into text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from mlxq.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes each token beside the one before it, since a decoder treats a first token specially.

    `lead_in` is the end of the text that is being continued, so that a first space is kept.
    """

    def __init__(self, tokenizer: Tokenizer, lead_in: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._settle(list(lead_in))

    def add(self, token: int) -> str:
        """The new text, which is empty while a character still lacks some of its bytes."""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._settle(self._pending)
        return text

    def finish(self) -> str:
        """What is left, less a character that was cut off."""
        return self._pending_text().rstrip(_INCOMPLETE)

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._settled + self._pending)
        if text.startswith(self._settled_text):
            return text[len(self._settled_text) :]
        return self._tokenizer.decode(
            self._pending
        )  # a stray byte spoils the run of bytes it joins

    def _settle(self, tokens: list[int]) -> None:
        self._settled, self._pending = tokens, []
        self._settled_text = self._tokenizer.decode(tokens)


class StopFilter:
    """Holds text back for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped: str | None = None  # the string that ended the text
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (end, self.stopped), self._held = min(found), ""
            return text[:end]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self, text: str) -> str:
        """Return the rest of `text` and all that was held back."""
        rest, self._held = self.add(text) + self._held, ""
        return rest
