"""`mlxq chat`."""

import contextlib
import io
import os
import re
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

    from mlxq.runtime.generation import Generation
    from mlxq.runtime.model import LoadedModel

_HELP = """\
/image FILE   Show a picture with the next message.
/tool RESULT  Answer the model's call of one of the --tools.
/reset        Start over.
/quit         End, as Ctrl-D does.
Enter sends, and Alt-Enter starts a new line. A pasted block is one message.
Ctrl-C ends an answer."""


def command(
    model: flags.Model = None,
    images: flags.Images = None,
    system_prompt: flags.SystemPrompt = None,
    chat_template_config: flags.ChatTemplateConfig = None,
    tools: flags.Tools = None,
    json_schema: flags.JsonSchema = None,
    max_tokens: flags.MaxTokens = 1024,
    temp: flags.Temp = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    lookup: flags.Lookup = None,
    draft: flags.Draft = None,
    kv_bits: flags.KvBits = None,
    revision: source_flags.Revision = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
    model_alias: flags.ModelAlias = None,
) -> None:
    """Talk with a model.

    A sampling flag that is not given is as in the model's generation_config.json.
    """
    from mlxq.runtime.conversation import Conversation
    from mlxq.runtime.distributed.leader import leading
    from mlxq.runtime.model_sampling import with_model_sampling
    from mlxq.runtime.prompts import open_pictures

    name = flags.model_name(model, model_alias)
    given = flags.given_options(
        json_schema,
        max_tokens=max_tokens,
        temp=temp,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        lookup=lookup,
    )
    inputs = flags.template_inputs(chat_template_config, tools)
    pictures = open_pictures(images or ())  # for the next message
    with (
        ConsoleListener() as listener,
        leading(name, revision, draft, kv_bits, trust_remote_code, listener) as loaded,
    ):
        if loaded is None:
            return
        options = with_model_sampling(loaded.path, given, listener)
        conversation = Conversation(loaded, options, system_prompt, listener, inputs)
        if pictures:
            loaded.vision()  # a model that cannot see says so before the user has typed
        listener.note(f"Back end: {loaded.backend}. /help lists the commands; Ctrl-D ends.")
        for turn in _typed_turns() if _at_terminal() else _piped_turns():
            word, rest = [*turn.split(maxsplit=1), "", ""][:2]
            if turn == "/quit":
                break
            answer = None
            with _interruptible(), _refusal_shown():
                if turn == "/help":
                    say(_HELP)
                elif turn == "/reset":
                    conversation.reset()
                    pictures = []
                elif word == "/image":
                    pictures += _pictures_in(rest, loaded)
                elif word == "/tool" and tools:
                    answer = conversation.ask(rest, role="tool")
                elif word == "/tool" and _at_terminal():
                    raise MlxqError("/tool needs a chat that was started with --tools.")
                elif re.fullmatch(r"/[a-z?]+", turn) and _at_terminal():
                    raise MlxqError(f"{turn} is not a command. /help lists them.")
                elif turn:
                    shown, pictures = pictures, []
                    answer = conversation.ask(turn, shown)
            if answer:
                with _interruptible():
                    _show(answer)


def _at_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _piped_turns() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a line is refused as a prompt
    for line in sys.stdin:
        yield line.removeprefix("\ufeff").strip()


def _typed_turns() -> Iterator[str]:
    """A terminal marks what is pasted, so a block's newlines do not send it."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.layout.processors import TabsProcessor

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">>> ", key_bindings=keys, input_processors=[TabsProcessor(char1=" ", char2=" ")]
    )
    while True:
        try:
            # The first line of pasted code keeps its indent.
            turn = session.prompt().rstrip().lstrip("\n")
            yield turn if "\n" in turn else turn.lstrip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:  # else it only drops what was typed
                raise


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """At a terminal Ctrl-C ends only the turn. Other ranks would be left in mid-step."""
    from mlxq.ranks import join_ranks

    try:
        yield
    except KeyboardInterrupt:
        if not sys.stdin.isatty() or join_ranks():
            raise


@contextlib.contextmanager
def _refusal_shown() -> Iterator[None]:
    """Go on after a refusal, if someone is there to try again."""
    try:
        yield
    except MlxqError as error:
        if not sys.stdin.isatty():
            raise
        say(f"error: {error}")


def _pictures_in(typed: str, model: "LoadedModel") -> list["Image"]:
    """Open a file whose name is typed plainly, or quoted as by dragging it to the terminal."""
    from mlxq.runtime.prompts import open_pictures

    names = [typed]
    if not os.path.exists(typed):  # noqa: PTH110 (Path raises on a name that is too long)
        with contextlib.suppress(ValueError):
            names = shlex.split(typed)
    if not names:
        raise MlxqError("/image needs the name of a file after it.")
    model.vision()
    return open_pictures(names)


def _show(answer: "Generation") -> None:
    stream_text(answer)
    answer.warn_past_context()
    if answer.finish_reason == "length":
        say("The answer was stopped by --max-tokens.")
