"""Pinned memory through which transfers pass, so that they need not wait for the stream."""

import collections
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends import observers
from poolalgo.backends.host import backend as host
from poolalgo.backends.interface import Backend, DeviceEvent, StreamState
from poolalgo.errors import CudaError, OutOfMemory
from poolalgo.memory.sizes import aligned, format_size
from poolalgo.memory.upstream import FreeList

_BYTE = np.dtype(np.uint8)


class Transfer:
    """A piece of staging that a copy is using until `event`."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self.event: DeviceEvent
        self.landed: NDArray[np.uint8] | None = None  # A download's bytes go here before the piece is reused.


class Staging:
    def __init__(self, backend: Backend, size: int) -> None:
        self._backend = backend
        self.size = size
        self.reserved = self.extra_slabs = 0
        self._slabs: list[Any] = []
        self._free = FreeList()
        self._busy: collections.deque[Transfer] = collections.deque()
        self._lock = threading.RLock()
        self._add_slab(size)

    def _add_slab(self, size: int) -> None:
        try:
            self._slabs.append(self._backend.pinned(size))
        except (MemoryError, CudaError) as error:
            raise OutOfMemory(
                f"cannot pin {format_size(size)} of host memory for staging ({error}): configure a smaller staging, "
                "or fetch less at a time"
            ) from None
        self.reserved += size
        self._free.add_slab(self._slabs[-1].ctypes.data, size)

    def reap(self) -> None:
        """Finish the transfers whose copies have ended."""
        with self._lock:
            for transfer in [transfer for transfer in self._busy if transfer.event.done()]:
                self.finish(transfer)

    def finish(self, transfer: Transfer) -> None:
        """Call once its event is done; calling again does nothing."""
        with self._lock:
            if transfer.address:
                if transfer.landed is not None:
                    transfer.landed[:] = host.view(transfer.address, (transfer.size,), _BYTE)
                self._busy.remove(transfer)
                self._free.give(transfer.address, aligned(transfer.size))
                transfer.address = 0

    def _take(self, size: int) -> Transfer | None:
        with self._lock:
            while self._busy and self._busy[0].event.done():
                self.finish(self._busy[0])
            if (address := self._free.take(aligned(size))) is None:
                self.reap()
                address = self._free.take(aligned(size))
            return None if address is None else Transfer(address, size)

    def _send(self, transfer: Transfer, to: int, source: int, stream: StreamState, data: Any = None) -> None:
        try:
            if data is not None:
                host.view(transfer.address, (transfer.size,), _BYTE)[:] = data
            self._backend.copy_bytes(to, source, transfer.size, stream)
        finally:
            transfer.event = self._backend.record_event(stream)
            with self._lock:
                self._busy.append(transfer)

    def upload(self, data: NDArray[np.uint8], address: int, stream: StreamState) -> None:
        """Returns once `data` has been read. Waits only if staging is full."""
        step = self.size // 4
        for start in range(0, data.size, step):
            piece = data[start : start + step]
            while (transfer := self._take(piece.size)) is None:
                with self._lock:
                    oldest = self._busy[0].event if self._busy else None
                if oldest is not None:
                    self._backend.wait(oldest, "an upload that found staging full")
            self._send(transfer, address + start, transfer.address, stream, piece)

    def download(self, address: int, into: NDArray[np.uint8], stream: StreamState, pool: Any) -> list[Transfer]:
        """Never waits: if staging is full it grows."""
        transfers, step = [], self.size // 4
        for start in range(0, into.size, step):
            piece = into[start : start + step]
            while (transfer := self._take(piece.size)) is None:
                with self._lock:
                    self._add_slab(size := max(self.size, aligned(into.size - start) + step))
                    self.extra_slabs += 1
                for observer in observers.active:
                    observer.grew(pool, size)
            transfer.landed = piece
            self._send(transfer, transfer.address, address + start, stream)
            transfers.append(transfer)
        return transfers

    def close(self) -> None:
        """Called when the device is idle. Futures keep their results."""
        self.reap()
        self._slabs.clear()
