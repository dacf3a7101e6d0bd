"""What stands behind the cache, and the host's version of it."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from poolalgo.backends.streams import StreamState
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.settings import BLOCKS_PER_BIN, Settings
from poolalgo.memory.sizes import ALIGNMENT, aligned


class Usage(NamedTuple):
    reserved: int | None
    driver_allocations: int | None
    # What other libraries took straight from the RMM resource:
    direct: int = 0
    direct_peak: int = 0
    direct_allocations: int = 0


class Upstream(Protocol):
    resource: Any

    def allocate(self, size: int, stream: StreamState) -> int:
        """Stream-ordered memory; raises MemoryError."""

    def deallocate(self, address: int, size: int, stream: StreamState) -> None: ...
    def usage(self) -> Usage: ...
    def trim(self) -> None: ...

    def close(self, outliving: list[tuple[int, int]]) -> None:
        """Give the memory back once this object is dropped, the blocks (address, size) still in use with it."""


class FreeList:
    """Best fit over slabs of memory. Neighbours join within a slab, as in RMM's pool."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._slab_starts: set[int] = set()

    def add_slab(self, address: int, size: int, taken: Sequence[tuple[int, int]] = ()) -> None:
        """All of it is free but for what is `taken`: addresses and sizes, in order."""
        self._slab_starts.add(address)
        end = address + size
        for start, length in [*(span for span in taken if address <= span[0] < end), (end, 0)]:
            if start > address:
                self.give(address, start - address)
            address = start + length

    def take(self, size: int) -> int | None:
        fits = [(room, index) for index, (_, room) in enumerate(self._spans) if room >= size]
        if not fits:
            return None
        room, index = min(fits)
        address = self._spans[index][0]
        self._spans[index : index + 1] = [(address + size, room - size)] if room > size else []
        return address

    def give(self, address: int, size: int) -> None:
        first = last = bisect.bisect(self._spans, (address, 0))
        end = address + size
        if last < len(self._spans) and self._spans[last][0] == end and end not in self._slab_starts:
            end, last = sum(self._spans[last]), last + 1
        if first and sum(self._spans[first - 1]) == address and address not in self._slab_starts:
            first -= 1
            address = self._spans[first][0]
        self._spans[first:last] = [(address, end - address)]


class HostUpstream:
    """A pool of host memory with the limits and the growth of RMM's."""

    resource = None

    def __init__(self, settings: Settings, total_memory: int) -> None:
        if settings.resource is not None:
            raise ArgumentTypeError("upstream is an RMM resource and the pool is on the host: give a NumPy buffer")
        self._limit = total_memory if settings.limit is None else settings.limit
        self._free = FreeList()
        self._slabs: list[Any] = []
        self._reserved = self._grown = 0
        if settings.slab is not None:
            self._slabs.append(settings.slab)
            self._free.add_slab(settings.slab_address, settings.size)
            self._reserved = settings.size
        elif settings.size > total_memory:
            raise MemoryError
        elif settings.size:
            self._grow(settings.size)
        if settings.bins:  # Lost to larger requests, as on a GPU.
            self.allocate(BLOCKS_PER_BIN * sum(settings.bins), None)

    def _grow(self, size: int) -> None:
        self._slabs.append(np.empty(size + ALIGNMENT, np.uint8))
        self._free.add_slab(aligned(self._slabs[-1].ctypes.data), size)
        self._reserved += size
        self._grown += 1

    def allocate(self, size: int, stream: StreamState | None) -> int:
        size = aligned(size)
        while (address := self._free.take(size)) is None:
            room = self._limit - self._reserved
            if size > room:
                raise MemoryError
            self._grow(max(size, min(self._reserved, room) // ALIGNMENT * ALIGNMENT))
        return address

    def deallocate(self, address: int, size: int, stream: StreamState) -> None:
        self._free.give(address, aligned(size))

    def usage(self) -> Usage:
        return Usage(self._reserved, self._grown)

    def trim(self) -> None:
        """Slabs stay until the pool is gone."""

    def close(self, outliving: list[tuple[int, int]]) -> None:
        """The slabs go with this object."""
