"""The flags that `generate`, `chat` and `bench` share. mlx-lm's spellings work too."""

from typing import Annotated

from typer import Argument, Option

from mlxq.errors import MlxqError

Model = Annotated[
    str | None, Argument(metavar="MODEL", help="An MLX folder or Hub id.", show_default=False)
]
ModelAlias = Annotated[str | None, Option("--model", hidden=True)]
KvBits = Annotated[
    int | None, Option(metavar="4|8", help="Quantize the attention cache, for long contexts.")
]
Draft = Annotated[
    str | None,
    Option(
        "--draft",
        "--draft-model",
        metavar="MODEL",
        help="A smaller model with the same tokenizer, to guess tokens ahead.",
    ),
]
Lookup = Annotated[
    bool | None,
    Option(
        "--lookup/--no-lookup",
        help="Guess tokens ahead when the text repeats itself. On by default on a CPU.",
        show_default=False,
    ),
]
Images = Annotated[
    list[str] | None, Option("--image", metavar="FILE", help="A picture to ask about. Repeats.")
]
SystemPrompt = Annotated[str | None, Option(metavar="TEXT", help="The chat's system message.")]
MaxTokens = Annotated[
    int, Option("--max-tokens", "-m", metavar="N", help="The most new tokens; -1 for no limit.")
]
Temp = Annotated[float, Option(metavar="T", help="Temperature; 0 takes the likeliest token.")]
TopP = Annotated[
    float, Option(metavar="P", help="Draw from the likeliest tokens that together hold P.")
]
TopK = Annotated[int, Option(metavar="K", help="Draw from the K likeliest tokens; 0 for all.")]
MinP = Annotated[
    float, Option(metavar="P", help="Skip tokens less than P times as likely as the best.")
]
RepetitionPenalty = Annotated[
    float, Option(metavar="X", help="Above 1, the last 20 tokens become less likely.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End the text before this. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def model_name(argument: str | None, alias: str | None) -> str:
    if argument and alias:
        raise MlxqError(
            f"Two models are given, {argument!r} and {alias!r}. A prompt goes after --prompt."
        )
    if name := argument or alias:
        return name
    raise MlxqError("Name a model: an MLX folder or a Hub id.")
