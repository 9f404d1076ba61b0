"""The parts of an answer, in the order in which they are read."""

import secrets
import string
from dataclasses import dataclass, field

CALL_ID_LENGTH = 9  # Mistral's templates take no other


def new_call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str
    id: str = field(default_factory=new_call_id)


@dataclass(frozen=True)
class Arguments:
    text: str  # the next piece of one JSON object


@dataclass(frozen=True)
class CallEnd:
    is_whole: bool  # if not, what the model wrote follows as Text


Event = Text | Reasoning | CallStart | Arguments | CallEnd


@dataclass
class Part:
    """A run of text or of reasoning, or one call with its arguments as `text`."""

    start: Text | Reasoning | CallStart
    text: str = ""
    is_whole: bool = True


class Answer:
    """Gathers events into parts."""

    def __init__(self) -> None:
        self.parts: list[Part] = []

    def add(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self.parts.append(Part(event, is_whole=False))
        elif isinstance(event, CallEnd):
            self.parts[-1].is_whole = event.is_whole
        elif isinstance(event, Arguments) or (
            self.parts and type(self.parts[-1].start) is type(event)
        ):
            self.parts[-1].text += event.text
        else:
            self.parts.append(Part(event, event.text))

    def joined(self, kind: type[Text | Reasoning]) -> str:
        return "".join(part.text for part in self.parts if isinstance(part.start, kind))

    @property
    def calls(self) -> list[tuple[CallStart, str]]:
        """Return each whole call, with its arguments as JSON."""
        whole = (part for part in self.parts if part.is_whole)
        return [(part.start, part.text) for part in whole if isinstance(part.start, CallStart)]
