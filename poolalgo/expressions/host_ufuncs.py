"""kernels/ufuncs.cuh in NumPy, with the GPU's answer wherever NumPy's depends on the platform or is an error."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType, is_float
from poolalgo.expressions.instructions import COMPARISONS
from poolalgo.expressions.promotion import ufunc_named

Array = NDArray[Any]


def compute(op: str, dtype: DType, operands: list[Array]) -> Array:
    if op == "cast":
        return _cast(operands[0], dtype)
    if op == "view":
        return operands[0].view(np.uint8) != 0 if dtype.kind == "b" else operands[0].view(dtype)
    if op == "where":
        return np.where(operands[0], operands[1], operands[2])
    function = _OWN.get(op) or ufunc_named(op)
    if op in COMPARISONS and len(operands) == 3:
        a, b, excess = operands
        return function(0, excess) if excess[0] else function(a, b)
    # ml_dtypes' own loops treat zeros and NaN differently from one release to the next.
    widened = [x.astype(np.float32) if x.dtype.kind not in "biuf" else x for x in operands]
    return function(*widened).astype(dtype, copy=False)


def _cast(x: Array, dtype: DType) -> Array:
    if dtype.kind in "iu" and is_float(x.dtype):
        limits = np.iinfo(dtype)
        wide = x.astype(np.float64)
        above = wide >= float(limits.max + 1)
        inside = np.where(above | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
        return np.where(above, dtype.type(limits.max), inside)
    if x.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        x = x.astype(np.float32)
    return x.astype(dtype)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # NumPy takes a square root for a broadcast 0.5, and that is not pow at -0.0 and -inf.
        return np.where((exponent == 0.5) & ((base == 0) | np.isinf(base)), abs(base), np.power(base, exponent))
    negative = exponent < 0
    powers = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (abs(base) != 1), 0, powers)


def _scalar_power(base: Array, exponent: Array) -> Array:
    shortcut = {2.0: np.square, 1.0: np.positive, 0.5: np.sqrt, -1.0: np.reciprocal}.get(float(exponent[0]))
    return shortcut(base) if shortcut else np.power(base, exponent)


def _reciprocal(x: Array) -> Array:
    return np.reciprocal(x) if x.dtype.kind == "f" else np.where(abs(x) == 1, x, 0)


def _minimum(a: Array, b: Array) -> Array:
    return np.where((a < b) | (a != a), a, b)


def _maximum(a: Array, b: Array) -> Array:
    return np.where((a > b) | (a != a), a, b)


def _fmin(a: Array, b: Array) -> Array:
    return np.where((a < b) | (b != b), a, b)


def _fmax(a: Array, b: Array) -> Array:
    return np.where((a > b) | (b != b), a, b)


_OWN: dict[str, Callable[..., Array]] = {
    "power": _power,
    "scalar_power": _scalar_power,
    "reciprocal": _reciprocal,
    "minimum": _minimum,
    "maximum": _maximum,
    "fmin": _fmin,
    "fmax": _fmax,
    "clip": lambda x, low, high: _minimum(_maximum(x, low), high),
}
