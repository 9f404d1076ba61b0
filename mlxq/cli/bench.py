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
from mlxq.formatting.sizes import format_size

if TYPE_CHECKING:
    from mlxq.runtime.bench.cpu_check import CpuCheck
    from mlxq.runtime.bench.machine import Machine
    from mlxq.runtime.bench.timing import Speed

_MOST_TOKENS = 2**24


def command(
    model: flags.Model = None,
    prompt_tokens: Annotated[int, typer.Option(metavar="N", help="The prompt's length.")] = 256,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", "-m", metavar="N", help="The tokens to generate.")
    ] = 64,
    compare: Annotated[
        bool,
        typer.Option(
            "--compare",
            help="Also time stock mlx-lm, describe the machine and check a GPU against the CPU.",
        ),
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

    from mlxq.cpu.backend import on_cpu
    from mlxq.runtime.bench.benchmark import measure_model, workload_for
    from mlxq.runtime.bench.cpu_check import check_on_cpu, sample_logits
    from mlxq.runtime.bench.machine import this_machine
    from mlxq.runtime.bench.stock_timing import measure_stock
    from mlxq.runtime.distributed.leader import leading

    with ConsoleListener() as listener:
        with leading(name, revision, None, kv_bits, trust_remote_code, listener) as loaded:
            if loaded is None:
                return
            work = workload_for(loaded, prompt_tokens, max_tokens, listener)
            ours = measure_model(loaded, work, listener)
            backend, path = loaded.backend, loaded.path
            logits = sample_logits(loaded, work.prompt) if compare and not on_cpu() else None
        stock = machine = check = None
        if compare:
            del loaded  # a large model fits in memory only once
            gc.collect()
            mx.clear_cache()
            listener.note("Timing stock mlx-lm. On a CPU that can take minutes.")
            stock = measure_stock(path, work.prompt, work.max_tokens, kv_bits, trust_remote_code)
            machine = this_machine()
        if logits is not None:
            listener.note("Checking the logits against the CPU's.")
            try:
                check = check_on_cpu(logits, path, work.prompt, kv_bits, trust_remote_code)
            except MlxqError as error:  # the timings still stand
                listener.warn(f"The logits were not checked, as the CPU gave none. {error}")
        if check and not check.agrees:
            listener.warn("The GPU's logits differ from the CPU's. Please report this output.")
    if as_json:
        fields: dict[str, Any] = {"backend": backend, **dataclasses.asdict(ours)}
        fields |= {"prompt_tokens": len(work.prompt), "max_tokens": work.max_tokens}
        compared = {"mlx_lm": stock, "machine": machine, "cpu_check": check}
        print(json.dumps(fields | {k: dataclasses.asdict(v) for k, v in compared.items() if v}))
    else:
        print(f"{backend}; a prompt of {len(work.prompt)} tokens, then {work.max_tokens} more\n")
        _print_table(ours, stock)
        if machine:
            _print_machine(machine, check)


def _check_count(flag: str, count: int, least: int) -> None:
    if not least <= count <= _MOST_TOKENS:
        raise MlxqError(f"{flag} must be from {least} to {_MOST_TOKENS:,}, not {count}.")


def _print_table(ours: "Speed", stock: "Speed | None") -> None:
    from mlxq.formatting.tables import aligned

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


def _print_machine(machine: "Machine", check: "CpuCheck | None") -> None:
    memory = format_size(machine.memory_bytes)
    if machine.working_set_bytes != machine.memory_bytes:
        memory += f", of which the GPU may use {format_size(machine.working_set_bytes)}"
    print(f"\nMachine   {machine.device}, {machine.cores} cores, {memory}")
    print(f"System    {machine.system}; the C is {'' if machine.compiled else 'not '}compiled")
    print("Versions ", ", ".join(map(" ".join, machine.versions.items())))
    if check:
        kl = "not finite" if check.kl is None else f"KL {check.kl:.2g}"
        print(
            f"Logits    {'agree with' if check.agrees else 'DIFFER from'} the CPU's: {kl}, "
            f"the same top token for {check.top1:.0%} of {check.tokens}"
        )
