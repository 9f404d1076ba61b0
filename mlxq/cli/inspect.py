"""mlxq inspect"""

import json
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener, printable
from mlxq.errors import MlxqError
from mlxq.formatting.sizes import parse_tokens
from mlxq.listener import Quiet

if TYPE_CHECKING:
    from mlxq.network.build import Network


def command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A Hub id, folder or file; or an index or manifest.")
    ],
    stats: Annotated[
        bool, Option("--stats", help="Read each tensor for its min, max and 8-bit scale.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    context: Annotated[
        str | None,
        Option(metavar="N", help="The tokens to give the memory for, such as 32k. [default: 8k]"),
    ] = None,
    tokenizer: source_flags.Tokenizer = None,
    config: source_flags.Config = None,
    setting: source_flags.Settings = None,
    revision: source_flags.Revision = None,
) -> None:
    """Describe a checkpoint, and its size at each bit width."""
    from mlxq.converters.containers.weight_files import could_be_weights
    from mlxq.converters.source import find_source
    from mlxq.hub.outline import outlining
    from mlxq.inspection.display import as_fields, as_lines
    from mlxq.inspection.facts import inspect_source
    from mlxq.tensors.checkpoint import SourceOptions

    options = SourceOptions(revision, config, tokenizer, source_flags.parse_settings(setting))
    tokens = None if context is None else parse_tokens(context)
    with (
        ConsoleListener() as listener,
        nullcontext() if stats else outlining(could_be_weights, listener) as outline,
    ):
        found = find_source(source, options, listener)
        inspection = inspect_source(found, planned_bytes, stats, tokens)
        if outline:
            problems = tuple(map(outline.named, inspection.problems))
            inspection = replace(inspection, problems=problems)
        if stats and not inspection.stats:
            listener.warn(f"{source} comes without its tensors' values, so --stats shows nothing.")
    if as_json:
        print(json.dumps(as_fields(inspection), indent=2))
    else:
        print(printable("\n".join([source, *as_lines(inspection)])))


def planned_bytes(network: "Network", bits: int, float_embedding: bool) -> int:
    """The bytes of the tensors that `convert` would write, with 16-bit floats."""
    from mlxq.conversion.plan import plan_layers
    from mlxq.conversion.recipe import Recipe
    from mlxq.network.layers import quantizable_layers

    layers = quantizable_layers(network.model)
    tables = [name for name, layer in layers.items() if layer.kind == "embedding"]
    plan = plan_layers(network, layers, Recipe(quantize=False), Quiet())
    with suppress(MlxqError):  # 16 bits, or no layer that a group divides: all stays float
        recipe = Recipe(bits=bits, layers=dict.fromkeys(tables if float_embedding else ()))
        plan = plan_layers(network, layers, recipe, Quiet())
    return sum(spec.nbytes for spec in plan.specs().values())
