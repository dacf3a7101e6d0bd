"""A back end that keeps a vector clock for each stream, and objects to memory that is reused out of order.

Work runs at once, as on the host, but counts as unfinished until somebody waits for it or `finish` says so.
"""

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


class ClockEvent(NamedTuple):
    clock: Clock
    finished: Clock

    def done(self):
        return all(self.finished.covers(*entry) for entry in self.clock.items())


class ModelBackend(HostBackend, observers.Observer):
    """It learns of allocations as an observer."""

    def __init__(self):
        super().__init__()
        self._recorded = {}
        self._numbers = itertools.count(1)
        self._streams = weakref.WeakKeyDictionary()
        self._queued, self._finished = Clock(), Clock()
        self._pool, self._allocations = None, {}
        self._uses = []  # (span, stream, tick) of unfinished work.

    def _state(self, stream):
        return self._streams.setdefault(stream, (next(self._numbers), Clock()))

    def record_event(self, stream):
        return ClockEvent(Clock(self._state(stream)[1]), self._finished)

    def is_idle(self, stream):
        return self.record_event(stream).done()

    def wait_on_device(self, stream, event):
        self._state(stream)[1].join(event.clock)

    def finish(self, clock):
        self._finished.join(clock)
        self._uses = [use for use in self._uses if not self._finished.covers(*use[1:])]

    def wait(self, event, what, timeout=None):
        self.finish(event.clock)
        super().wait(event, what, timeout)

    def synchronize(self):
        self.finish(self._queued)

    def allocated(self, pool, address, size, *details):
        if pool is not self._pool:  # A closed pool tells of no frees.
            self._pool, self._allocations = pool, {}
        self._allocations[address] = Span(address, address + size, next(self._numbers))

    def freed(self, pool, address):
        self._allocations.pop(address, None)

    def launch(self, work, stream):
        self._use(work.values, stream)
        super().launch(work, stream)

    def set_bytes(self, address, value, size, stream):
        self._use([address], stream)
        super().set_bytes(address, value, size, stream)

    def copy_bytes(self, to, source, size, stream):
        self._use([to, source], stream)
        super().copy_bytes(to, source, size, stream)

    def recorded(self, op):
        """Each replay of it uses the allocations that it has now."""
        self._recorded[id(op.values)] = op, self._spans(op.values)
        return op

    def _checking(self, batch, pack):
        spans = [span for op in batch.ops for span in self._recorded[id(op.values)][1]]
        return lambda values: lambda stream: (self._check(spans, stream), pack(values)(stream))

    def build_loop(self, works, stream, state, may_wait):
        for batch in works:
            batch.pack = self._checking(batch, batch.pack)
        loop, spans = super().build_loop(works, stream, state, may_wait), self._spans([state])
        run = loop.launch

        def launch(stream, *settings):
            self._check(spans, stream)
            run(stream, *settings)

        loop.launch = launch
        return loop

    def _spans(self, values):
        addresses = [value for value in values if isinstance(value, int)]
        return [span for span in self._allocations.values() if any(span.start <= a < span.end for a in addresses)]

    def _use(self, addresses, stream):
        self._check(self._spans(addresses), stream)

    def _check(self, spans, stream):
        name, (stream, clock) = stream.name, self._state(stream)
        clock[stream] = self._queued[stream] = clock.get(stream, 0) + 1
        for span, (earlier, other, tick) in itertools.product(spans, self._uses):
            if span.overlaps(earlier) and span.allocation != earlier.allocation and not clock.covers(other, tick):
                raise Race(f"{name} uses {span} while {earlier} may still be in use")
        self._uses += [(span, stream, clock[stream]) for span in spans]


class ModelUpstream(HostUpstream):
    """RMM's promise and no more: whoever gets memory is ordered after the stream that gave it back."""

    def __init__(self, backend, settings):
        self._backend, self._returned = backend, []
        super().__init__(settings, backend.total_memory)

    def allocate(self, size, stream):
        address = super().allocate(size, stream)
        self._returned = [(span, event) for span, event in self._returned if not event.done()]
        for span, event in self._returned:
            if span.overlaps(Span(address, address + size)):
                self._backend.wait_on_device(stream, event)
        return address

    def deallocate(self, address, size, stream):
        self._returned.append((Span(address, address + size), self._backend.record_event(stream)))
        super().deallocate(address, size, stream)
