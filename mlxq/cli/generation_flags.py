"""The flags that `generate`, `chat`, `serve` and `bench` share. mlx-lm's spellings work too."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlxq.errors import MlxqError

if TYPE_CHECKING:
    from mlxq.runtime.messages import TemplateInputs

Model = Annotated[
    str | None, Argument(metavar="MODEL", help="An MLX folder or Hub id.", show_default=False)
]
ModelAlias = Annotated[str | None, Option("--model", hidden=True)]
KvBits = Annotated[
    int | None, Option(metavar="4|8", help="Quantize the KV cache, for long contexts.")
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
ChatTemplateConfig = Annotated[
    str | None,
    Option(
        "--chat-template-config",
        "--chat-template-args",
        metavar="JSON",
        help="""Options of the chat template, such as '{"enable_thinking": false}'.""",
    ),
]
Tools = Annotated[
    str | None, Option(metavar="FILE", help="A JSON list of tools, as in OpenAI's API.")
]
JsonSchema = Annotated[
    str | None, Option(metavar="FILE", help="Answer only with JSON that fits this schema.")
]
MaxTokens = Annotated[
    int, Option("--max-tokens", "-m", metavar="N", help="The most new tokens; -1 for no limit.")
]
Temp = Annotated[
    float | None, Option(metavar="T", help="Temperature; 0 takes the likeliest token.")
]
TopP = Annotated[
    float | None, Option(metavar="P", help="Draw from the likeliest tokens that together hold P.")
]
TopK = Annotated[
    int | None, Option(metavar="K", help="Draw from the K likeliest tokens; 0 for all.")
]
MinP = Annotated[
    float | None, Option(metavar="P", help="Skip tokens less than P times as likely as the best.")
]
RepetitionPenalty = Annotated[
    float | None, Option(metavar="X", help="Above 1, the last 20 tokens become less likely.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End the text before this. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def model_name(argument: str | None, alias: str | None) -> str:
    if argument and alias:
        raise MlxqError(
            f"Two models are given, {argument!r} and {alias!r}. A prompt goes after --prompt, "
            "and each picture after an --image of its own."
        )
    if name := argument or alias:
        return name
    raise MlxqError("Name a model: an MLX folder or a Hub id.")


def given_options(json_schema: str | None = None, **flags: Any) -> dict[str, Any]:
    """Return the options that flags have set, checked before any model is loaded."""
    from mlxq.files.paths import user_path
    from mlxq.files.textfiles import read_json_object
    from mlxq.runtime.options import GenerationOptions

    given = {name: value for name, value in flags.items() if value is not None}
    if json_schema is not None:
        given["json_schema"] = read_json_object(user_path(json_schema))
    GenerationOptions(**given)
    return given


def template_inputs(config: str | None, tools_file: str | None = None) -> "TemplateInputs":
    from mlxq.files.paths import user_path
    from mlxq.files.textfiles import parse_json, read_json
    from mlxq.runtime.messages import TemplateInputs, read_tools

    options = parse_json(config or "{}", "--chat-template-config")
    if not isinstance(options, dict):
        raise MlxqError(
            """--chat-template-config must be an object, such as '{"enable_thinking": false}'."""
        )
    if tools_file is None:
        return TemplateInputs(options=options)
    return TemplateInputs(read_tools(read_json(user_path(tools_file)), tools_file), options)
