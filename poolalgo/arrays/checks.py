"""Checks of plain arguments."""

import operator
from typing import Any

import numpy as np

from poolalgo.backends.interface import Array, Shape
from poolalgo.context import stream_for
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.memory.pool import current_core

MAX_ITEMS = 2**56


def whole_number(name: str, value: Any, least: int = 0, most: int = MAX_ITEMS) -> int:
    """An int that the host knows. A device array is refused, since reading it would be a wait."""
    if isinstance(value, bool) or hasattr(value, "__dlpack__") or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, and must be a Python or NumPy integer")
    number = operator.index(value)
    if not least <= number <= most:
        shown = number if abs(number) < 10**30 else "far out of range"
        raise ArgumentError(f"{name} is {shown}, and must lie between {least} and {most}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        raise ArgumentTypeError(f"{name} is {value!r:.40}; give True or False")
    return bool(value)


def as_shape(shape: Any) -> Shape:
    return tuple(whole_number("shape", n) for n in (shape if isinstance(shape, tuple | list) else (shape,)))


def device_array(name: str, x: Any, stream: Any, written: bool = True) -> Array:
    """Any library's array on the pool's device, as one of ours and without a copy."""
    core = current_core()
    backend = core.backend
    adopted = core.adopt(name, x, stream_for(backend, stream), written)
    if adopted is None:
        raise ArgumentTypeError(f"{name} is a {type(x).__name__}, not an array on device {backend.device}: use asarray")
    return adopted[0]
