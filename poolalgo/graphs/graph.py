"""`capture` and `Graph`."""

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from poolalgo.arrays.checks import device_array, whole_number
from poolalgo.arrays.vector import Vector
from poolalgo.backends.dtypes import is_float, is_number
from poolalgo.backends.interface import Array, Condition, StreamState
from poolalgo.context import Capture, captures, refuse_in_capture, stream_for
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.graphs.region import Region
from poolalgo.memory.holdings import Holdings
from poolalgo.memory.pool import PoolCore, current_core

_STATE_WORDS = 6  # `loop_state` in kernels/loop.cuh


class Graph:
    """Recorded work. Made by `capture`."""

    _core: PoolCore
    _holdings: Holdings
    _stream: StreamState
    _lock: threading.Lock
    _result: Any
    _state: Array

    def __init__(self) -> None:
        raise ArgumentTypeError("make a Graph with capture()")

    @property
    def result(self) -> Any:
        """What the function returned. Each round of a replay rewrites it."""
        return self._result

    @property
    def rounds(self) -> Array:
        """How many rounds the last replay ran, as a 0-d int64 array on the device."""
        return self._state[:1].reshape(())

    def replay(self, times: int | None = None, *, while_nonzero: Any = None, stream: Any = None) -> None:
        """Run the work `times` times (default once) as one launch, and return at once.

        `while_nonzero`, a 0-d array or a Vector, is tested on the device before each round, and needs `times` as its
        cap. A fault ends the loop too.
        """
        refuse_in_capture("replay")
        if times is None and while_nonzero is not None:
            raise ArgumentError("while_nonzero needs times as its cap, so that a loop cannot hang the GPU")
        times = 1 if times is None else whole_number("times", times, most=2**62)
        backend, holdings = self._core.backend, self._holdings
        with self._lock:
            if holdings.loop is None:
                raise StateError("this graph is closed, or its pool is: capture again")
            current_core().backend.check_device("the graph", backend.device)
            state = stream_for(backend, stream)
            flag, condition = self._condition(while_nonzero, stream)
            if state is not self._stream:  # Replays share scratch, and the first needs the blocks' own stream.
                backend.wait_on_device(state, holdings.last_use)
            holdings.loop.launch(state, times, condition)
            self._stream = state
            holdings.used_until(backend.record_event(state))
            if flag is not None:
                self._core.keep([flag], state)

    def _condition(self, x: Any, stream: Any) -> tuple[Array, Condition]:
        if x is None:
            return None, Condition()
        flag = device_array("while_nonzero", x.count if isinstance(x, Vector) else x, stream, written=False)
        if flag.size != 1 or not is_number(flag.dtype):
            raise ArgumentError(
                f"while_nonzero has shape {flag.shape} and dtype {flag.dtype}: give one number or a Vector"
            )
        bits = 8 * flag.itemsize - is_float(flag.dtype)  # -0.0 is zero.
        return flag, Condition(self._core.backend.address_of(flag), flag.itemsize, (1 << bits) - 1)

    def close(self) -> None:
        """Wait for the last replay, and let go of the graph's memory. `result` stays valid."""
        holdings = self._holdings
        with self._lock:
            if holdings.loop is not None:
                refuse_in_capture("close")
                self._core.backend.wait(holdings.last_use, "close")
                holdings.release()
                self._core.backend.faults.raise_pending()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def capture(fn: Callable[..., Any], *args: Any, stream: Any = None) -> Graph:
    """Record the work that `fn(*args)` queues, without running it.

    Python values are frozen as they are now. Waits, transfers and `replay` inside `fn` are refused.
    """
    refuse_in_capture("capture")
    if not callable(fn):
        raise ArgumentTypeError(f"capture takes a function, not a {type(fn).__name__}: pass fn itself, not fn()")
    core = current_core()
    backend, cache = core.backend, core.cache
    home = stream_for(backend, stream)
    graph = Graph.__new__(Graph)
    graph._core, graph._stream, graph._lock = core, home, threading.Lock()
    graph._state = core.empty((_STATE_WORDS,), np.dtype(np.int64), home)
    state = backend.address_of(graph._state)
    backend.set_bytes(state, 0, graph._state.nbytes, home)

    private = backend.new_stream(home.name)  # So that RMM never sees it, and nothing else joins the capture.
    recording = Capture(core, private, home, stop=state + 8)
    recording.objects += [fn, args, graph._state]
    loop = None
    try:
        cache.begin_capture(recording)
        with backend.catching(private) as take, backend.making_current(private, True), core.serving_cupy():
            recording.region = region = Region(backend, take)
            graph._result = fn(*args)
            region.add_foreign_work()
        loop = backend.build_loop([entry.work for entry in region.entries], private, state, len(captures) == 1)
    finally:
        cache.end_capture(recording)
        if loop is None:  # The traceback must not keep the memory.
            graph._result = graph._state = None
            recording.objects.clear()
            cache.release(recording.blocks)
    graph._holdings = Holdings(cache, recording, loop)
    backend.order(home, private)  # The graph's upload is on the private stream.
    graph._holdings.used_until(backend.record_event(home))
    core.graphs.add(graph._holdings)
    return graph
