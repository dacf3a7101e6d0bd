"""Binders: each appends one operand to a call's run-time arguments, in the dtype that the operation uses."""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType, to_word
from poolalgo.errors import ArgumentError

Binder = Callable[[list[Any], Any], None]

bind_array: Binder = list.append


def bind_scalar(dtype: DType) -> Binder:
    if dtype.kind == "b":
        return lambda arguments, value: arguments.append(1 if value else 0)
    return _bind_integer(dtype) if dtype.kind in "iu" else _bind_float(dtype)


def bind_compared(dtype: DType) -> Binder:
    """Two words: a Python int, and an int8 that says whether it lies below (-1), in (0) or above (1) the dtype's range.

    Deciding such a comparison while tracing would make the program depend on the value.
    """
    low, high, mask = _limits(dtype)

    def bind(arguments: list[Any], value: int) -> None:
        arguments += (value & mask, 0) if low <= value <= high else (0, 1 if value > 0 else 0xFF)

    return bind


def bind_bound(dtype: DType, *, upper: bool) -> Binder:
    """A Python int as a bound of `clip`, which may be looser than the dtype's own."""
    low, high, _ = _limits(dtype)
    bind = _bind_integer(dtype)
    return lambda arguments, value: bind(arguments, min(value, high) if upper else max(value, low))


def _limits(dtype: DType) -> tuple[int, int, int]:
    limits = np.iinfo(dtype)
    return limits.min, limits.max, (1 << limits.bits) - 1


def _bind_integer(dtype: DType) -> Binder:
    low, high, mask = _limits(dtype)

    def bind(arguments: list[Any], value: Any) -> None:
        number = int(value)
        if not low <= number <= high:
            raise ArgumentError(
                f"the Python integer {number} does not fit {dtype} ({low} to {high}); "
                "widen the other operand first, as in x.astype('i8') or x.astype('f8')"
            )
        arguments.append(number & mask)

    return bind


def _bind_float(dtype: DType) -> Binder:
    if dtype.kind != "f":
        return _bind_bfloat16(dtype)
    # struct rounds as NumPy does, in a fraction of the time.
    pack = struct.Struct(f"<{dtype.char}").pack
    from_bytes = int.from_bytes

    def bind(arguments: list[Any], value: Any) -> None:
        try:
            packed = pack(float(value))
        except OverflowError:
            packed = pack(math.inf if value > 0 else -math.inf)
        arguments.append(from_bytes(packed, "little"))

    return bind


def _bind_bfloat16(dtype: DType) -> Binder:
    bind_single = _bind_float(np.dtype(np.float32))
    nan = to_word(dtype.type(math.nan))

    def bind(arguments: list[Any], value: Any) -> None:
        bind_single(arguments, value)
        bits = arguments[-1]
        # The upper half of a float32, with ties to even.
        arguments[-1] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else nan | (bits >> 16 & 0x8000)

    return bind
