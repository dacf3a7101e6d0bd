"""Bringing arrays and Vectors to the host."""

import asyncio
import numbers
import time
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from poolalgo.arrays.copying import copy_with, stored
from poolalgo.arrays.uploads import bytes_of
from poolalgo.backends.interface import Array, Backend
from poolalgo.backends.ledger import Share
from poolalgo.backends.streams import Point, StreamState
from poolalgo.context import follow, refuse_in_capture, stream_for
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.pool import PoolCore, current_core
from poolalgo.memory.staging import Staging, Transfer
from poolalgo.storage import VectorBase


class Future:
    """A copy on its way to the host. Made by `fetch`; it can be awaited."""

    _backend: Backend
    _staging: Staging
    _point: Point
    _share: Share
    _transfers: list[Transfer]
    _assemble: Callable[[], Any]
    _seen_done = False

    def __init__(self) -> None:
        raise ArgumentTypeError("make a Future with fetch()")

    def done(self) -> bool:
        """Whether `result` would return at once."""
        self._seen_done = self._seen_done or self._point.event.done()
        return self._seen_done

    def result(self, timeout: float | None = None) -> Any:
        """Wait at most `timeout` seconds, and return the NumPy copy, or raise a fault that came before the fetch."""
        if not isinstance(timeout, numbers.Real | None):
            raise ArgumentTypeError(f"timeout={timeout!r} is not a number of seconds")
        return self._result("Future.result", timeout)

    def _result(self, what: str, timeout: float | None = None) -> Any:
        refuse_in_capture(what)
        if self._seen_done:  # It cannot wait, so an audit must not list it.
            self._backend.release_kept()
        else:
            self._backend.wait(self._point.event, what, timeout)
            self._seen_done = True
        for transfer in self._transfers:
            self._staging.finish(transfer)
        self._backend.faults.raise_before(self._point, self._share)
        return self._assemble()

    def __await__(self) -> Generator[Any, None, Any]:
        start = time.perf_counter()
        while not self.done():
            yield from asyncio.sleep(min((time.perf_counter() - start) / 10, 5e-3)).__await__()
        follow()
        return self.result()


def fetch(x: Any, *, stream: Any = None) -> Future:
    """Queue a copy to the host of an array, a Vector's valid part, or a tuple of them. Never waits."""
    refuse_in_capture("fetch")
    core = current_core()
    backend = core.backend
    state = stream_for(backend, stream)
    future = Future.__new__(Future)
    future._backend, future._staging, future._transfers = backend, core.staging, []

    def download(array: Array, into: Any) -> None:
        future._transfers += core.staging.download(backend.address_of(array), bytes_of(into), state, core.cache)

    future._assemble = _queue(core, stored(PoolCall, x, stream), state, stream, download)
    future._point, future._share = backend.faults.fetch_point(state)
    return future


def to_host(x: Any, *, stream: Any = None) -> Any:
    """Wait for the stream, raise any fault, and return what `fetch(x).result()` would."""
    refuse_in_capture("to_host")
    core, x = current_core(), stored(PoolCall, x, stream)
    if _size(x) <= core.staging.size // 4:
        return fetch(x, stream=stream)._result("to_host")
    # This call waits in any case, so large data needs no staging, and a Vector's tail can stay where it is.
    backend = core.backend
    state = stream_for(backend, stream)

    def trimmed(x: Any) -> Any:
        if isinstance(x, VectorBase):
            count = read_count(x, stream, "to_host")
            return x._each(lambda column: column[:count])
        return tuple(map(trimmed, x)) if isinstance(x, tuple) else x

    def download(array: Array, into: Any) -> None:
        backend.wait(backend.record_event(state), "to_host")
        backend.copy_bytes(into.ctypes.data, backend.address_of(array), into.nbytes, state)

    assemble = _queue(core, trimmed(x), state, stream, download)
    point = backend.faults.point(state)
    backend.wait(point.event, "to_host")
    backend.faults.raise_before(point)
    return assemble()


def read_count(vector: VectorBase, stream: Any, what: str) -> int:
    refuse_in_capture(what)
    return max(int(fetch(vector._rows.count, stream=stream)._result(what)), 0)


def _queue(
    core: PoolCore, x: Any, state: StreamState, stream: Any, download: Callable[[Array, Any], None]
) -> Callable[[], Any]:
    """Start the copies of `x`, and return the function that puts their results in its shape."""
    if isinstance(x, tuple):
        parts = [_queue(core, item, state, stream, download) for item in x]
        return lambda: tuple(part() for part in parts)
    if isinstance(x, VectorBase):
        count, data = (_queue(core, item, state, stream, download) for item in (x._rows.count, x._each()))

        def valid(column: Any) -> Any:
            n = max(int(count()), 0)
            return column if n >= len(column) else column[:n].copy()

        return (lambda: tuple(map(valid, data()))) if x._is_tuple else lambda: valid(data())
    adopted = core.adopt("x", x, state)
    if adopted is None:
        raise ArgumentTypeError(
            f"x is a {type(x).__name__}, not an array on device {core.backend.device}, a Vector or a tuple"
        )
    array = adopted[0] if adopted[0].flags.c_contiguous else copy_with(PoolCall("copy", stream), adopted[0], None)
    result = np.empty(array.shape, array.dtype)
    download(array, result)
    core.keep([array], state)
    if stream is None and (producer := adopted[1]) is not None:  # Its library's next write must not overtake the copy.
        core.backend.order(producer, state)
    return lambda: result


def _size(x: Any) -> int:
    if isinstance(x, VectorBase):
        return _size(x._each())
    return sum(map(_size, x)) if isinstance(x, tuple) else getattr(x, "nbytes", 0)
