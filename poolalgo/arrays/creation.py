"""Making arrays in the pool, and wrapping memory that is already on the device."""

import math
from typing import Any

import numpy as np

from poolalgo.arrays.checks import as_shape, device_array, whole_number
from poolalgo.arrays.copying import copy_with
from poolalgo.arrays.filling import clear
from poolalgo.arrays.uploads import upload
from poolalgo.arrays.vector import ArrayCall, Vector
from poolalgo.backends.dtypes import DType, as_dtype, is_float, is_number
from poolalgo.backends.interface import Array, Shape
from poolalgo.context import stream_for
from poolalgo.dispatch.call import Call, is_scalar
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.memory.pool import current_core
from poolalgo.planning import moves
from poolalgo.planning.operands import Form, Length, Scalar
from poolalgo.planning.plan import HostVersion, Plan


def empty(shape: Any, dtype: Any = np.float64, *, stream: Any = None) -> Array:
    """An array with any contents."""
    core = current_core()
    return core.empty(as_shape(shape), as_dtype(dtype), stream_for(core.backend, stream))


def zeros(shape: Any, dtype: Any = np.float64, *, stream: Any = None) -> Array:
    """An array of zeros."""
    array, core = empty(shape, dtype, stream=stream), current_core()
    clear(core, core.backend.address_of(array), array.nbytes, stream_for(core.backend, stream))
    return array


def full(shape: Any, fill_value: Any, dtype: Any = None, *, stream: Any = None) -> Array:
    """An array of one number, which may be a 0-d array."""
    if fill_value is None:
        raise ArgumentTypeError("full: fill_value is None; give a number or a 0-d array")
    return full_with(ArrayCall("full", stream), shape, fill_value, dtype)


def full_with(call: Call, shape: Any, fill_value: Any, dtype: Any) -> Array:
    call.scalar("fill_value", fill_value)
    if dtype is None:
        dtype = np.result_type(fill_value) if is_scalar(fill_value) else call.last_columns()[0][0]
    shape = as_shape(shape)
    call.length(shape[0] if shape else 1)
    return call.run(_full, None, shape[1:], not shape, as_dtype(dtype))


def _full(plan: Plan, value: Scalar, n: int, row_shape: Shape, is_0d: bool, dtype: DType) -> HostVersion:
    (result,) = plan.result(Form.of(dtype, row_shape=row_shape), Length(n), is_0d=is_0d)
    moves.fill(plan, Length(n), result, value.cast(dtype))
    return lambda note, value, n: [(np.full((n, *row_shape), value),)]


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, stream: Any = None) -> Array:
    """Evenly spaced numbers, as `numpy.arange` gives them."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(is_scalar(x) and math.isfinite(x) for x in (start, stop, step)) or step == 0:
        raise ArgumentError(f"arange takes finite numbers and a step other than 0, not {start!r}, {stop!r}, {step!r}")
    start, stop, step = (x.item() if isinstance(x, np.generic) else x for x in (start, stop, step))
    whole = all(isinstance(x, int) for x in (start, stop, step))
    dtype = as_dtype((np.int64 if whole else np.float64) if dtype is None else dtype)
    if not is_number(dtype) or dtype.kind == "b" or not (whole or is_float(dtype)):
        raise ArgumentTypeError(f"arange cannot count from {start!r} by {step!r} in {dtype}: choose another dtype")
    n = whole_number(
        "arange's length", max(0, -((start - stop) // step) if whole else math.ceil((stop - start) / step))
    )
    call = ArrayCall("arange", stream)
    if is_float(dtype):
        wide = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
        start, second = wide.type(dtype.type(start)), wide.type(dtype.type(start + step))
        step = second - start
    else:
        limits = np.iinfo(dtype)
        for value in (start, start + step)[:n]:  # Later ones wrap around, in NumPy too.
            if not limits.min <= value <= limits.max:
                raise ArgumentError(f"arange would hold {value}, which is no value of {dtype}: choose another dtype")
        wide, start, step = np.dtype(np.uint64), start % 2**64, step % 2**64
    call.scalar("start", start)
    call.scalar("step", step)
    call.length(n)
    return call.run(_arange, None, dtype, wide)


def _arange(plan: Plan, start: Scalar, step: Scalar, n: int, dtype: DType, wide: DType) -> HostVersion:
    (result,) = plan.result(Form.of(dtype), Length(n))
    moves.count_up(plan, result, start.cast(wide), step.cast(wide))
    return lambda note, start, step, n: [((start + np.arange(n).astype(wide) * step).astype(dtype),)]


def asarray(x: Any, dtype: Any = None, *, stream: Any = None) -> Array:
    """A device array as a CuPy array, without a copy; host data is copied into the pool before this returns."""
    core = current_core()
    backend = core.backend
    state = stream_for(backend, stream)
    dtype = None if dtype is None else as_dtype(dtype)
    x = copy(x, stream=stream) if isinstance(x, Mapped) else x
    adopted = None if isinstance(x, Vector) else core.adopt("asarray: x", x, state)
    if adopted is None or not backend.is_on_device(adopted[0]):
        return upload(core, x, dtype, state)
    array = adopted[0]
    if dtype is None or dtype == array.dtype:
        return array
    return copy(array, out=core.empty(array.shape, dtype, state), stream=stream)


def copy(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """A contiguous copy of an array, a Vector, host data or a tuple of them. It is converted to the dtype of `out`."""
    return copy_with(ArrayCall("copy", stream), x, out)


def from_pointer(ptr: int, length: int, dtype: Any, *, owner: Any = None) -> Array:
    """An array over `length` items at a device address. It keeps `owner` alive; without one, that is up to you."""
    backend, dtype = current_core().backend, as_dtype(dtype)
    ptr, length = whole_number("ptr", ptr, most=2**63 - 1), whole_number("length", length)
    if length and not ptr:
        raise ArgumentError(f"ptr is null, and length is {length}")
    if length:
        backend.check_address("ptr", ptr)
    return backend.view(ptr, (length,), dtype, None, owner)


def pointer(x: Any) -> int:
    """The address of the first item of a device array, or of a Vector with one column."""
    if isinstance(x, Vector):
        if x._is_tuple:
            raise ArgumentTypeError("each column of this Vector has its own address: unpack it first")
        x = x.data
    return current_core().backend.address_of(device_array("x", x, None, written=False))
