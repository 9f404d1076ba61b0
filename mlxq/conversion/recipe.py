"""What the user asks of a conversion, checked before any work starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mlxq import limits
from mlxq.errors import MlxqError
from mlxq.formatting.sizes import parse_memory
from mlxq.quantize.formats import AFFINE, FLOAT_FORMATS, WeightFormat
from mlxq.quantize.methods import GPTQ, LDLQ, METHODS, Method
from mlxq.quantize.packing import BITS, GROUP_SIZES
from mlxq.quantize.storage import STORAGES

DEFAULT = WeightFormat(4, 64)
AUTO = "auto"  # for --fit: this machine's memory


@dataclass(frozen=True, kw_only=True)
class Recipe:
    quantize: bool = True
    # Where these three are None, a source that is already quantized keeps its own.
    bits: int | None = None
    group_size: int | None = None
    mode: str | None = None
    uniform: bool = False
    method: Method = LDLQ
    bpw: float | None = None
    max_size: int | None = None
    fit: str | None = None  # a Mac's memory, such as "16GB", or AUTO
    context: int | None = None  # the tokens whose KV cache is planned for
    layers: Mapping[str, int | None] = field(default_factory=dict)  # glob -> bits; None is float
    dtype: str | None = None
    calibration: Path | None = None
    calibration_tokens: int | None = None
    calibration_pictures: int | None = None
    stream: bool = False  # one forward sweep, which keeps no more of a Hub source than it needs

    def __post_init__(self) -> None:
        self._check_format()
        if self.dtype is not None:
            _check_choice("--dtype", self.dtype, STORAGES)
        for pattern, bits in self.layers.items():
            if bits is not None:
                _check_choice(f"The bits of --layer {pattern!r}", bits, BITS)
        numbers = {
            "--bpw": self.bpw,
            "--max-size": self.max_size,
            "--context": self.context,
            "--calibration-tokens": self.calibration_tokens,
        }
        for flag, value in numbers.items():
            if value is not None and not 0 < value < math.inf:
                raise MlxqError(f"{flag} must be above zero, not {value}.")
        if not 0 <= (self.calibration_pictures or 0) <= limits.CALIBRATION_PICTURES:
            raise MlxqError(f"--calibration-pictures must be 0 to {limits.CALIBRATION_PICTURES}.")
        if self.bpw is not None and self.max_size is not None:
            raise MlxqError("Give --bpw or --max-size, not both.")
        if self.fit is not None and self.fit.lower() != AUTO:
            parse_memory(self.fit)
        if self.fit and (self.bpw or self.max_size or self.uniform or not self.quantize):
            raise MlxqError("--fit cannot go with --bpw, --max-size, --uniform or --no-quantize.")
        if not self.quantize and (self.has_budget or self.layers):
            raise MlxqError("--no-quantize cannot go with --bpw, --max-size or --layer.")
        if self.uniform and (self.has_budget or not self.quantize):
            raise MlxqError("--uniform cannot go with --bpw, --max-size or --no-quantize.")
        if self.has_budget and not self.method.tokens:
            raise MlxqError("A budget needs calibration. Leave out --method rtn.")
        if self.stream and (self.method.sequential or not self.calibrates):
            other = f"--method {self.method.name}" if self.quantize else "--no-quantize"
            raise MlxqError(f"--stream cannot go with {other}. It takes ldlq or imatrix.")
        asked = (self.calibration, self.calibration_tokens, self.calibration_pictures)
        if not self.calibrates and any(asked):
            without = "--method rtn" if self.quantize else "--no-quantize"
            raise MlxqError(f"{without} uses no calibration text. Leave out one or the other.")

    def _check_format(self) -> None:
        if self.mode is not None:
            _check_choice("--mode", self.mode, (AFFINE, *FLOAT_FORMATS))
        if fixed := FLOAT_FORMATS.get(self.mode or AFFINE):
            if not self.allows(fixed):
                raise MlxqError(
                    f"--mode {self.mode} always has {fixed.bits} bits in groups of "
                    f"{fixed.group_size}. Leave out --bits and --group-size."
                )
            if self.has_budget or not self.quantize:
                raise MlxqError(
                    f"--mode {self.mode} cannot go with --bpw, --max-size, --fit or --no-quantize."
                )
            return
        if self.bits is not None:
            _check_choice("--bits", self.bits, BITS)
        if self.group_size is not None:
            _check_choice("--group-size", self.group_size, GROUP_SIZES)

    @property
    def format(self) -> WeightFormat:
        return FLOAT_FORMATS.get(self.mode or AFFINE) or self.affine(self.bits or DEFAULT.bits)

    def affine(self, bits: int) -> WeightFormat:
        group_size = self.group_size if self.group_size in GROUP_SIZES else None
        return WeightFormat(bits, group_size or DEFAULT.group_size)

    def allows(self, other: WeightFormat) -> bool:
        """Return whether `other` has all that was asked of bits, groups and mode."""
        asked = {"bits": self.bits, "group_size": self.group_size, "mode": self.mode}
        return all(asked[key] in (None, value) for key, value in other.settings.items())

    @property
    def has_budget(self) -> bool:
        return self.bpw is not None or self.max_size is not None or self.fit is not None

    @property
    def mixes(self) -> bool:
        """Whether --bits names a size, within which each layer's bits and group are chosen."""
        is_set = self.uniform or self.group_size or self.mode
        return self.calibrates and not (is_set or self.has_budget)

    @property
    def calibrates(self) -> bool:
        return self.quantize and self.method.tokens > 0


def method_for(name: str | None, mode: str | None) -> Method:
    if name is None:  # mxfp4's scales are powers of two, which leaves a search little to find
        return GPTQ if mode == "mxfp4" else LDLQ
    _check_choice("--method", name, tuple(METHODS))
    return METHODS[name]


def _check_choice(what: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(str, choices[:-1]))
        raise MlxqError(f"{what} must be {listed} or {choices[-1]}, not {value}.")
