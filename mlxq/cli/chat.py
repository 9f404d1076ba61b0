"""`mlxq chat`."""

import contextlib
import importlib
import io
import os
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mlxq.cli import generation_flags as flags
from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener, say
from mlxq.cli.live_text import stream_text
from mlxq.errors import MlxqError

if TYPE_CHECKING:
    from PIL.Image import Image

    from mlxq.runtime.conversation import Conversation
    from mlxq.runtime.model import LoadedModel


def command(
    model: flags.Model = None,
    images: flags.Images = None,
    system_prompt: flags.SystemPrompt = None,
    max_tokens: flags.MaxTokens = 1024,
    temp: flags.Temp = 0.0,
    top_p: flags.TopP = 1.0,
    top_k: flags.TopK = 0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    lookup: flags.Lookup = None,
    draft: flags.Draft = None,
    kv_bits: flags.KvBits = None,
    revision: source_flags.Revision = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
    model_alias: flags.ModelAlias = None,
) -> None:
    """Talk with a model, one line at a time."""
    from mlxq.runtime.conversation import Conversation
    from mlxq.runtime.distributed.leader import leading
    from mlxq.runtime.options import GenerationOptions
    from mlxq.runtime.prompts import open_pictures

    name = flags.model_name(model, model_alias)
    options = GenerationOptions(
        max_tokens, temp, top_p, top_k, min_p, repetition_penalty, seed, stop or (), lookup
    )
    pictures = open_pictures(images or ())  # for the next message
    with (
        ConsoleListener() as listener,
        leading(name, revision, draft, kv_bits, trust_remote_code, listener) as loaded,
    ):
        if loaded is None:
            return
        conversation = Conversation(loaded, options, system_prompt, listener)
        if pictures:
            loaded.eyes()  # a model that cannot see says so before the user has typed
        listener.note(
            f"Back end: {loaded.backend}. /image FILE shows a picture; /reset starts over; "
            "/quit or Ctrl-D ends."
        )
        for line in _lines():
            if line == "/quit":
                break
            if line == "/reset":
                conversation.reset()
                pictures = []
            elif line.partition(" ")[0] == "/image":
                pictures += _pictures_in(line.removeprefix("/image").strip(), loaded)
            elif line:
                _answer(conversation, line, pictures)
                pictures = []


def _lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a line is refused as a prompt
    if at_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` arrow keys and a history
    with contextlib.suppress(EOFError):
        while True:
            yield input(">>> " if at_terminal else "").removeprefix("\ufeff").strip()
    if at_terminal:
        print()


def _pictures_in(typed: str, model: "LoadedModel") -> list["Image"]:
    """Open a file whose name is typed plainly, or quoted as by dragging it to the terminal."""
    from mlxq.runtime.prompts import open_pictures

    names = [typed]
    if not os.path.exists(typed):  # noqa: PTH110 (Path raises on a name that is too long)
        with contextlib.suppress(ValueError):
            names = shlex.split(typed)
    try:
        if not names:
            raise MlxqError("/image needs the name of a file after it.")
        model.eyes()
        return open_pictures(names)
    except MlxqError as error:
        if not sys.stdin.isatty():
            raise
        say(f"error: {error}")
        return []


def _answer(conversation: "Conversation", question: str, pictures: list["Image"]) -> None:
    from mlxq.ranks import join_ranks
    from mlxq.runtime.conversation import MessageTooLong

    try:
        answer = conversation.ask(question, pictures)
        stream_text(answer)
    except MessageTooLong as error:
        if not sys.stdin.isatty():
            raise
        say(f"error: {error}")
    except KeyboardInterrupt:
        # At a terminal it ends only the answer. Other ranks would be left in the middle of a step.
        if not sys.stdin.isatty() or join_ranks():
            raise
    else:
        answer.warn_past_context()
        if answer.finish_reason == "length":
            say("The answer was stopped by --max-tokens.")
