"""An arena in one range of addresses, which is mapped as it is needed, so that its free memory joins up."""

import contextlib
import time
from typing import Protocol

from poolalgo.backends import observers
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.streams import DeviceEvent
from poolalgo.memory.arena import Arena, Heap
from poolalgo.memory.free_list import Span, gaps
from poolalgo.memory.sizes import aligned

# Only whole chunks can move or go back, and each takes the driver some 70 microseconds to map.
CHUNKS_IN_A_STEP, MIN_CHUNK, MAX_CHUNK = 16, 4 << 20, 64 << 20
# Once free memory has been scattered, the arena stays this far above the peak in use, and moves chunks for the rest.
# Blocks in use pin parts of chunks, so with less a repeating pattern would go on taking a little more.
MIN_HEADROOM, MAX_HEADROOM = 1.10, 1.12


class Pages(Protocol):
    """A reserved range of addresses. All addresses and sizes are multiples of `granule`."""

    start: int
    size: int
    granule: int

    def map(self, address: int, size: int) -> None:
        """New memory. Raises MemoryError."""

    def move(self, source: int, address: int, size: int) -> None:
        """Map the memory at `source` here too. Queued work may go on to use it there, until that is unmapped."""

    def unmap(self, address: int, size: int) -> None: ...
    def close(self) -> None: ...


def addresses_for(limit: int) -> int:
    """Chunks that move leave holes behind, so the range is much larger than the memory."""
    return aligned(4 * limit + 4 * MAX_CHUNK, MAX_CHUNK)


class MappedArena(Arena):
    def __init__(self, heap: Heap, floor: int, limit: int, pages: Pages) -> None:
        super().__init__(heap, floor, limit)
        self._pages = pages
        self._gets_scattered = False
        self._moved: list[tuple[Span, DeviceEvent]] = []  # Where chunks were, until the work queued by then has ended.
        if floor:
            if not self._map(pages.start, size := aligned(floor, pages.granule)):
                pages.close()
                raise MemoryError
            heap.add(pages.start, floor)
            self._withheld = {pages.start + floor: size - floor} if size > floor else {}

    def _grow(self, size: int, peak: int, rearrange: bool) -> bool:
        self.reap()
        spans = self.free_spans() if size > self._pages.granule or rearrange else []
        while (place := self._place(size, spans)) is None:
            if not self._moved:
                return False
            with observers.waiting("a pool that ran out of addresses"):
                while not self._moved[0][1].done():
                    time.sleep(1e-4)
            self.reap()
        short, address, end = place
        is_scattered = all(span[1] < size for span in spans)  # Else moving could go round and round, and not help.
        movable = self._free_chunks([span for span in spans if is_scattered and sum(span) != address])
        self._gets_scattered |= sum(chunk[1] for chunk in movable) > MAX_CHUNK // 2
        room = aligned(self._limit, self._pages.granule) - self._size
        fresh = 0 if rearrange else min(self._wish(short, peak), room, end - address)
        moving, short = [], short - fresh
        while short > 0 and movable:
            moving.append(chunk := movable.pop())
            short -= chunk[1]
        fresh += max(short, 0)
        if fresh > room or (fresh and not self._map(address, fresh)):
            return False
        moved = self._move(self._take_out(moving, spans), address + fresh) if moving else 0
        if fresh + moved:
            self._heap.add(address, fresh + moved)
        return bool(fresh + moved)

    def _place(self, size: int, spans: list[Span]) -> tuple[int, int, int] | None:
        """The fewest bytes to map, and the hole's start and end. A free span before a hole counts too."""
        pages, free_before = self._pages, {sum(span): span[1] for span in spans}
        mapped = sorted([*self._chunks.items(), *(chunk for chunk, _ in self._moved)])
        places = []
        for address, room in gaps(mapped, pages.start, pages.start + pages.size):
            short = aligned(max(size - free_before.get(address, 0), 1), pages.granule)
            if short + MAX_CHUNK <= room:
                places.append((short, address, address + room))
        return min(places, default=None)

    def _wish(self, short: int, peak: int) -> int:
        """How much new memory to take, even if free chunks could move."""
        if not self._gets_scattered:
            return max(short, aligned(self._step(), self._pages.granule))
        is_enough = self._size >= MIN_HEADROOM * peak
        return 0 if is_enough else aligned(int(MAX_HEADROOM * peak) - self._size, self._pages.granule)

    def _map(self, address: int, size: int) -> bool:
        """All of it or nothing."""
        step = aligned(min(max(size // CHUNKS_IN_A_STEP, MIN_CHUNK), MAX_CHUNK), self._pages.granule)
        chunks = [(start, min(step, address + size - start)) for start in range(address, address + size, step)]
        with contextlib.suppress(MemoryError), contextlib.ExitStack() as undo:
            for chunk in chunks:
                self._pages.map(*chunk)
                undo.callback(self._pages.unmap, *chunk)
            undo.pop_all()
            self._chunks.update(chunks)
            self._size += size
            self.steps += 1
            return True
        return False

    def _move(self, chunks: list[Span], address: int) -> int:
        """Returns the bytes that moved. Nothing is copied, and the heap orders their next use after their last."""
        event, end = self._heap.event(), address
        for source, size in chunks:
            try:
                self._pages.move(source, end, size)
            except MemoryError:  # A full device may have no room for page tables.
                self._chunks[source] = size
                self._heap.add(source, size)
                continue
            self._moved.append(((source, size), event))
            self._chunks[end] = size
            end += size
        return end - address

    def trim(self, patience: float) -> None:
        self._gets_scattered = False
        super().trim(patience)

    def reap(self) -> None:
        while self._moved and self._moved[0][1].done():
            with Deferred():
                self._pages.unmap(*self._moved.pop(0)[0])
        super().reap()

    def _give_back(self, chunk: Span) -> None:
        self._size -= chunk[1]
        self._pages.unmap(*chunk)

    def close(self) -> None:
        while self._moved:
            self._pages.unmap(*self._moved.pop()[0])
        super().close()
        self._pages.close()
