"""`mlxq bench`."""

import dataclasses
import gc
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlxq.cli import generation_flags as flags
from mlxq.cli import source_flags
from mlxq.cli.console import ConsoleListener
from mlxq.errors import MlxqError
from mlxq.sizes import format_size

if TYPE_CHECKING:
    from mlxq.runtime.bench.timing import Speed

_MOST_TOKENS = 2**24


def command(
    model: flags.Model = None,
    prompt_tokens: Annotated[int, typer.Option(metavar="N", help="The prompt's length.")] = 256,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", "-m", metavar="N", help="The tokens to generate.")
    ] = 64,
    compare: Annotated[
        bool, typer.Option("--compare", help="Time stock mlx-lm on the same work too.")
    ] = False,
    kv_bits: flags.KvBits = None,
    revision: source_flags.Revision = None,
    trust_remote_code: source_flags.TrustRemoteCode = False,
    as_json: flags.AsJson = False,
    model_alias: flags.ModelAlias = None,
) -> None:
    """Measure a model's speed and peak memory on this machine."""
    name = flags.model_name(model, model_alias)
    _check_count("--prompt-tokens", prompt_tokens, 1)
    _check_count("--max-tokens", max_tokens, 2)

    import mlx.core as mx

    from mlxq.runtime.bench.benchmark import measure_model, workload_for
    from mlxq.runtime.bench.stock_timing import measure_stock
    from mlxq.runtime.distributed.leader import leading

    with ConsoleListener() as listener:
        with leading(name, revision, None, kv_bits, trust_remote_code, listener) as loaded:
            if loaded is None:
                return
            work = workload_for(loaded, prompt_tokens, max_tokens, listener)
            ours = measure_model(loaded, work, listener)
            backend, path = loaded.backend, loaded.path
        stock = None
        if compare:
            del loaded  # a large model fits in memory only once
            gc.collect()
            mx.clear_cache()
            listener.note("Timing stock mlx-lm. On a CPU that can take minutes.")
            stock = measure_stock(path, work.prompt, work.max_tokens, kv_bits, trust_remote_code)
    if as_json:
        fields: dict[str, Any] = {"backend": backend, **dataclasses.asdict(ours)}
        fields |= {"prompt_tokens": len(work.prompt), "max_tokens": work.max_tokens}
        print(json.dumps(fields | ({"mlx_lm": dataclasses.asdict(stock)} if stock else {})))
    else:
        print(f"{backend}; a prompt of {len(work.prompt)} tokens, then {work.max_tokens} more\n")
        _print_table(ours, stock)


def _check_count(flag: str, count: int, least: int) -> None:
    if not least <= count <= _MOST_TOKENS:
        raise MlxqError(f"{flag} must be from {least} to {_MOST_TOKENS:,}, not {count}.")


def _print_table(ours: "Speed", stock: "Speed | None") -> None:
    from mlxq.tables import aligned

    rows = [["", "mlxq", *(["mlx-lm", "mlxq / mlx-lm"] if stock else [])]]
    for label, field, show in (
        ("Prefill", "prefill_tps", "{:,.1f} tokens/s".format),
        ("Decode", "decode_tps", "{:,.1f} tokens/s".format),
        ("First token", "first_token_seconds", "{:,.3f} s".format),
        ("Peak memory", "peak_memory_bytes", format_size),
    ):
        rows.append([label, show(own := getattr(ours, field))])
        if stock:
            rows[-1] += [show(theirs := getattr(stock, field)), f"{own / theirs:,.3g}"]
    print(*aligned(rows, labels=1), sep="\n")
