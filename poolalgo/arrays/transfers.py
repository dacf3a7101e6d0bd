"""Copies between the host and the device."""

import asyncio
import numbers
import time
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from poolalgo.arrays.vector import Vector
from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.foreign import is_tensor, tensor_layout
from poolalgo.backends.host import backend as host
from poolalgo.backends.interface import Array, Backend, Lane, Mark, refuse_in_capture
from poolalgo.errors import ArgumentError, ArgumentTypeError, PoolalgoError
from poolalgo.memory.pool import PoolCore, current_core
from poolalgo.memory.staging import Staging, Transfer
from poolalgo.planning.operands import check_cast


def upload(core: PoolCore, x: Any, dtype: DType | None, lane: Lane, exactly: bool = False) -> Array:
    """A new device array of host data. With `exactly`, floats may not become integers."""
    refuse_in_capture("an upload of host data")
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
    data = data.astype(as_dtype(data.dtype.newbyteorder("="), "x.dtype"), copy=False)
    array = core.empty(data.shape, data.dtype, lane)
    core.staging.upload(_bytes_of(data), core.backend.address_of(array), lane)
    return array


class Future:
    """A copy on its way to the host. Made by `fetch`; it can be awaited."""

    _backend: Backend
    _staging: Staging
    _mark: Mark
    _transfers: list[Transfer]
    _assemble: Callable[[], Any]
    _seen_done = False

    def __init__(self) -> None:
        raise ArgumentTypeError("make a Future with fetch()")

    def done(self) -> bool:
        """Whether `result` would return at once."""
        self._seen_done = self._seen_done or self._mark.done()
        return self._seen_done

    def result(self, timeout: float | None = None) -> Any:
        """Wait at most `timeout` seconds, raise any fault, and return the NumPy copy."""
        if not isinstance(timeout, numbers.Real | None):
            raise ArgumentTypeError(f"timeout={timeout!r} is not a number of seconds")
        return self._result("Future.result", timeout)

    def _result(self, what: str, timeout: float | None = None) -> Any:
        refuse_in_capture(what)
        if self._seen_done:  # It cannot wait, so an audit must not list it.
            self._backend.release_kept()
        else:
            self._backend.wait(self._mark, what, timeout)
            self._seen_done = True
        for transfer in self._transfers:
            self._staging.finish(transfer)
        self._backend.faults.raise_pending()
        return self._assemble()

    def __await__(self) -> Generator[Any, None, Any]:
        start = time.perf_counter()
        while not self.done():
            yield from asyncio.sleep(min((time.perf_counter() - start) / 10, 5e-3)).__await__()
        return self.result()


def fetch(x: Any, *, stream: Any = None) -> Future:
    """Queue a copy to the host of an array, a Vector's valid part, or a tuple of them. Never waits."""
    refuse_in_capture("fetch")
    core = current_core()
    backend = core.backend
    lane = backend.lane_for_work(stream)
    future = Future.__new__(Future)
    future._backend, future._staging, future._transfers = backend, core.staging, []

    def download(array: Array, into: Any) -> None:
        future._transfers += core.staging.download(backend.address_of(array), _bytes_of(into), lane, core.cache)

    future._assemble = _queue(backend, x, lane, stream, download)
    future._mark = backend.mark(lane)
    return future


def to_host(x: Any, *, stream: Any = None) -> Any:
    """Wait for the stream, raise any fault, and return what `fetch(x).result()` would."""
    refuse_in_capture("to_host")
    core = current_core()
    if _size(x) <= core.staging.size // 4:
        return fetch(x, stream=stream)._result("to_host")
    # This call waits in any case, so large data needs no staging, and a Vector's tail can stay where it is.
    backend = core.backend
    lane = backend.lane_for_work(stream)

    def trimmed(x: Any) -> Any:
        if isinstance(x, Vector):
            count = read_count(x, stream, "to_host")
            return x._shaped([x._rows.columns[index][:count] for index in x._indices])
        return tuple(map(trimmed, x)) if isinstance(x, tuple) else x

    def download(array: Array, into: Any) -> None:
        backend.wait(backend.mark(lane), "to_host")
        backend.copy_bytes(into.ctypes.data, backend.address_of(array), into.nbytes, lane)

    assemble = _queue(backend, trimmed(x), lane, stream, download)
    backend.wait(backend.mark(lane), "to_host")
    backend.faults.raise_pending()
    return assemble()


def read_count(vector: Vector, stream: Any, what: str) -> int:
    refuse_in_capture(what)
    return max(int(fetch(vector.count, stream=stream)._result(what)), 0)


def _queue(
    backend: Backend, x: Any, lane: Lane, stream: Any, download: Callable[[Array, Any], None]
) -> Callable[[], Any]:
    """Start the copies of `x`, and return the function that puts their results in its shape."""
    from poolalgo.arrays.copying import copy

    if isinstance(x, tuple):
        parts = [_queue(backend, item, lane, stream, download) for item in x]
        return lambda: tuple(part() for part in parts)
    if isinstance(x, Vector):
        count, data = (_queue(backend, item, lane, stream, download) for item in (x.count, x.data))

        def valid(column: Any) -> Any:
            n = max(int(count()), 0)
            return column if n >= len(column) else column[:n].copy()

        return (lambda: tuple(map(valid, data()))) if x._is_tuple else lambda: valid(data())
    adopted = backend.adopt("x", x, lane)
    if adopted is None:
        raise ArgumentTypeError(
            f"x is a {type(x).__name__}, not an array on device {backend.device}, a Vector or a tuple"
        )
    array = adopted[0] if adopted[0].flags.c_contiguous else copy(adopted[0], stream=stream)
    result = np.empty(array.shape, array.dtype)
    download(array, result)
    backend.keep([array], lane)
    if stream is None and (producer := adopted[1]) is not None:  # Its library's next write must not overtake the copy.
        backend.order(producer, lane)
    return lambda: result


def _size(x: Any) -> int:
    if isinstance(x, Vector):
        return _size(x.data)
    return sum(map(_size, x)) if isinstance(x, tuple) else getattr(x, "nbytes", 0)


def _bytes_of(array: Any) -> Any:
    return host.view(array.ctypes.data, (array.nbytes,), np.dtype(np.uint8), owner=array)
