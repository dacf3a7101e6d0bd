"""The memory that a pool has reserved: how it grows, and how it goes back.

A `Heap` hands out blocks, and never grows by itself. An `Arena` takes memory from the driver in *chunks* and adds them
to the heap. To give a chunk back, it takes it out of the heap again like any other block.
"""

import abc
import bisect
import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Protocol

from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.streams import DeviceEvent
from poolalgo.memory.free_list import Span, gaps
from poolalgo.memory.sizes import TEXTURE_ALIGNMENT, aligned

MIN_STEP = 2 << 20
STEPS_TO_DOUBLE = 64  # A step is at least this share of the arena, so that many small arrays take few steps.
ADDRESS_SPACE = 1 << 57


class Heap(Protocol):
    """Best fit, in which free neighbours join. `add` and `remove` are ordered on one stream of its own."""

    def add(self, address: int, size: int) -> None: ...

    def remove(self, size: int) -> int:
        """Take out a free span, with no record of it as a block. Raises MemoryError."""

    def event(self) -> DeviceEvent:
        """After all work that used what has been removed."""

    def blocks(self) -> dict[int, int]:
        """The size of each block that it has handed out, by address."""

    def bytes_out(self) -> int: ...


class Arena(abc.ABC):
    """Its caller holds the cache's lock."""

    def __init__(self, heap: Heap, floor: int, limit: int) -> None:
        self.steps = 0  # How often it has taken memory.
        self._heap = heap
        self._floor = floor  # What `trim` keeps.
        self._limit = limit
        self._size = 0  # Of all chunks.
        self._is_changing = False
        self._chunks: dict[int, int] = {}
        self._withheld: dict[int, int] = {}  # Parts of chunks that are kept out of the heap until it is short.
        self._leaving: list[tuple[Span, DeviceEvent]] = []  # Trimmed chunks that queued work may still use.

    @property
    def reserved(self) -> int:
        return min(self._size - sum(self._withheld.values()), self._limit)

    def free_spans(self, idle: Collection[int] = ()) -> list[Span]:
        """In order. The blocks at the `idle` addresses count as free."""
        blocks = [(address, aligned(size)) for address, size in self._heap.blocks().items() if address not in idle]
        outside = gaps(sorted(self._chunks.items()), 0, ADDRESS_SPACE)
        return list(gaps(sorted([*blocks, *self._withheld.items(), *outside]), 0, ADDRESS_SPACE))

    def grow(self, size: int, peak: int, rearrange: bool = False) -> bool:
        """Make room for a block that the heap has refused, and return whether there is any point in asking again.

        `peak` is the most that has been in use, that block included. With `rearrange`, it first uses up the free memory
        that it has, whatever that costs.
        """
        if self._is_changing or self._heap.bytes_out() + size > self._limit:
            return False
        with self._changing():
            if not self._withheld and not self._leaving:
                return self._grow(size, peak, rearrange)
            self._chunks.update(returning := [chunk for chunk, _ in self._leaving])
            for span in (*returning, *self._withheld.items()):
                self._heap.add(*span)
            self._withheld, self._leaving = {}, []
            return True

    def trim(self, patience: float) -> None:
        """Let go of the free chunks. Those that work still uses after `patience` seconds are left to `reap`."""
        spare, chosen = self._size - sum(size for (_, size), _ in self._leaving) - self._floor, []
        for chunk in self._free_chunks(spans := self.free_spans())[::-1]:
            if chunk[1] <= spare:
                spare -= chunk[1]
                chosen.append(chunk)
        if chosen and not self._is_changing:
            with self._changing():
                taken, event = self._take_out(chosen, spans), self._heap.event()
                self._leaving += [(chunk, event) for chunk in taken]
            deadline = time.monotonic() + patience
            while not event.done() and time.monotonic() < deadline:
                pass
        self.reap()

    def reap(self) -> None:
        """Give the driver the trimmed chunks whose work has ended."""
        while self._leaving and self._leaving[0][1].done():
            with Deferred():
                self._give_back(self._leaving.pop(0)[0])

    def close(self) -> None:
        """Called when the device is idle, and nobody has a block."""
        self.reap()
        while self._chunks:
            self._give_back(self._chunks.popitem())

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Neither Ctrl-C nor a finalizer that allocates may find it half done."""
        with Deferred():
            self._is_changing = True
            try:
                yield
            finally:
                self._is_changing = False

    def _step(self) -> int:
        return aligned(max(self._size // STEPS_TO_DOUBLE, 1), MIN_STEP)

    def _free_chunks(self, spans: list[Span]) -> list[Span]:
        """Those that lie wholly within the spans, the oldest first."""
        return [chunk for chunk in list(self._chunks.items()) if _within(chunk, spans)]

    def _take_out(self, chunks: list[Span], spans: list[Span]) -> list[Span]:
        """Take free chunks out of the heap, and return those that no other library has allocated meanwhile.

        The heap cannot be asked for an address. But a request as large as its largest span can only get that span.
        """
        removed, smallest = [], min(size for _, size in chunks)
        for size in sorted((size for _, size in spans if size >= smallest), reverse=True):
            with contextlib.suppress(MemoryError):
                removed.append((self._heap.remove(size), size))
        removed.sort()
        taken = sorted(chunk for chunk in chunks if _within(chunk, removed))
        for address, size in removed:
            for rest in gaps(taken, address, address + size):
                self._heap.add(*rest)
        for address, _ in taken:
            del self._chunks[address]
        return taken

    @abc.abstractmethod
    def _grow(self, size: int, peak: int, rearrange: bool) -> bool: ...

    @abc.abstractmethod
    def _give_back(self, chunk: Span) -> None: ...


def _within(inner: Span, spans: list[Span]) -> bool:
    after = bisect.bisect(spans, (inner[0], ADDRESS_SPACE))
    return after > 0 and sum(inner) <= sum(spans[after - 1])


class Slabs(Protocol):
    def allocate(self, size: int) -> int:
        """Raises MemoryError."""

    def deallocate(self, address: int, size: int) -> None: ...


class SlabArena(Arena):
    """Each chunk is an ordinary allocation, just large enough for the block that it was taken for."""

    def __init__(self, heap: Heap, floor: int, limit: int, slabs: Slabs) -> None:
        super().__init__(heap, floor, limit)
        self._slabs = slabs
        self._margins: dict[int, int] = {}
        if floor and not self._add(floor):
            raise MemoryError

    def _grow(self, size: int, peak: int, rearrange: bool) -> bool:
        if rearrange and self._floor < self._limit and (idle := self._free_chunks(spans := self.free_spans())):
            for chunk in self._take_out(idle, spans):
                self._give_back(chunk)
        room = self._limit - self._size
        return size <= room and self._add(size if rearrange else max(size, min(self._step(), room)))

    def _add(self, size: int) -> bool:
        margin = TEXTURE_ALIGNMENT if self._margins else 0  # A block must not span two slabs that happen to touch.
        try:
            address = self._slabs.allocate(size + 2 * margin) + margin
        except MemoryError:
            return False
        self._chunks[address], self._margins[address] = size, margin
        self._size += size
        self.steps += 1
        self._heap.add(address, size)
        return True

    def _give_back(self, chunk: Span) -> None:
        margin = self._margins.pop(chunk[0])
        self._size -= chunk[1]
        self._slabs.deallocate(chunk[0] - margin, chunk[1] + 2 * margin)
