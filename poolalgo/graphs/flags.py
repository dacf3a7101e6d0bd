"""What decides a branch or ends a loop: one number on the device, a `mapped` of such, or a Vector's count."""

from typing import Any

from poolalgo.arrays.checks import device_array
from poolalgo.arrays.creation import copy
from poolalgo.arrays.vector import Vector
from poolalgo.backends.dtypes import is_float, is_number
from poolalgo.backends.interface import Array
from poolalgo.backends.loops import Flag
from poolalgo.dispatch.call import is_scalar
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.memory.pool import current_core


def flag_array(name: str, x: Any, stream: Any) -> Array:
    if is_scalar(x):
        raise ArgumentTypeError(
            f"{name} is {x!r}, which the host knows already: give one number on the device, such as a result of "
            "transform or reduce, or a Vector"
        )
    if isinstance(x, Mapped) and isinstance(x := copy(x, stream=stream), Vector | tuple):
        raise ArgumentError(f"{name} is a mapped of a Vector or with several columns: give one number")
    array = device_array(name, x.count if isinstance(x, Vector) else x, stream, written=False)
    if array.size != 1 or not is_number(array.dtype):
        raise ArgumentError(f"{name} has shape {array.shape} and dtype {array.dtype}: give one number or a Vector")
    return array


def renew(x: Any, array: Array, stream: Any = None) -> None:
    """Bring what `flag_array` gave up to date."""
    if isinstance(x, Mapped):
        copy(x, out=array, stream=stream)


def flag_of(array: Array) -> Flag:
    """One that always holds for None."""
    if array is None:
        return Flag()
    return Flag(current_core().backend.address_of(array), array.itemsize, mask_of(array.dtype))


def mask_of(dtype: Any) -> int:
    """The bits of which a true value has some. -0.0 is false."""
    return (1 << 8 * dtype.itemsize - is_float(dtype)) - 1
