"""Times stock mlx-lm in a process of its own, so that its peak memory is its own."""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from mlxq.errors import MlxqError
from mlxq.runtime.bench.timing import Speed, measure


def measure_stock(
    folder: Path, prompt: list[int], count: int, kv_bits: int | None, trust_remote_code: bool
) -> Speed:
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],  # -P: import nothing from the current folder
        input=json.dumps([str(folder), prompt, count, kv_bits, trust_remote_code]),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode:
        causes = child.stderr.strip().splitlines() or [f"it ended with status {child.returncode}."]
        raise MlxqError(f"Stock mlx-lm cannot run {folder}: {causes[-1]}")
    return Speed(**json.loads(child.stdout.splitlines()[-1]))


def _measure_here(
    folder: str, prompt: list[int], count: int, kv_bits: int | None, trust_remote_code: bool
) -> Speed:
    if not trust_remote_code:
        # As in mlxq's own process, or an installed PyTorch would count as mlx-lm's memory.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    import mlx.core as mx
    from mlx_lm.generate import generate_step, generation_stream, wired_limit
    from mlx_lm.utils import load

    trust = {"trust_remote_code": trust_remote_code}
    model = load(folder, tokenizer_config=trust, trust_remote_code=trust_remote_code)[0]

    def generate(ids: list[int], count: int) -> Iterator[object]:
        with wired_limit(model, [generation_stream]):  # type: ignore[list-item]
            yield from generate_step(
                mx.array(ids), model, max_tokens=count, kv_bits=kv_bits, quantized_kv_start=0
            )

    return measure(generate, prompt, count)


if __name__ == "__main__":
    _speed = _measure_here(*json.load(sys.stdin))
    sys.stdout.write(f"\n{json.dumps(dataclasses.asdict(_speed))}\n")
