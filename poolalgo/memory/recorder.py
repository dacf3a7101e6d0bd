"""`Pool.record`: a pool's events, folded into a trace of bounded size as they come."""

import collections
import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from poolalgo.backends import observers
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory import callers
from poolalgo.memory.advice import advice
from poolalgo.memory.cache import Cache
from poolalgo.memory.free_list import FreeList
from poolalgo.memory.sizes import aligned, size_class
from poolalgo.memory.staging import Staging
from poolalgo.memory.trace import Allocation, Growth, Holder, Sample, SizeClass, Trace, Wait, save

MAX_SAMPLES = 2048
MAX_EVENTS = 1000
MAX_TAGS = 32
MAX_ROWS = 256
OTHER = "(other)"

_HolderKey = tuple[str, str, str]


class _Slab:
    """Places the blocks that the cache holds in one endless slab, to learn how long a real one must be."""

    def __init__(self) -> None:
        self.span = 0
        self.blocks: collections.Counter[int] = collections.Counter()  # By size class.
        self._placed: dict[int, tuple[int, int]] = {}
        self._free = FreeList()
        self._free.add_slab(0, 1 << 62)

    def place(self, address: int, size: int) -> None:
        if address not in self._placed:
            offset = self._free.take(aligned(size)) or 0
            self._placed[address] = offset, size
            self.blocks[size_class(size)] += 1
            self.span = max(self.span, offset + aligned(size))

    def remove(self, address: int) -> None:
        if address in self._placed:
            offset, size = self._placed.pop(address)
            self._free.give(offset, aligned(size))
            self.blocks[size_class(size)] -= 1


class _Recorder(observers.Observer):
    """All of its state is guarded by the cache's lock."""

    def __init__(self, cache: Cache, staging: Staging, lines: bool) -> None:
        self._cache, self._staging = cache, staging
        self._package = callers.calling_package() if lines else None
        self._start = time.perf_counter()
        self._usage = cache.freed.upstream.usage()
        self._slab = _Slab()
        self._live: dict[int, tuple[int, str, _HolderKey]] = {}
        self._by_tag: dict[str, int] = {}
        self._by_holder: dict[_HolderKey, int] = {}
        self._in_use = self._growths = 0
        self._peak: tuple[int, float, dict[_HolderKey, int]] = 0, 0.0, {}
        self._timeline: list[Sample] = []
        self._sizes: dict[int, SizeClass] = {}
        self._waits: dict[tuple[str, str], Wait] = {}
        self._growth: collections.deque[Growth] = collections.deque(maxlen=MAX_EVENTS)
        self._allocations: collections.deque[Allocation] = collections.deque(maxlen=MAX_EVENTS)
        for block in cache.live.values():
            self._hold(block.address, block.size, (block.tag, block.stream_name, ""))
        self._sample(0.0)

    def allocated(self, pool: Any, address: int, size: int, stream: str, tag: str, hit: bool) -> None:
        if pool is self._cache:
            now, line = self._now(), self._line()
            entry = self._hold(address, size, (tag, stream, line))
            entry.count += 1
            entry.hits += hit
            self._allocations.append(Allocation(now, size, stream, tag, line, hit))
            self._sample(now)

    def freed(self, pool: Any, address: int) -> None:
        if pool is self._cache and address in self._live:
            size, tag, holder = self._live.pop(address)
            self._in_use -= size
            _take_from(self._by_tag, tag, size)
            _take_from(self._by_holder, holder, size)
            self._sample(self._now())

    def handed_back(self, pool: Any, address: int) -> None:
        if pool is self._cache:
            self._slab.remove(address)

    def grew(self, pool: Any, size: int) -> None:
        if pool is self._cache:
            with pool.lock:
                self._growths += 1
                self._growth.append(Growth(self._now(), size, self._line()))
                self._usage = pool.freed.upstream.usage()

    def shrank(self, pool: Any) -> None:
        if pool is self._cache:
            self._usage = pool.freed.upstream.usage()
            self._sample(self._now())

    def waited(self, what: str, seconds: float) -> None:
        key = what, self._line()
        with self._cache.lock:
            if key not in self._waits and len(self._waits) >= MAX_ROWS:
                key = OTHER, ""
            wait = self._waits.setdefault(key, Wait(*key, 0, 0.0))
            wait.count += 1
            wait.seconds += seconds
            if what == "close" and not self._cache.closed:  # The last chance to ask.
                self._usage = self._cache.freed.upstream.usage()

    def _now(self) -> float:
        return round(time.perf_counter() - self._start, 6)

    def _line(self) -> str:
        return "" if self._package is None else "{}:{}".format(*callers.users_line(self._package))

    def _hold(self, address: int, size: int, holder: _HolderKey) -> SizeClass:
        self._in_use += size
        tag = _add_to(self._by_tag, holder[0], size, MAX_TAGS, OTHER)
        self._live[address] = size, tag, _add_to(self._by_holder, holder, size, MAX_ROWS, (OTHER, OTHER, ""))
        self._slab.place(address, size)
        rounded = size_class(size)
        entry = self._sizes.setdefault(rounded, SizeClass(rounded, 0, 0, 0))
        entry.most_held = max(entry.most_held, self._slab.blocks[rounded])
        return entry

    def _sample(self, now: float) -> None:
        if self._in_use > self._peak[0]:
            self._peak = self._in_use, now, self._by_holder.copy()
        self._timeline.append(Sample(now, self._usage.reserved or 0, self._by_tag.copy()))
        if len(self._timeline) >= MAX_SAMPLES:
            self._timeline = _thinned(self._timeline)

    def snapshot(self) -> Trace:
        with self._cache.lock:
            if not self._cache.closed:
                self._cache.collect()
                self._usage = self._cache.freed.upstream.usage()
            self._sample(now := self._now())
            peak, peak_time, holders = self._peak
            return Trace(
                device=str(self._cache.backend.device),
                seconds=now,
                peak=peak,
                peak_time=peak_time,
                span=self._slab.span,
                direct=self._usage.direct_peak,
                staging=self._staging.reserved,
                growths=self._growths,
                holders=sorted((Holder(*key, size) for key, size in holders.items()), key=lambda h: -h.size),
                sizes=[dataclasses.replace(self._sizes[size]) for size in sorted(self._sizes)],
                timeline=self._timeline.copy(),
                growth=list(self._growth),
                waits=sorted(map(dataclasses.replace, self._waits.values()), key=lambda wait: -wait.seconds),
                allocations=list(self._allocations),
            )


def _add_to(totals: dict[Any, int], key: Any, size: int, most: int, other: Any) -> Any:
    if key not in totals and len(totals) >= most:
        key = other
    totals[key] = totals.get(key, 0) + size
    return key


def _take_from(totals: dict[Any, int], key: Any, size: int) -> None:
    if left := totals.pop(key, 0) - size:
        totals[key] = left


def _thinned(samples: list[Sample]) -> list[Sample]:
    """About half as many: the highest and the last of each stretch of time, so that no spike or plateau is lost."""
    stretch = samples[-1].time / (MAX_SAMPLES // 4) or 1.0
    kept = [samples[0]]
    for _, group in itertools.groupby(samples[1:], lambda sample: sample.time // stretch):
        members = list(group)
        highest = max(members, key=lambda sample: sum(sample.by_tag.values()))
        kept += [highest] if highest is members[-1] else [highest, members[-1]]
    return kept


class Recording:
    """A pool's trace: so far, inside the block of `Pool.record`, and complete after it."""

    _source: _Recorder | Trace

    def __init__(self) -> None:
        raise ArgumentTypeError("make a Recording with `with pool.record() as recording:`")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `poolalgo report` reads."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path is a {type(path).__name__}: give a file's name")
        save(self._trace(), path)

    def advice(self) -> str:
        """The `configure` line that would have served this run with no growth."""
        return advice(self._trace())

    def _trace(self) -> Trace:
        return self._source if isinstance(self._source, Trace) else self._source.snapshot()


@contextlib.contextmanager
def recording(cache: Cache, staging: Staging, lines: bool) -> Iterator[Recording]:
    result = Recording.__new__(Recording)
    with cache.lock:  # No block may come or go between the recorder's first look and its first event.
        cache.collect()
        result._source = recorder = _Recorder(cache, staging, lines)
        observers.add(recorder)
    try:
        yield result
    finally:
        try:
            result._source = recorder.snapshot()  # A Recording must not keep the pool's memory alive.
        finally:
            observers.remove(recorder)
