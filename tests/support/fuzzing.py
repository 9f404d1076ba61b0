"""Damages one file of a sound source at a time. A reader may accept it or raise MlxqError."""

import json
import random
import re
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mlxq.errors import MlxqError

CPU_SECONDS_A_RUN = 10

_NUMBERS = [0, 1, -1, 2, 3, 7, 64, 255, 1024, 1025, 65536, 2**24, 2**31 - 1, -(2**31), 2**32 - 1]
_VALUES = [
    *_NUMBERS, 2**63, 10**400, 0.5, 64.0, 1e-320, 1e308, float("nan"), float("inf"), None, True,
    False, "", "x", "64", "../outside", "/", ".", "\0", "\ud800", "\x1b[2J", "a" * 5000, [], [0],
    [[1]], [2**31 - 1] * 3, ["x"], [None], {}, {"x": {}},
]  # fmt: skip


@dataclass(frozen=True)
class Target:
    write: Callable[[Path], object]  # fills an empty folder with sound files
    read: Callable[[Path], object]  # reads the file given, or its folder
    files: tuple[str, ...] = ("*",)  # globs of the files to damage


@dataclass
class Outcome:
    runs: int = 0
    refused: int = 0
    findings: dict[str, tuple[Path, bytes, str]] = field(default_factory=dict)  # by where it arose


class Hang(BaseException):
    pass


def fuzz(target, folder, seed=0, runs=float("inf"), seconds=float("inf")):
    target.write(folder)
    paths = sorted({p for glob in target.files for p in folder.rglob(glob) if p.is_file()})
    sound = {path: path.read_bytes() for path in paths}
    for path in paths:
        target.read(path)
    rng, outcome, end = random.Random(seed), Outcome(), time.monotonic() + seconds
    handler = signal.signal(signal.SIGPROF, _hang)
    try:
        while outcome.runs < runs and time.monotonic() < end:
            path = rng.choice(paths)
            as_json = path.suffix == ".json" and rng.random() < 0.8
            path.write_bytes((_damaged_json if as_json else _damaged_bytes)(sound[path], rng))
            _run(target, path, outcome)
            path.write_bytes(sound[path])
    finally:
        signal.signal(signal.SIGPROF, handler)
    return outcome


def _run(target, path, outcome):
    outcome.runs += 1
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_RUN)
    try:
        target.read(path)
    except MlxqError:
        outcome.refused += 1
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        outcome.findings.setdefault(where, (path, path.read_bytes(), traceback.format_exc()))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _hang(*_):
    raise Hang


def _damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4, 16))):
        # Headers lie at the start, and a zip's directory at the end.
        reach = min(len(data), rng.choice((48, 300, 4000, len(data)))) or 1
        at = rng.randrange(reach)
        at = at if rng.random() < 0.8 else max(len(data) - 1 - at, 0)
        size, other = rng.choice((1, 2, 4, 8, 40)), rng.randrange(reach)
        match rng.randrange(9):
            case 0 if data:
                data[at] ^= 1 << rng.randrange(8)
            case 1 | 2:
                data[at : at + 1] = rng.randbytes(1)
            case 3 | 4:
                at -= at % rng.choice((1, 4, 4))
                data[at : at + 4] = (rng.choice(_NUMBERS) % 2**32).to_bytes(4, "little")
            case 5:
                del data[at : at + size]
            case 6:
                data[at:at] = rng.choice((rng.randbytes(size), data[other : other + size]))
            case 7:
                data[at : at + size] = data[other : other + size]
            case 8:
                del data[at:]
    return bytes(data)


def _damaged_json(data, rng):
    root = [json.loads(data)]
    for _ in range(rng.choice((1, 1, 2, 3))):
        parent, key = _place(root, rng)
        value, action = parent[key], rng.randrange(8)
        if action == 0 and parent is not root:
            del parent[key]
        elif action == 1 and isinstance(parent, list):
            parent.append(json.loads(json.dumps(value)))
        elif action == 2:
            other, other_key = _place(root, rng)
            parent[key] = json.loads(json.dumps(other[other_key]))
        elif action in (3, 4) and type(value) is int:
            parent[key] = rng.choice((value + 1, value - 1, value * 2, value // 2, -value))
        elif action in (3, 4) and isinstance(value, str):
            parent[key] = re.sub(r"\d+|$", str(rng.choice(_NUMBERS)), value, count=1)
        else:
            parent[key] = json.loads(json.dumps(rng.choice(_VALUES)))
    return json.dumps(root[0]).encode()


def _place(root, rng):
    """A container and one of its keys, found by a random descent."""
    parent, key = root, 0
    while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.93:
        parent, key = (
            child,
            rng.choice(list(child if isinstance(child, dict) else range(len(child)))),
        )
    return parent, key
