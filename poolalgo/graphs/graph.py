"""`capture` and `Graph`."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from poolalgo.arrays import checks
from poolalgo.arrays.transfers import fetch
from poolalgo.arrays.uploads import bytes_of
from poolalgo.arrays.vector import Vector
from poolalgo.backends.faults import LoopProgress
from poolalgo.backends.foreign import tell_autograd
from poolalgo.backends.interface import Array
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.ledger import Moment, Run, Span
from poolalgo.backends.loops import LOOP_STATE_WORDS, MAX_TIMES, Flag, InnerLoop, Mailbox, Replay
from poolalgo.backends.streams import StreamState
from poolalgo.context import Capture, captures, refuse_in_capture, stream_for
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.graphs.carry import check_carry
from poolalgo.graphs.flags import flag_array, flag_of, renew
from poolalgo.graphs.growth import check_growing, doubled
from poolalgo.graphs.mapped_flag import MappedFlag, is_made_by
from poolalgo.graphs.recording import Recorded, Step, record
from poolalgo.memory.pool import PoolCore, current_core

_ALWAYS = Flag()


class Graph:
    """Recorded work. Made by `capture`."""

    _core: PoolCore
    _step: Step | None  # None once closed.
    _recorded: Recorded
    _state: Array
    _pinned: Span  # It has the memory of the mailbox.
    _mailbox: Mailbox
    _lock: threading.RLock
    _stream: StreamState  # That of the last replay,
    _moment: Moment  # the place just after it,
    _span: Span | None = None  # and where its faults go.
    _run: Run | None = None  # None if it cannot fault.
    _mapped_flag: MappedFlag | None = None  # The last that a replay had.
    _has_replayed = False

    def __init__(self) -> None:
        raise ArgumentTypeError("make a Graph with capture()")

    def __str__(self) -> str:
        """The launches of a round, each with the calls that were fused into it."""
        return self._recorded.listing

    @property
    def result(self) -> Any:
        """What the function returned, or the carry. Each round of a replay rewrites it."""
        return self._recorded.result

    @property
    def rounds(self) -> Array:
        """How many rounds the last replay ran, as a 0-d int64 array on the device."""
        return self._state[:1].reshape(())

    @property
    def progress(self) -> int:
        """The rounds so far of the replay that is running, roughly, or those of the last one. Never waits."""
        return self._mailbox.rounds

    def cancel(self) -> None:
        """End the running replay at the end of a round, and those that are queued. Never waits."""
        self._mailbox.cancels += 1

    def replay(self, times: int | None = None, *, while_nonzero: Any = None, stream: Any = None) -> None:
        """Run the work `times` times (default once) as one launch, and return at once.

        `while_nonzero`, a 0-d array, a `mapped` of such or a Vector, is tested on the device before each round, and
        needs `times` as its cap. A fault ends the loop too, and the replays that are queued before the fault is raised.
        Inside a capture, this is an inner loop.
        """
        if times is None and while_nonzero is not None:
            raise ArgumentError("while_nonzero needs times as its cap, so that a loop cannot hang the GPU")
        times = 1 if times is None else checks.whole_number("times", times, most=MAX_TIMES)
        cancels = self._mailbox.cancels
        with self._locked():
            state, flag, kept = self._take(times, while_nonzero, stream)
            if capture := captures.get(state):
                self._embed(capture, times, flag, kept, while_nonzero)
            else:
                self._launch(state, Replay(0, times, flag, 0, 0, self._pinned.address, cancels, 0, 0), kept, stream)

    def run(
        self, times: int, *, while_nonzero: Any = None, grow: Any = (), progress: bool = False, stream: Any = None
    ) -> int:
        """Replay and wait, and return the rounds. Ctrl-C stops it at the end of a round.

        Between rounds, a Vector in `grow` that is over half full is doubled, and the function is recorded again.
        `progress` shows a bar.
        """
        refuse_in_capture("Graph.run")
        times, cancels = checks.whole_number("times", times, most=MAX_TIMES), self._mailbox.cancels
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._locked())
            if not isinstance(grow, tuple) or grow:
                self._drop_mapped_flag()
            vectors = check_growing(grow, self._recorded)
            state, flag, kept = self._take(times, while_nonzero, stream)
            if vectors and flag.is_made_by_loop and not self._recorded.output_at(flag.address):
                raise ArgumentError("growing makes the step's while_nonzero anew, so the step has to return it")
            if checks.flag("progress", progress):
                from poolalgo.graphs.progress_bar import ProgressBar

                stack.enter_context(ProgressBar(times, lambda: self.progress))
            stack.enter_context(Deferred(self.cancel))
            replay = Replay(0, times, flag, 0, 0, self._pinned.address, cancels, 0, 0)
            return self._run_growing(state, replay, kept, vectors, while_nonzero, stream)

    def _run_growing(
        self, state: StreamState, replay: Replay, kept: list[Array], vectors: list[Vector], given: Any, stream: Any
    ) -> int:
        core, backend = self._core, self._core.backend
        limits = core.empty((len(vectors), 2), np.dtype(np.int64), state)  # Now, so that nothing fails after a growth.
        replay = replay._replace(limits=backend.address_of(limits), limit_count=len(vectors))
        while True:
            counts, halves = tuple(vector.count for vector in vectors), [vector.capacity // 2 for vector in vectors]
            table = np.array([*zip(map(backend.address_of, counts), halves, strict=True)], np.int64)
            core.staging.upload(bytes_of(table), replay.limits, state)
            self._launch(state, replay, [*kept, limits], stream)
            words, counts, flags = fetch((self._state, counts, tuple(kept)), stream=stream)._result("Graph.run")
            progress, flag, old = LoopProgress.from_buffer(words), replay.flag, self._recorded
            crowded = [vector for vector, count, half in zip(vectors, counts, halves, strict=True) if count > half]
            goes_on = all(flags) or (flag.is_made_by_loop and not progress.has_run)
            if not (goes_on and crowded) or progress.rounds == replay.times or self._mailbox.cancels > replay.cancels:
                return progress.rounds
            self._drop_mapped_flag()
            self._adopt(doubled(crowded, old, functools.partial(self._record, state), stream), state)
            old.holdings.release()
            if isinstance(given, Mapped):
                _, flag, kept = self._take(replay.times, given, stream)
            elif flag.is_made_by_loop and (output := old.output_at(flag.address)):
                flag = flag._replace(address=self._recorded.outputs[output[0]].spans[output[1]].start)
                kept = [backend.view(flag.address, (), kept[0].dtype)]
            backend.set_bytes(backend.address_of(self._state) + LoopProgress.has_run.offset, 0, 8, state)
            replay = replay._replace(start=progress.rounds, flag=flag)

    def _record(self, stream: StreamState) -> Recorded:
        assert self._step is not None
        state = self._core.backend.address_of(self._state)
        return record(self._core, stream, self._step, state, [self._step, self._state, self._pinned])

    def _adopt(self, recorded: Recorded, stream: StreamState) -> None:
        self._recorded, self._stream, self._moment, self._has_replayed = recorded, stream, Moment.of(stream), False
        self._run = self._core.backend.faults.new_run() if recorded.may_fault else None

    def _locked(self) -> contextlib.AbstractContextManager[Any]:
        """With the graphs that it replays, whose scratch it uses."""
        if not self._recorded.graphs:
            return self._lock
        with contextlib.ExitStack() as stack:
            for graph in sorted([self, *self._recorded.graphs], key=id):
                stack.enter_context(graph._lock)
            return stack.pop_all()

    def _take(self, times: int, while_nonzero: Any, stream: Any) -> tuple[StreamState, Flag, list[Array]]:
        """Check a replay's arguments. The list has the flag's array, if there is one."""
        backend, recorded = self._core.backend, self._recorded
        if recorded.holdings.loop is None:
            raise StateError("this graph is closed, or its pool is: capture again")
        current_core().backend.check_device("the graph", backend.device)
        if recorded.rebound and times > 1:
            raise StateError(recorded.assignments)
        if recorded.rebound and times:
            warnings.warn(f"{recorded.assignments}. Only graphs that take turns are right", RuntimeWarning, 3)
        state = stream_for(backend, stream)
        if while_nonzero is None:
            return state, _ALWAYS, []
        if not isinstance(while_nonzero, Mapped):
            flag = flag_of(array := flag_array("while_nonzero", while_nonzero, stream))
            return state, flag._replace(is_made_by_loop=recorded.makes(flag.address)), [array]
        if state in captures:
            array = flag_array("while_nonzero", while_nonzero, stream)
        else:
            if not (self._mapped_flag and self._mapped_flag.serves(while_nonzero, stream)):
                self._mapped_flag = MappedFlag(self._core, while_nonzero, recorded, self._state, state, stream)
            array = self._mapped_flag.array
        return state, flag_of(array)._replace(is_made_by_loop=is_made_by(recorded, while_nonzero, stream)), [array]

    def _drop_mapped_flag(self) -> None:
        if self._mapped_flag and (holdings := self._mapped_flag.recorded.holdings).loop is not None:
            self._core.backend.wait(holdings.last_use, "Graph.run")
            holdings.release()
        self._mapped_flag = None

    def _embed(self, capture: Capture, times: int, flag: Flag, kept: list[Array], given: Any) -> None:
        core, holdings = self._core, self._recorded.holdings
        assert holdings.loop is not None
        holdings.loop.is_embedded = True
        core.keep([*kept, *holdings.objects], capture.stream)
        core.cache.hold(holdings.blocks, capture.blocks)
        capture.tensors += self._recorded.tensors
        capture.region.graphs |= {self, *self._recorded.graphs}
        body = [*holdings.entries, *(capture.region.record(lambda: renew(given, *kept))[0] if kept else ())]
        capture.region.add(InnerLoop(core.backend.address_of(self._state), times, 0, flag, body))

    def _launch(self, state: StreamState, replay: Replay, kept: list[Array], stream: Any) -> None:
        backend, recorded = self._core.backend, self._recorded
        for graph in (self, *self._recorded.graphs):
            if state is not graph._stream:  # Replays share scratch, and the first needs the blocks' own stream.
                backend.wait_on_device(state, graph._recorded.holdings.last_use)
        if (mapped := self._mapped_flag) and kept and kept[0] is mapped.array:
            mapped.store(stream)
            recorded = mapped.recorded
            self._run = self._run or (backend.faults.new_run() if recorded.may_fault else None)
        loop, last, span = recorded.holdings.loop, self._span, None
        assert loop is not None
        if run := self._run:
            run = self._run = backend.faults.new_run() if run.is_over else run
            span = self._span = backend.faults.open(state, run, last)
            replay = replay._replace(run=run.number, record=span.address)
        try:
            loop.launch(state, replay, functools.partial(self._is_alone, last))
            self._note_use(state, span, kept)
        except BaseException:
            self._note_use(state, span, kept)  # Ctrl-C may have come after the launch.
            raise

    def _is_alone(self, last: Span | None) -> bool:
        """The span is looked at before the run, because reading it moves its fault there."""
        if self._has_replayed and not self._recorded.holdings.last_use.done():
            return False
        return not (self._run and last and (last.record.kind_and_site or self._run.has_faulted))

    def _note_use(self, state: StreamState, span: Span | None, kept: list[Array]) -> None:
        backend = self._core.backend
        event = backend.record_event(state)
        for graph in (self, *self._recorded.graphs):
            graph._recorded.holdings.used_until(event)
            graph._stream = state
        if self._mapped_flag:
            self._mapped_flag.recorded.holdings.used_until(event)
        if state.is_borrowed:
            backend.leave(state, event)
        if span and state.spans.get(self._run) is not span:
            backend.faults.add(state, span, span)
        self._moment, self._has_replayed = Moment.of(state), True
        if kept:
            self._core.keep(kept, state)
        tell_autograd(self._recorded.tensors)

    def close(self) -> None:
        """Wait for the last replay, let go of the graph's memory, and raise any fault. `result` stays valid."""
        with self._lock:
            if (holdings := self._recorded.holdings).loop is not None:
                refuse_in_capture("close")
                self._core.backend.wait(holdings.last_use, "close")
                self._drop_mapped_flag()
                holdings.release()
                self._step, self._recorded = None, self._recorded._replace(tensors=[], graphs=[])
                self._core.backend.faults.raise_around(self._moment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def capture(fn: Callable[..., Any], *args: Any, carry: Any = None, stream: Any = None) -> Graph:
    """Record the work that `fn(*args)` queues, without running it.

    With `carry`, an array, a Vector or a tuple of them, a round is `carry = fn(*carry, *args)`, assigned into those.
    Python values are frozen as they are now. Waits and transfers inside `fn` are refused.
    """
    refuse_in_capture("capture")
    if not callable(fn):
        raise ArgumentTypeError(f"capture takes a function, not a {type(fn).__name__}: pass fn itself, not fn()")
    core = current_core()
    backend = core.backend
    home = stream_for(backend, stream)
    if carry is not None:
        check_carry(backend, carry, stream)
    graph = Graph.__new__(Graph)
    graph._core, graph._step, graph._lock = core, Step(fn, args, carry), threading.RLock()
    graph._pinned = backend.faults.new_span()
    graph._mailbox = Mailbox.from_address(graph._pinned.address)
    graph._mailbox.cancels = graph._mailbox.rounds = 0
    graph._state = core.empty((LOOP_STATE_WORDS,), np.dtype(np.int64), home)
    backend.set_bytes(backend.address_of(graph._state), 0, graph._state.nbytes, home)
    try:
        graph._adopt(graph._record(home), home)
    except BaseException:
        del graph._state  # The traceback must not keep the memory.
        raise
    return graph
