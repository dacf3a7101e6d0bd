"""Which operations can be traced, and the dtypes that NumPy would compute them in."""

import sys
from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType, is_float, is_number
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions.instructions import COMPARISONS

# A dtype, or `int` or `float` for a Python scalar, which adapts to the other operands (NEP 50).
Kind = Any

BOOL = np.dtype(np.bool_)

_LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})

_SIMPLE = (
    "add subtract multiply divide floor_divide remainder fmod negative positive absolute square reciprocal",
    "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count",
    "minimum maximum fmin fmax sign signbit copysign fabs floor ceil trunc rint isnan isinf isfinite",
    "sqrt deg2rad rad2deg degrees radians",
)
_LONG = (
    "power float_power cbrt hypot exp exp2 expm1 log log2 log10 log1p",
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh",
)

SPECIAL = frozenset({"erf", "erfc", "expit"})  # SciPy's.
UFUNCS = COMPARISONS | _LOGICAL | {name for group in _SIMPLE + _LONG for name in group.split()}
LIBRARY_CALLS = SPECIAL | {"scalar_power", *(name for group in _LONG for name in group.split())}


def ufunc_named(name: str) -> Any:
    """None if there is none. Whoever has called one of SciPy's has imported it."""
    return getattr(sys.modules.get("scipy.special") if name in SPECIAL else np, name, None)


def resolve(op: str, kinds: list[Kind]) -> tuple[DType, ...]:
    """The dtype that each operand is converted to, then the result's.

    `op` is a ufunc, "where", "clip", "clip_minimum" or "clip_maximum" (a clip with one bound), or "result" for a
    constant that is returned as it is.
    """
    try:
        found = _ask_numpy(op, kinds)
    except TypeError as error:
        names = " and ".join(f"a Python {kind.__name__}" if isinstance(kind, type) else kind.name for kind in kinds)
        advice = "use ~ or ^ on bools, or " if op in ("negative", "subtract") else ""
        raise ArgumentTypeError(f"NumPy has no {op} of {names}; {advice}convert first, as in x.astype('i4')") from error
    if not all(is_number(dtype) for dtype in found):
        raise ArgumentTypeError(f"NumPy computes this {op} in {found[0]}; convert first, as in x.astype('f8')")
    return found


def _ask_numpy(op: str, kinds: list[Kind]) -> tuple[DType, ...]:
    if op == "result":
        return (np.dtype(kinds[0]),) * 2
    if op in _LOGICAL:
        return (BOOL,) * (len(kinds) + 1)
    if op == "where":
        dtype = np.where(True, _sample(kinds[1]), _sample(kinds[2])).dtype
        arrays = [kind for kind in kinds[1:] if not isinstance(kind, type)]
        if len(arrays) == 1 and is_float(arrays[0]):  # Some versions of ml_dtypes would widen bfloat16 for a scalar.
            dtype = arrays[0]
        return BOOL, dtype, dtype, dtype
    if op == "clip":
        return (np.clip(_sample(kinds[0]), _sample(kinds[1]), _sample(kinds[2])).dtype,) * 4
    if op in COMPARISONS and any(kind is int for kind in kinds):
        other = np.dtype(kinds[kinds[0] is int])
        if other.kind in "iu":
            return other, other, BOOL
    return ufunc_named(op.removeprefix("clip_")).resolve_dtypes((*kinds, None))


def _sample(kind: Kind) -> Any:
    return kind() if isinstance(kind, type) else np.zeros(1, kind)
