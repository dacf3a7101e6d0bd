"""Random numbers in a traced function. kernels/random.cuh makes the standard ones."""

import itertools
import math
import numbers
from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType
from poolalgo.backends.faults import Fault
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions.lookups import check, fault_tag
from poolalgo.expressions.operands import Draw
from poolalgo.expressions.values import Tracer, Value

_WORD, _SIGNED = np.dtype(np.uint64), np.dtype(np.int64)
_order = itertools.count()


def uniform(tracer: Tracer, state: Any, dtype: DType, low: Any, high: Any) -> Any:
    if _are_numbers(low, high) and not 0 <= float(high) - float(low) <= float(np.finfo(_float(dtype)).max):
        raise ArgumentError(f"uniform has low={low} and high={high}: high - low must be finite, and not negative")
    low, high = tracer.convert(low, _float(dtype)), tracer.convert(high, dtype)
    return low + (high - low) * _draw(tracer, state, "uniform", dtype)


def normal(tracer: Tracer, state: Any, dtype: DType, loc: Any, scale: Any) -> Any:
    return tracer.convert(loc, _float(dtype)) + _scale(tracer, scale, dtype) * _draw(tracer, state, "normal", dtype)


def exponential(tracer: Tracer, state: Any, dtype: DType, scale: Any) -> Any:
    return _scale(tracer, scale, _float(dtype)) * _draw(tracer, state, "exponential", dtype)


def integers(tracer: Tracer, state: Any, dtype: DType, low: Any, high: Any, *, endpoint: bool) -> Any:
    if dtype.kind not in "biu":
        raise ArgumentTypeError(f"integers cannot be {dtype}: give an integer dtype, or use uniform")
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (_bound(tracer, bound) for bound in (low, high))
    last = high if endpoint else high - 1
    holds = (low >= least) & (low <= high if endpoint else low < high) & (last <= most)
    if holds is False:
        raise ArgumentError(f"integers has low={low} and high={high}: the range must not be empty, and fit {dtype}")
    if holds is not True:
        shown = (_bits(tracer, bound).view(_SIGNED) for bound in (low, high))
        check(tracer, holds, *shown, fault_tag(tracer, "integers", Fault.RANGE))  # type: ignore[call-arg]
    first = _bits(tracer, low)
    return (first + _draw(tracer, state, "at_most", _WORD, _bits(tracer, last) - first)).astype(dtype)


def _draw(tracer: Tracer, state: Any, op: str, dtype: DType, *operands: Value) -> Value:
    return tracer.emit(op, dtype, tracer.argument("stream", _WORD, Draw(state, next(_order))), *operands)


def _are_numbers(*items: Any) -> bool:
    return all(isinstance(item, numbers.Real) for item in items)


def _float(dtype: DType) -> DType:
    if dtype not in (np.float32, np.float64):
        raise ArgumentTypeError(f"random floats are float32 or float64, not {dtype}: convert them with astype")
    return dtype


def _scale(tracer: Tracer, scale: Any, dtype: DType) -> Value:
    if _are_numbers(scale) and math.copysign(1, scale) < 0:
        raise ArgumentError(f"scale is {scale}, and must not be negative")
    return tracer.convert(scale, dtype)


def _bound(tracer: Tracer, x: Any) -> Any:
    if isinstance(x, numbers.Integral):
        return int(x)
    if (x := tracer.convert(x)).dtype.kind not in "iu":
        raise ArgumentTypeError(f"integers has a bound of {x.dtype}: give an integer")
    return x


def _bits(tracer: Tracer, bound: Any) -> Value:
    return tracer.convert(bound % 2**64 if isinstance(bound, int) else bound, _WORD)
