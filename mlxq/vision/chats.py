"""The chats about pictures on which a model is fitted or scored."""

from collections.abc import Iterator

from mlxq.errors import MlxqError
from mlxq.text.user_file import UserText
from mlxq.vision.opening import open_picture
from mlxq.vision.processor import PictureChat, Processed, Processor

_LONGEST_SIDE = 768  # pixels: a larger picture is thousands of tokens to some models
_FEWEST, _MOST = 2, 32


def drawn(text_file: str) -> Iterator[PictureChat]:
    from mlxq.vision.drawn import drawn_chats  # it imports Pillow

    return drawn_chats(text_file)


def users_chats(text: UserText) -> Iterator[PictureChat]:
    """Yield a file's chats, in an order of which any start is spread through it."""
    chats, file = text.picture_chats, text.path
    for place in sorted(range(len(chats)), key=lambda n: f"{n:032b}"[::-1]):
        chat = chats[place]
        if not all(name for _, name in chat.pictures):
            raise MlxqError(f"{file} has a chat with a picture that it does not name.")
        if any(chat.messages[owner]["role"] != "user" for owner, _ in chat.pictures):
            raise MlxqError(f"{file} has a picture in a message that is not the user's.")
        try:
            pictures = [
                (owner, open_picture(name, chat.folder, _LONGEST_SIDE))
                for owner, name in chat.pictures
            ]
        except MlxqError as error:
            raise MlxqError(f"In {file}: {error}") from error
        yield PictureChat(chat.messages, pictures, f"a chat in {file}")


def process_some(
    processor: Processor, chats: Iterator[PictureChat], tokens: int, count: int | None = None
) -> list[Processed]:
    """Return the first `count` chats, or else as many as make about `tokens` tokens."""
    found: list[Processed] = []
    for chat in chats:
        found.append(processor.process(chat))
        is_enough = len(found) >= _FEWEST and sum(len(each.ids) for each in found) >= tokens
        if len(found) == (count or _MOST) or (count is None and is_enough):
            break
    return found
