"""The solver's inner loops: in C where the module was built, else in NumPy."""

from mlxq.quantize import fallback_loops

try:
    from mlxq.quantize import _search as loops
except ImportError:
    loops = fallback_loops  # type: ignore[misc]

__all__ = ["IS_NATIVE", "MAX_BLOCK", "ROWS", "loops"]

IS_NATIVE = loops is not fallback_loops
ROWS = 64  # the feedback loops take rows in multiples of this
MAX_BLOCK = 128  # and up to this many columns
