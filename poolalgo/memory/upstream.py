"""What stands behind the cache, and the host's version of it."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from poolalgo.backends.host.pages import HostPages
from poolalgo.backends.streams import DONE, DeviceEvent, StreamState
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.arena import Arena, Heap, SlabArena, Slabs
from poolalgo.memory.free_list import FreeList, Span
from poolalgo.memory.mapped_arena import MappedArena, Pages, addresses_for
from poolalgo.memory.settings import BLOCKS_PER_BIN, Settings
from poolalgo.memory.sizes import TEXTURE_ALIGNMENT, aligned


class Usage(NamedTuple):
    reserved: int | None
    driver_allocations: int | None
    # What other libraries took straight from the RMM resource:
    direct: int = 0
    direct_allocations: int = 0
    direct_peak: int = 0
    direct_peak_since_reset: int = 0


class Upstream(abc.ABC):
    resource: Any = None
    arena: Arena | None = None  # None where the driver does the pooling.
    ceiling: int  # No larger request can succeed.

    @abc.abstractmethod
    def allocate(self, size: int, stream: StreamState) -> int:
        """Stream-ordered memory; raises MemoryError. An arena grows only when it is told to."""

    @abc.abstractmethod
    def deallocate(self, address: int, size: int, stream: StreamState) -> None: ...

    @abc.abstractmethod
    def usage(self) -> Usage: ...

    def taken_for(self, size: int) -> int:
        """What the arena's heap is asked for when a block of that size is."""
        return aligned(size)

    def trim(self, patience: float) -> None:
        if self.arena:
            self.arena.trim(patience)

    def reset_peak(self) -> None: ...

    def release_closed_pools(self) -> bool:
        """Give the driver what they still hold, and return whether there was any."""
        return False

    def close(self, outliving: list[Span]) -> None:
        """Give the memory back once this object is dropped, the blocks still in use with it."""


def new_arena(settings: Settings, total_memory: int, heap: Heap, slabs: Slabs, pages: Callable[[int], Pages]) -> Arena:
    """A fixed pool is one ordinary allocation, and the user's upstream has no pages to give."""
    limit = settings.limit or 1 << 62
    if settings.slab is not None:
        slabs = _UsersSlab(settings)
    elif settings.resource is None:
        if settings.size > total_memory:
            raise MemoryError
        limit = min(limit, total_memory)
    arena: Arena | None = None
    if settings.size < limit and settings.resource is None:
        with contextlib.suppress(OSError):
            arena = MappedArena(heap, settings.size, limit, pages(addresses_for(limit)))
    arena = arena or SlabArena(heap, settings.size, limit, slabs)
    bins = BLOCKS_PER_BIN * sum(settings.bins)  # They are filled at once, by calls that cannot make the arena grow.
    while bins and all(size < bins for _, size in arena.free_spans()):
        if not arena.grow(bins, bins, rearrange=True):
            arena.close()
            raise MemoryError
    return arena


class _UsersSlab:
    def __init__(self, settings: Settings) -> None:
        self._buffer, self._address = settings.slab, settings.slab_address

    def allocate(self, size: int) -> int:
        return self._address

    def deallocate(self, address: int, size: int) -> None:
        self._buffer = None


class _HostSlabs:
    def __init__(self) -> None:
        self._buffers: dict[int, Any] = {}

    def allocate(self, size: int) -> int:
        buffer = np.empty(size + TEXTURE_ALIGNMENT, np.uint8)
        self._buffers[address := aligned(buffer.ctypes.data, TEXTURE_ALIGNMENT)] = buffer
        return address

    def deallocate(self, address: int, size: int) -> None:
        del self._buffers[address]


class _HostHeap:
    def __init__(self) -> None:
        self._free = FreeList()
        self._blocks: dict[int, int] = {}
        self._bytes_out = 0

    def add(self, address: int, size: int) -> None:
        self._free.give(address, size)

    def remove(self, size: int) -> int:
        if (address := self._free.take(size)) is None:
            raise MemoryError
        return address

    def allocate(self, size: int) -> int:
        self._blocks[address := self.remove(size)] = size
        self._bytes_out += size
        return address

    def deallocate(self, address: int) -> None:
        self._bytes_out -= (size := self._blocks.pop(address))
        self.add(address, size)

    def event(self) -> DeviceEvent:
        return DONE

    def blocks(self) -> dict[int, int]:
        return self._blocks.copy()

    def bytes_out(self) -> int:
        return self._bytes_out


class HostUpstream(Upstream):
    """The GPU's arena over host memory, so that it has the same limits and growth."""

    arena: Arena

    def __init__(self, settings: Settings, total_memory: int) -> None:
        if settings.resource is not None:
            raise ArgumentTypeError("upstream is an RMM resource and the pool is on the host: give a NumPy buffer")
        self.ceiling = min(settings.limit or total_memory, total_memory)
        self._heap, self._from_driver = _HostHeap(), settings.slab is None
        self.arena = new_arena(settings, total_memory, self._heap, _HostSlabs(), HostPages)
        if settings.bins:  # Lost to larger requests, as on a GPU.
            self._heap.allocate(BLOCKS_PER_BIN * sum(settings.bins))

    def allocate(self, size: int, stream: StreamState) -> int:
        if self._heap.bytes_out() + size > self.ceiling:
            raise MemoryError
        return self._heap.allocate(aligned(size))

    def deallocate(self, address: int, size: int, stream: StreamState) -> None:
        self._heap.deallocate(address)

    def usage(self) -> Usage:
        return Usage(self.arena.reserved, self.arena.steps * self._from_driver)
