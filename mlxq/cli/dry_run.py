"""What `mlxq convert --dry-run` prints."""

from collections import Counter
from dataclasses import astuple

from mlxq.cli.console import printable
from mlxq.cli.summary import print_facts, towers_fact
from mlxq.conversion.draft_head import draft_output
from mlxq.conversion.duration import seconds_for
from mlxq.conversion.job import Job
from mlxq.formatting.sizes import format_size
from mlxq.formatting.tables import aligned
from mlxq.models.layer_names import in_any_block
from mlxq.quantize.formats import AFFINE


def print_plan(job: Job) -> None:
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
        ("Memory", f"about {format_size(job.memory)}"),
    ]
    if job.text:
        minutes = (
            seconds_for(job.streamed, recipe.method, job.text.fitted.size, bool(job.budget)) / 60
        )
        time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, minutes):.0f} min"
        facts.append(("Time", f"very roughly {time} on this machine"))
    if plan.vision_model:
        facts.insert(3, towers_fact(plan.vision_model.parameters, plan.vision_bytes))
    if plan.carried:
        facts.append(("Carried", f"the source's codes in {len(plan.carried):,} layers"))
    if job.draft_head:
        facts.append(("Drafter", f"{draft_output(job.output)}, {format_size(job.draft_head.size)}"))
    print_facts(f"Would write {job.output}", facts)
    if job.budget:
        print(f"The bits of {len(job.budget.sizes):,} layers are chosen later, by their cost.")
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
