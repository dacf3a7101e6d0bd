"""A back end that keeps a vector clock for each stream, and objects to memory that is reused out of order.

Work runs at once, as on the host, but counts as unfinished until somebody waits for it or `finish` says so.
"""

import functools
import itertools
import weakref
from typing import NamedTuple

from poolalgo.backends import observers
from poolalgo.backends.host.backend import HostBackend
from poolalgo.memory.upstream import HostUpstream


class Race(AssertionError):
    pass


class Span(NamedTuple):
    start: int
    end: int
    allocation: int = 0

    def overlaps(self, other):
        return self.start < other.end and other.start < self.end


class Clock(dict):
    """For each stream, how many of its operations come before this point."""

    def join(self, other):
        self.update({stream: tick for stream, tick in other.items() if not self.covers(stream, tick)})

    def covers(self, stream, tick):
        return self.get(stream, 0) >= tick


class ClockMark(NamedTuple):
    clock: Clock
    finished: Clock

    def done(self):
        return all(self.finished.covers(*entry) for entry in self.clock.items())


class ModelBackend(HostBackend, observers.Observer):
    """It learns of allocations as an observer."""

    def __init__(self):
        super().__init__()
        self._numbers = itertools.count(1)
        self._lanes = weakref.WeakKeyDictionary()
        self._queued, self._finished = Clock(), Clock()
        self._pool, self._allocations = None, {}
        self._uses = []  # (span, stream, tick) of unfinished work.
        self._replaying_on = None

    def _state(self, lane):
        return self._lanes.setdefault(lane, (next(self._numbers), Clock()))

    def mark(self, lane):
        return ClockMark(Clock(self._state(lane)[1]), self._finished)

    def is_idle(self, lane):
        return self.mark(lane).done()

    def wait_on_device(self, lane, mark):
        self._state(lane)[1].join(mark.clock)

    def finish(self, clock):
        self._finished.join(clock)
        self._uses = [use for use in self._uses if not self._finished.covers(*use[1:])]

    def wait(self, mark, what, timeout=None):
        self.finish(mark.clock)
        super().wait(mark, what, timeout)

    def synchronize(self):
        self.finish(self._queued)

    def allocated(self, pool, address, size, *details):
        if pool is not self._pool:  # A closed pool tells of no frees.
            self._pool, self._allocations = pool, {}
        self._allocations[address] = Span(address, address + size, next(self._numbers))

    def freed(self, pool, address):
        self._allocations.pop(address, None)

    def launch(self, work, lane):
        if isinstance(work, functools.partial):  # A call, with its addresses and numbers.
            self._use(work.args[-1], lane)
        super().launch(work, lane)

    def set_bytes(self, address, value, size, lane):
        self._use([address], lane)
        super().set_bytes(address, value, size, lane)

    def copy_bytes(self, to, source, size, lane):
        self._use([to, source], lane)
        super().copy_bytes(to, source, size, lane)

    def record(self, lane, body, state):
        recording = super().record(lane, body, state)
        run = recording.launch

        def launch(lane, times, condition):
            self._replaying_on = lane
            self._use([state], lane)
            run(lane, times, condition)

        recording.launch = launch
        return recording

    def _use(self, addresses, lane):
        spans = [span for span in self._allocations.values() if any(span.start <= a < span.end for a in addresses)]
        recorded = lane.capture is not None
        super().launch(lambda: self._check(spans, self._replaying_on if recorded else lane), lane)

    def _check(self, spans, lane):
        stream, clock = self._state(lane)
        clock[stream] = self._queued[stream] = clock.get(stream, 0) + 1
        for span, (earlier, other, tick) in itertools.product(spans, self._uses):
            if span.overlaps(earlier) and span.allocation != earlier.allocation and not clock.covers(other, tick):
                raise Race(f"{lane.name} uses {span} while {earlier} may still be in use")
        self._uses += [(span, stream, clock[stream]) for span in spans]


class ModelUpstream(HostUpstream):
    """RMM's promise and no more: whoever gets memory is ordered after the stream that gave it back."""

    def __init__(self, backend, settings):
        self._backend, self._returned = backend, []
        super().__init__(settings, backend.total_memory)

    def allocate(self, size, lane):
        address = super().allocate(size, lane)
        self._returned = [(span, mark) for span, mark in self._returned if not mark.done()]
        for span, mark in self._returned:
            if span.overlaps(Span(address, address + size)):
                self._backend.wait_on_device(lane, mark)
        return address

    def deallocate(self, address, size, lane):
        self._returned.append((Span(address, address + size), self._backend.mark(lane)))
        super().deallocate(address, size, lane)
