"""Shows a generation: its text on stdout as it comes, and its speed on stderr."""

import sys
from typing import TYPE_CHECKING

from mlxq.cli.console import printable

if TYPE_CHECKING:
    from mlxq.runtime.generation import Generation


def stream_text(generation: "Generation") -> None:
    """Print text as it comes: exactly to a pipe, and with controls spelled out to a terminal."""
    to_terminal, encoding = sys.stdout.isatty(), sys.stdout.encoding or "utf-8"
    pieces = generation.pieces()
    try:
        for piece in pieces:
            shown = printable(piece) if to_terminal else piece
            sys.stdout.write(shown.encode(encoding, "replace").decode(encoding))
            sys.stdout.flush()
    except BaseException:
        if generation.text:
            print(flush=True)
        raise
    finally:
        pieces.close()
    print(flush=True)


def speed_line(generation: "Generation") -> str:
    count = len(generation.tokens)
    rate = f" at {generation.decode_tps:.1f} tokens/s" if generation.decode_tps else ""
    ending = "; stopped by --max-tokens" if generation.finish_reason == "length" else ""
    return (
        f"Prompt: {generation.prompt_tokens} tokens at {generation.prefill_tps:.1f} tokens/s. "
        f"Text: {count} token{'' if count == 1 else 's'}{rate}{ending}."
    )
