"""A mutation fuzzer for parsers that may raise only MlxqError.

A target is a module in this folder with `seeds(folder) -> list[bytes]` and `parse(data, folder)`.
From tests/, `python -m fuzz.runner TARGET [SECONDS]` runs one for long; the tests call `fuzz` for
a few hundred seeded runs.
"""

import importlib
import random
import re
import resource
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from mlxq.errors import MlxqError

SLOW_SECONDS = 5
MEMORY_BYTES = 8 * 2**30
_NUMBERS = [0, 1, 2, 7, 127, 128, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**63, -1]
_JSON = [b"null", b"true", b"[]", b"{}", b'""', b"-1", b"0", b"1e999", b"0.5", b"[[1]]", b"9" * 30]
_JSON_VALUE = re.compile(rb'-?\d+|"[^"]{0,40}"|\[[^\[\]]{0,40}\]')


@dataclass
class Outcome:
    runs: int = 0
    accepted: int = 0
    refusals: set = field(default_factory=set)  # the distinct messages, without their particulars
    faults: dict = field(default_factory=dict)  # an input for each distinct fault


def mutated(data, others, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 2, 4, 8, 32])
        match rng.randrange(8):
            case 0 | 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2:
                number = rng.choice(_NUMBERS) % 256**length
                data[at : at + length] = number.to_bytes(length, "little")
            case 3:
                del data[at : at + length if rng.random() < 0.8 else None]
            case 4:
                other = rng.choice(others)
                start = rng.randrange(len(other) + 1)
                data[at:at] = other[start : start + length]
            case 5:
                data[at:at] = data[at : at + length] * rng.choice([1, 2, 100])
            case 6 if at < len(data):
                data[at] = (data[at] + rng.choice([-1, 1])) % 256
            case _ if value := _JSON_VALUE.search(bytes(data), at):
                data[value.start() : value.end()] = rng.choice(_JSON)
    return bytes(data)


def fuzz(target, folder, runs=None, seconds=None, seed=0):
    """Mutate the target's seeds, and each input that got a new kind of answer, until done."""
    rng, corpus, outcome = random.Random(seed), list(target.seeds(folder)), Outcome()
    for data in corpus:
        target.parse(data, folder)
    seeds, start = list(corpus), time.monotonic()
    while outcome.runs < runs if runs else time.monotonic() - start < seconds:
        data = mutated(rng.choice(rng.choice([seeds, corpus])), seeds, rng)
        outcome.runs += 1
        before = time.process_time()
        try:
            target.parse(data, folder)
            outcome.accepted += 1
        except MlxqError as error:
            kind = " ".join(re.findall(r"(?<= )[a-z]{2,}(?= )", str(error))[:6])
            if kind not in outcome.refusals:
                outcome.refusals.add(kind)
                corpus.append(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            outcome.faults.setdefault(f"{type(error).__name__} at {place}", data)
        if time.process_time() - before > SLOW_SECONDS:
            outcome.faults.setdefault(f"over {SLOW_SECONDS} s", data)
    return outcome


def main(name, seconds="600", seed="0"):
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    target = importlib.import_module(f"fuzz.{name}")
    outcome = fuzz(target, folder, seconds=float(seconds), seed=int(seed))
    print(
        f"{name}: {outcome.runs:,} runs in {time.process_time():.0f} s of CPU, "
        f"{outcome.accepted:,} accepted, {len(outcome.refusals)} kinds of refusal, "
        f"{len(outcome.faults)} faults"
    )
    for number, (fault, data) in enumerate(outcome.faults.items()):
        (folder / f"fault-{number}").write_bytes(data)
        print(f"{fault}: {folder}/fault-{number}")
    return bool(outcome.faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
