"""Bringing host data into the pool."""

from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.foreign import is_tensor, tensor_layout
from poolalgo.backends.host import backend as host
from poolalgo.backends.interface import Array
from poolalgo.backends.streams import StreamState
from poolalgo.context import refuse_in_capture
from poolalgo.errors import ArgumentError, PoolalgoError
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.operands import check_cast


def upload(core: PoolCore, x: Any, dtype: DType | None, stream: StreamState, exactly: bool = False) -> Array:
    """A new device array of host data."""
    refuse_in_capture("an upload of host data")
    data = host_data(x, dtype, exactly)
    array = core.empty(data.shape, data.dtype, stream)
    core.staging.upload(bytes_of(data), core.backend.address_of(array), stream)
    return array


def host_data(x: Any, dtype: DType | None, exactly: bool) -> Any:
    """As a contiguous NumPy array that a device can hold. With `exactly`, floats may not become integers."""
    try:
        if is_tensor(x):
            x = host.view(*tensor_layout("x", x), owner=x)
        if np.ma.is_masked(x):
            raise ValueError("it has masked items; pass x.filled(...) or x.compressed()")
        if exactly and dtype is not None and (plain := np.asarray(x)).size and plain.dtype.kind == "f":
            check_cast("x", plain.dtype, dtype)
        data = np.asarray(x, dtype, order="C")
    except PoolalgoError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise ArgumentError(f"x is not an array{f' of {dtype}' if dtype else ''}: {error}") from None
    return data.astype(as_dtype(data.dtype.newbyteorder("="), "x.dtype"), copy=False)


def bytes_of(array: Any) -> Any:
    return host.view(array.ctypes.data, (array.nbytes,), np.dtype(np.uint8), owner=array)
