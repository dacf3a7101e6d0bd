"""Who raises which fault.

A stream's work between two points is a *stretch*, and its kernels note their first fault in a `Span`: one for eager
calls, and one for each graph. Stretches are numbered, and a clock tells which of them lie before a point. A wait for
that point reads their spans, with no CUDA call, and raises what no other wait has raised.
"""

import collections
import ctypes
import dataclasses
import functools
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from poolalgo.backends.faults import Record
from poolalgo.backends.streams import DONE, Clock, DeviceEvent, Point, StreamState

MAX_OPEN = 64  # Streams with spans that no point has closed yet, and such spans on one stream.
MAX_LISTED = 10
EXIT_SECONDS = 2.0
_SLAB_RECORDS = 1 << 14
_MIN_RECORDS = 16
_RECORD_BYTES = 64

_numbers = itertools.count(1)


class Span:
    """One record, which is used again once nobody refers to this."""

    __slots__ = ("__del__", "address", "is_pending", "opened", "record")
    __del__: Callable[[], None]
    opened: int  # Counted as stretches are.

    def __init__(self, record: Record) -> None:
        self.record, self.address, self.is_pending = record, ctypes.addressof(record), False


class Run:
    """The replays of a graph that one fault stops: all that are queued before it is raised."""

    has_faulted = is_over = False

    def __init__(self) -> None:
        self.number = next(_numbers)


@dataclasses.dataclass(eq=False)
class _Stretch:
    number: int
    spans: dict[Any, Span]
    event: DeviceEvent | None = None  # None if Ctrl-C came between.


@dataclasses.dataclass(eq=False)
class _Found:
    record: Record
    stream: int
    stretch: int
    opened: int

    def is_before(self, clock: Clock) -> bool:
        return self.stretch <= clock.get(self.stream, 0)


class Moment(NamedTuple):
    """A place in a stream that closes no span, and so costs less than a point."""

    stream: int
    clock: Clock
    number: int

    @classmethod
    def of(cls, stream: StreamState) -> "Moment":
        return cls(stream.number, stream.clock, next(_numbers))


class Share:
    """A Future's own faults: those between its point and that of the fetch before it."""

    def __init__(self, after: Clock, until: Clock) -> None:
        self._after, self._until = after, until
        self.faults: list[_Found] = []

    def offer(self, found: _Found) -> None:
        if found.is_before(self._until) and not found.is_before(self._after):
            self.faults.append(found)


class Ledger:
    """One device's. `backend` records its events and pins its memory."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._lock = threading.RLock()
        self._slabs = [backend.pinned(_SLAB_RECORDS * _RECORD_BYTES)]
        self._records = 0  # Taken from the slabs.
        self._free: list[Record] = []
        self._open: dict[StreamState, None] = {}  # The oldest first.
        self._closed: dict[int, collections.deque[_Stretch]] = {}  # By the stream's number.
        self._behind_default: Clock = {}  # What the default stream waits for, with nobody asking.
        self._standing: list[Span] = []
        self._unraised: list[_Found] = []
        self._shares: weakref.WeakSet[Share] = weakref.WeakSet()
        self._runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()

    # Where faults go

    def new_run(self) -> Run:
        run = Run()
        self._runs[run.number] = run
        return run

    def open(self, stream: StreamState, owner: Any = None, last: Span | None = None) -> Span:
        """The stream's span for eager calls, or for another `owner`, who gets its `last` one again if that is free."""
        with self._lock:
            if (span := stream.spans.get(owner)) is not None:
                return span
            if len(stream.spans) >= MAX_OPEN:
                self.point(stream)
            if len(self._open) >= MAX_OPEN:
                self._close_idly(next(iter(self._open)))
            return self.add(stream, owner, self.new_span() if last is None or last.is_pending else last)

    def add(self, stream: StreamState, owner: Any, span: Span) -> Span:
        """Also for a span that another thread closed just before the work was queued."""
        with self._lock:
            self._open[stream], span.is_pending, span.opened = None, True, next(_numbers)
            return stream.spans.setdefault(owner, span)

    def new_span(self) -> Span:
        """Also for whoever needs a few words of pinned memory."""
        with self._lock:
            if not self._free:
                self._reap()
                while len(self._free) <= max(self._records // 4, _MIN_RECORDS):  # So that reaping stays rare.
                    slab, index = divmod(self._records, _SLAB_RECORDS)
                    if slab == len(self._slabs):
                        self._slabs.append(self._backend.pinned(_SLAB_RECORDS * _RECORD_BYTES))
                    self._records += 1
                    self._free.append(Record.from_buffer(self._slabs[slab], index * _RECORD_BYTES))
            span = Span(self._free.pop())
        span.record.clear()
        span.__del__ = functools.partial(self._free.append, span.record)
        return span

    def standing_span(self) -> Span:
        """One that no point ever closes, for work whose streams and waits we do not see."""
        self._standing.append(span := self.new_span())
        span.opened = 0
        return span

    # Order

    def point(self, stream: StreamState) -> Point:
        """After the stream's work so far."""
        with self._lock:
            if stream.is_blocking and self._open:  # CUDA puts the event behind the work of these as well.
                default = self._backend.default_stream
                for other in [other for other in self._open if other.is_blocking and other is not stream]:
                    if default in (stream, other):
                        self._close_idly(other)
            stretch = self._close(stream)
            event = self._backend.record_event(stream)
            if stretch:
                stretch.event = event
            if stream.is_blocking:
                default = self._backend.default_stream
                self._learn(stream, self._behind_default if stream is default else default.clock)
            return Point(event, stream.clock)

    def follow(self, stream: StreamState, point: Point) -> None:
        """What the stream gets from now on runs after the point, and its waits raise the faults before that."""
        self._backend.wait_on_device(stream, point.event)
        if point.clock:
            with self._lock:
                self._learn(stream, point.clock)

    def fetch_point(self, stream: StreamState) -> tuple[Point, Share]:
        with self._lock:
            point = self.point(stream)
            share = Share(stream.fetched, point.clock)
            if point.clock is not stream.fetched:
                self._shares.add(share)
                for found in self._unraised:
                    share.offer(found)
                stream.fetched = point.clock
            return point, share

    def close(self, stream: StreamState) -> None:
        """Before it is let again."""
        if stream.spans:
            self.point(stream)

    def _close(self, stream: StreamState) -> _Stretch | None:
        """Its event must be recorded after this, so that it follows all work that found the spans open."""
        stretch = _Stretch(next(_numbers), stream.spans) if stream.spans else None
        if stretch:
            self._closed.setdefault(stream.number, collections.deque()).append(stretch)
            self._learn(stream, {stream.number: stretch.number})
            stream.spans = {}
        self._open.pop(stream, None)
        return stretch

    def _close_idly(self, stream: StreamState) -> None:
        """Outside a call on that stream."""
        if stretch := self._close(stream):
            stretch.event = self._backend.event_behind(stream)

    def _learn(self, stream: StreamState, clock: Clock) -> None:
        stream.clock = self._joined(stream.clock, clock)
        if stream.is_blocking and stream is not self._backend.default_stream:
            self._behind_default = self._joined(self._behind_default, stream.clock)

    def _joined(self, clock: Clock, other: Clock) -> Clock:
        """`clock` itself if `other` adds nothing."""
        if all(clock.get(stream, 0) >= stretch for stream, stretch in other.items()):
            return clock
        faulty = {found.stream for found in self._unraised}
        streams = [stream for stream in clock | other if stream in self._closed or stream in faulty]
        return {stream: max(clock.get(stream, 0), other.get(stream, 0)) for stream in streams}

    # Reading and raising

    def raise_before(self, point: Point, share: Share | None = None) -> None:
        """Call once the point's event is done."""
        with self._lock:
            self._settle_before(point.clock)
            if self._unraised or (share and share.faults):
                due = [found for found in self._unraised if found.is_before(point.clock)]
                self._raise([*(share.faults if share else ()), *sorted(due, key=lambda found: found.stretch)])

    def raise_around(self, moment: Moment) -> None:
        """Call once the work before it has ended. Faults that share a span with that work are raised too."""
        with self._lock:
            self._settle_before(moment.clock)
            for span, stream, stretch in self._pending():
                if stream == moment.stream and span.opened < moment.number:
                    self._read(span, stream, stretch)
            own = [found for found in self._unraised if found.stream == moment.stream and found.opened < moment.number]
            self._raise([*(found for found in self._unraised if found.is_before(moment.clock)), *own])

    def raise_from(self, standing: Sequence[Span]) -> None:
        """Raise what has happened in those spans. Never waits."""
        with self._lock:
            others = len(self._unraised)
            for span in standing:
                self._read(span, 0, sys.maxsize)
            self._raise(self._unraised[others:])

    def check(self, most: int | None = 1) -> None:
        """Raise a fault that has happened, on any stream; with `most` None, all of them. Never waits."""
        with self._lock:
            for pending in self._pending():
                if not (most and self._unraised):
                    self._read(*pending)
            self._raise(self._unraised[:most])

    def _pending(self) -> list[tuple[Span, int, int]]:
        """Each span with its stream and stretch. An open one has no stretch, so its fault must be raised at once."""
        closed = [(each.spans, stream, each.number) for stream, queue in self._closed.items() for each in queue]
        opened = [(stream.spans, stream.number, sys.maxsize) for stream in self._open]
        spans = [(span, stream, stretch) for spans, stream, stretch in closed + opened for span in spans.values()]
        return spans + [(span, 0, sys.maxsize) for span in self._standing]

    def print_unraised(self) -> None:
        """At exit. It gives work that may yet fault a moment to end."""
        with self._lock:
            for stream in list(self._open):
                self._close_idly(stream)
            everything = self._backend.record_event(self._backend.stand_in()) if self._standing else DONE
            deadline = time.monotonic() + EXIT_SECONDS
            while time.monotonic() < deadline:
                self._reap()
                if everything.done() and not any(queue[0].event for queue in self._closed.values()):
                    break
                time.sleep(1e-3)
        try:
            self.check(None)
        except Exception as error:
            notes = getattr(error, "__notes__", ())
            print(f"poolalgo: no wait raised this fault: {error}", *notes, sep="\n", file=sys.stderr)

    def _reap(self) -> None:
        for stream in list(self._closed):
            while (queue := self._closed.get(stream)) and (event := queue[0].event) and event.done():
                self._settle(stream)

    def _settle_before(self, clock: Clock) -> None:
        for stream, last in clock.items():
            while (queue := self._closed.get(stream)) and queue[0].number <= last:
                self._settle(stream)

    def _settle(self, stream: int) -> None:
        """Its first closed stretch has ended."""
        queue = self._closed[stream]
        for span in queue[0].spans.values():
            self._read(span, stream, queue[0].number, has_ended=True)
            span.is_pending = False
        if len(queue) == 1:
            del self._closed[stream]
        queue.popleft()

    def _read(self, span: Span, stream: int, stretch: int, has_ended: bool = False) -> None:
        if span.record.kind_and_site and (has_ended or span.record.is_whole()):
            self._unraised.append(found := _Found(Record.from_buffer_copy(span.record), stream, stretch, span.opened))
            span.record.clear()
            for share in self._shares:
                share.offer(found)
            if run := self._runs.get(found.record.run):
                run.has_faulted = True

    def _raise(self, faults: list[_Found]) -> None:
        """Raise the first, with the others as notes. The replays that one fault stopped all repeat it."""
        distinct = list({found.record.run or id(found): found.record for found in faults}.values())
        if distinct:
            error = distinct[0].error()
            for record in distinct[1:MAX_LISTED]:
                error.add_note(f"also: {record.error()}")
            if len(distinct) > MAX_LISTED:
                error.add_note(f"and {len(distinct) - MAX_LISTED:,} more faults")
            raised = set(faults)
            self._unraised = [found for found in self._unraised if found not in raised]
            for record in distinct:
                if run := self._runs.get(record.run):
                    run.is_over = True
            try:
                raise error
            finally:
                del error  # Or its traceback would hold it in a cycle, and the callers' arrays too.
