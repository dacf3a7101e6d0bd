"""`capture` and `Graph`."""

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from poolalgo.arrays.checks import device_array, whole_number
from poolalgo.arrays.vector import Vector
from poolalgo.backends.dtypes import is_float, is_number
from poolalgo.backends.foreign import tell_autograd
from poolalgo.backends.interface import LOOP_STATE_WORDS, Array, Condition, Replay
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.ledger import Moment, Run, Span
from poolalgo.backends.streams import StreamState
from poolalgo.context import Capture, captures, refuse_in_capture, stream_for
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.graphs.region import Region
from poolalgo.memory.holdings import Holdings
from poolalgo.memory.pool import PoolCore, current_core


class Graph:
    """Recorded work. Made by `capture`."""

    _core: PoolCore
    _holdings: Holdings
    _stream: StreamState
    _lock: threading.Lock
    _result: Any
    _moment: Moment  # Just after the last replay.
    _state: Array
    _tensors: list[Any]  # Those that it writes.
    _run: Run | None  # None if it cannot fault.
    _span: Span | None = None  # That of the last replay.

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
        cap. A fault ends the loop too, and the replays that are queued before the fault is raised.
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
            run, span, may_be_stopped = self._run, None, False
            if run:
                run = self._run = backend.faults.new_run() if run.is_over else run
                may_be_stopped = self._may_have_faulted(run)
                span = self._span = backend.faults.open(state, run, self._span)
            replay = Replay(times, condition, run.number if run else 0, span.address if span else 0)
            try:
                holdings.loop.launch(state, replay, may_be_stopped)
                self._note_use(state, span, flag)
            except BaseException:
                self._note_use(state, span, flag)  # Ctrl-C may have come after the launch.
                raise

    def _may_have_faulted(self, run: Run) -> bool:
        """The span is looked at before the run, because reading it moves its fault there."""
        if self._span is None:
            return False
        return not self._holdings.last_use.done() or bool(self._span.record.kind_and_site) or run.has_faulted

    def _note_use(self, state: StreamState, span: Span | None, flag: Array) -> None:
        backend = self._core.backend
        self._holdings.used_until(event := backend.record_event(state))
        if state.is_borrowed:
            state.last_use = event
        if span and state.spans.get(self._run) is not span:
            backend.faults.add(state, span, span)
        self._stream, self._moment = state, Moment.of(state)
        if flag is not None:
            self._core.keep([flag], state)
        tell_autograd(self._tensors)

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
        """Wait for the last replay, let go of the graph's memory, and raise any fault. `result` stays valid."""
        holdings = self._holdings
        with self._lock:
            if holdings.loop is not None:
                refuse_in_capture("close")
                self._core.backend.wait(holdings.last_use, "close")
                holdings.release()
                self._tensors.clear()
                self._core.backend.faults.raise_around(self._moment)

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
    graph._state = core.empty((LOOP_STATE_WORDS,), np.dtype(np.int64), home)
    state = backend.address_of(graph._state)
    backend.set_bytes(state, 0, graph._state.nbytes, home)

    tenancy = backend.new_stream(home.name, for_capture=True)  # Private, so that nothing else joins the capture.
    private = tenancy.stream
    recording = Capture(core, private, home, state)
    recording.objects += [fn, args, graph._state]
    loop = None
    with Deferred() as interrupts:
        try:
            cache.begin_capture(recording)
            with backend.catching(private) as take, backend.making_current(private, True), core.serving_cupy():
                recording.region = region = Region(backend, take)
                with interrupts.allowed():
                    graph._result = fn(*args)
                region.add_foreign_work()
            loop = backend.build_loop([entry.work for entry in region.entries], private, state, len(captures) == 1)
        finally:
            cache.end_capture(recording)
            if loop is None:  # The traceback must not keep the memory.
                graph._result = graph._state = None
                recording.objects.clear()
                cache.release(recording.blocks)
        graph._run = backend.faults.new_run() if region.may_fault else None
        graph._holdings, graph._tensors = Holdings(cache, recording, loop), recording.tensors
        backend.order(home, private)  # The graph's upload is on the private stream.
        graph._holdings.used_until(backend.record_event(home))
        graph._moment = Moment.of(home)
        core.graphs.add(graph._holdings)
    return graph
