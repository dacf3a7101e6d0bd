"""`capture` and `Graph`."""

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from poolalgo.arrays.checks import device_array, whole_number
from poolalgo.arrays.vector import Vector
from poolalgo.backends.dtypes import is_float, is_number
from poolalgo.backends.interface import Array, Capture, Condition, Lane, open_captures, refuse_in_capture, this_thread
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.graphs.holdings import Holdings
from poolalgo.memory.pool import PoolCore, current_core
from poolalgo.storage import Rows

_STATE_WORDS = 6  # `loop_state` in kernels/loop.cuh


class Graph:
    """Recorded work. Made by `capture`."""

    _core: PoolCore
    _holdings: Holdings
    _lane: Lane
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
            if holdings.recording is None:
                raise StateError("this graph is closed, or its pool is: capture again")
            current_core().backend.check_device("the graph", backend.device)
            lane = backend.lane_for_work(stream)
            flag, condition = self._condition(while_nonzero, stream)
            if lane is not self._lane:  # Replays share scratch, and the first needs the blocks' own stream.
                backend.wait_on_device(lane, holdings.last_use)
            holdings.recording.launch(lane, times, condition)
            self._lane = lane
            holdings.used_until(backend.mark(lane))
            if flag is not None:
                backend.keep([flag], lane)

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
            if holdings.recording is not None:
                self._core.backend.wait(holdings.last_use, "close")
                holdings.release()
                self._core.backend.faults.raise_pending()

    def _holds(self, rows: Rows) -> bool:
        """Whether they are an operand, or were allocated during the capture."""
        holdings, header, address = self._holdings, rows.memory[-1], rows.backend.address_of(rows.header)
        return any(item is header for item in holdings.objects) or any(b.address == address for b in holdings.blocks)

    def _abandon(self) -> None:
        """The pool is closing, and the device is idle."""
        self._holdings.release()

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
    home = backend.lane_for_work(stream)
    graph = Graph.__new__(Graph)
    graph._core, graph._lane, graph._lock = core, home, threading.Lock()
    graph._state = core.empty((_STATE_WORDS,), np.dtype(np.int64), home)
    state = backend.address_of(graph._state)
    backend.set_bytes(state, 0, graph._state.nbytes, home)

    lane = backend.new_lane(home.name)  # Private, so that RMM never sees it and nothing else joins the capture.
    recording = Capture(lane, home, stop=state + 8)
    recording.held += [fn, args, graph._state]

    def body() -> None:
        with backend.making_current(lane), core.serving_cupy():
            graph._result = fn(*args)

    recorded = None
    try:
        lane.capture = this_thread.capture = recording
        open_captures.add(recording)
        cache.begin_capture(recording)
        recorded = backend.record(lane, body, state)
    finally:
        this_thread.capture = None
        open_captures.discard(recording)
        blocks = cache.end_capture(recording)
        lane.capture = None
        if recorded is None:  # The traceback must not keep the memory.
            graph._result = graph._state = None
            recording.held.clear()
            cache.release(blocks)
    graph._holdings = Holdings(cache, recording.held, blocks, recorded)
    backend.order(home, lane)  # The graph's upload is on the private lane.
    graph._holdings.used_until(backend.mark(home))
    core.graphs.add(graph)
    return graph
