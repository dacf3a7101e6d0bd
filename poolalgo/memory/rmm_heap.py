"""RMM's pool as an arena's heap.

By itself that pool doubles when it grows, and cannot join its slabs. So it is told that the whole address space is its
one slab, and all of that is allocated at once. Real memory then joins the pool by being freed into it.
"""

import re
from typing import Any

import rmm
from cuda.bindings import driver as cu
from rmm.pylibrmm.stream import Stream

from poolalgo.backends.cuda.driver import is_ready, relaxed
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.streams import DeviceEvent, StreamState
from poolalgo.memory.arena import ADDRESS_SPACE
from poolalgo.memory.sizes import ALIGNMENT

_BLOCK = re.compile(r"^(0x[0-9a-f]+): (\d+) B$", re.MULTILINE)


class OnDevice:
    """Calls of an RMM resource. With no stream they are ordered on the pool's own."""

    def __init__(self, resource: Any, backend: Any) -> None:
        self._resource, self._stream, self._reaching = resource, backend.pool_stream, backend.reaching

    def allocate(self, size: int, stream: StreamState | None = None) -> int:
        stream, address = stream or self._stream, 0
        try:
            # RMM runs Python code to report a failure, and would drop an interrupt that landed there.
            with Deferred(), self._reaching(stream):
                address = relaxed(self._resource.allocate, size, Stream(stream))
        except (MemoryError, RuntimeError):
            with self._reaching(stream):
                is_ready(relaxed(cu.cuStreamQuery, stream.driver))  # RMM takes a lost context for a lack of memory.
            raise
        except KeyboardInterrupt:
            if address:
                self.deallocate(address, size, stream)
            raise
        return address

    def deallocate(self, address: int, size: int, stream: StreamState | None = None) -> None:
        with self._reaching(stream := stream or self._stream):
            relaxed(self._resource.deallocate, address, size, Stream(stream))


class RmmHeap:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        # RMM frees the slab as it goes, perhaps at exit. `slice` takes the three arguments, and outlives any module.
        everything = rmm.mr.CallbackMemoryResource(lambda size, stream: ALIGNMENT, slice)
        pool = rmm.mr.PoolMemoryResource(everything, ADDRESS_SPACE, ADDRESS_SPACE)
        self.resource = rmm.mr.TrackingResourceAdaptor(pool)
        untracked = OnDevice(pool, backend)
        self.add, self.remove = untracked.deallocate, untracked.allocate
        self.bytes_out = self.resource.get_allocated_bytes
        relaxed(pool.allocate, ADDRESS_SPACE)

    def event(self) -> DeviceEvent:
        return self._backend.record_event(self._backend.pool_stream)

    def blocks(self) -> dict[int, int]:
        listing = self.resource.get_outstanding_allocations_str()
        return {int(address, 16): int(size) for address, size in _BLOCK.findall(listing)}
