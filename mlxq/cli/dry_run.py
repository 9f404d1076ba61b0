"""What `mlxq convert --dry-run` prints."""

from collections import Counter
from dataclasses import astuple
from typing import Any

from mlxq.cli.console import printable
from mlxq.cli.summary import print_facts, towers_fact
from mlxq.conversion.draft_head import draft_output
from mlxq.conversion.forecast.needs import Forecast
from mlxq.conversion.job import Job
from mlxq.formatting.sizes import format_size
from mlxq.formatting.tables import aligned
from mlxq.models.layer_names import in_any_block
from mlxq.network.run_memory import mac_text, run_bytes, smallest_mac
from mlxq.quantize.formats import AFFINE


def as_fields(forecast: Forecast) -> dict[str, Any]:
    """Return the plan for JSON. Of a family, the memory to run is that of its largest folder."""
    jobs, seconds = forecast.jobs, forecast.seconds()
    folders = [{"output": str(job.output), "bytes": job.most_bytes, **_to_run(job)} for job in jobs]
    return {
        "bytes": sum(job.most_bytes for job in jobs),
        "download_bytes": forecast.download_bytes,
        "disk_bytes": sum(disk.needed for disk in forecast.disks),
        "convert_memory_bytes": jobs[0].memory,
        **_to_run(max(jobs, key=lambda job: job.most_bytes)),
        "context": jobs[0].context,
        "seconds": seconds[forecast.method],
        "seconds_by_method": {method.name: time for method, time in seconds.items()},
        "disks": [
            {"path": str(disk.place), "needed_bytes": disk.needed, "free_bytes": disk.free}
            for disk in forecast.disks
        ],
        "folders": folders,
    }


def _to_run(job: Job) -> dict[str, int | None]:
    cache = job.cache(job.context) if job.cache else None
    held = job.most_bytes + (cache or 0)
    return {
        "cache_bytes": cache,
        "run_memory_bytes": run_bytes(held),
        "smallest_mac_gb": smallest_mac(held),
    }


def print_forecast(forecast: Forecast) -> None:
    for job in forecast.jobs:
        _print_plan(job)
    download = forecast.download_bytes
    streamed = ", streamed and not kept" if forecast.request.recipe.stream else ""
    facts = [("Download", format_size(download) + streamed)] if download else []
    for disk in forecast.disks:
        sizes = f"about {format_size(disk.needed)}, of {format_size(disk.free)} free"
        facts.append(("Disk", f"{sizes} at {disk.place}" if forecast.disks[1:] else sizes))
    facts.append(("Memory", f"about {format_size(forecast.jobs[0].memory)}"))
    seconds = forecast.seconds()
    facts.append(("Time", f"very roughly {_time(seconds.pop(forecast.method))} on this machine"))
    if others := ", ".join(f"{method.name} {_time(time)}" for method, time in seconds.items()):
        facts.append(("", f"by --method {others}"))
    print_facts("To convert", facts)


def _time(seconds: float) -> str:
    minutes = seconds / 60
    return f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, minutes):.0f} min"


def _run_fact(job: Job) -> tuple[str, str]:
    held = job.most_bytes + (job.cache(job.context) if job.cache else 0)
    context = f"at {job.context:,} tokens" if job.cache else "and its KV cache"
    mac = f"smallest Mac: {mac_text(smallest_mac(held))}"
    return "To run", f"about {format_size(run_bytes(held))} of memory {context}; {mac}"


def _print_plan(job: Job) -> None:
    plan, recipe = job.plan, job.request.recipe
    method = recipe.method.name if recipe.quantize else "not quantized"
    if job.text:
        method += f" on {job.text.fitted.size:,} tokens"
    if job.vision and job.vision.chats:
        method += f" and {len(job.vision.chats)} chats about pictures"
    most = job.most_bytes
    size = f"{'at most ' if job.budget else ''}{format_size(most)} ({most:,} bytes)"
    bits = 8 * (most - plan.vision_bytes) / plan.parameters
    facts = [
        ("Source", f"{job.checkpoint.family}, {plan.parameters:,} parameters"),
        ("Method", f"{method}, {plan.storage}"),
        ("Size", f"{size}, {bits:.2f} bits per weight"),
        _run_fact(job),
    ]
    if plan.vision_model:
        facts.insert(3, towers_fact(plan.vision_model.parameters, plan.vision_bytes))
    if plan.carried:
        facts.append(("Carried", f"the source's codes in {len(plan.carried):,} layers"))
    if job.draft_head:
        facts.append(("Drafter", f"{draft_output(job.output)}, {format_size(job.draft_head.size)}"))
    print_facts(f"Would write {job.output}", facts)
    if job.budget:
        print("The layers' bits are chosen later, by their cost.")
    kinds: dict[str, Counter[tuple[int, int, str]]] = {}
    for name, weight_format in plan.formats.items():
        if job.budget and name in job.budget.sizes:
            continue
        counts = kinds.setdefault(in_any_block(name), Counter())
        counts[astuple(weight_format) if weight_format else (0, 0, AFFINE)] += 1
    if not kinds:
        return
    print("Other layers, as bits/group" if job.budget else "Layers, as bits/group")
    for line in aligned([[kind, _shares(counts)] for kind, counts in kinds.items()], labels=2):
        print(printable(f"  {line}"))


def _shares(counts: Counter[tuple[int, int, str]]) -> str:
    return ", ".join(
        f"{count} at {f'{bits}/{group}' if mode == AFFINE else mode}" if bits else f"{count} float"
        for (bits, group, mode), count in sorted(counts.items())
    )
