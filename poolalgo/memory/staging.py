"""Pinned memory through which transfers pass, so that they need not wait for the stream."""

import collections
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends import observers
from poolalgo.backends.host import backend as host
from poolalgo.backends.interface import Backend
from poolalgo.backends.streams import DeviceEvent, StreamState
from poolalgo.errors import OutOfMemory
from poolalgo.memory.free_list import FreeList
from poolalgo.memory.sizes import aligned, format_size

_BYTE = np.dtype(np.uint8)


class Transfer:
    """A piece of staging that a copy is using until `event`, which is None until the copy has been queued."""

    def __init__(self, address: int, size: int, stream: StreamState) -> None:
        self.address = address
        self.size = size
        self.stream, self.thread = stream, threading.get_ident()
        self.event: DeviceEvent | None = None
        self.landed: NDArray[np.uint8] | None = None  # A download's bytes go here before the piece is reused.

    def has_ended(self) -> bool:
        return self.event is not None and self.event.done()


class Staging:
    """Ctrl-C may lose a piece between two steps, but never frees one twice. `_recover` finds the lost ones again."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend = backend
        self.size = size
        self.reserved = self.extra_slabs = 0
        self._slabs: list[Any] = []
        self._free = FreeList()
        self._busy = collections.OrderedDict[Transfer, None]()  # The oldest first.
        self._lock = threading.RLock()
        self._add_slab(size)

    def _add_slab(self, size: int) -> None:
        try:
            self._slabs.append(self._backend.pinned(size))
        except MemoryError as error:
            raise OutOfMemory(
                f"cannot pin {format_size(size)} of host memory for staging ({error}): configure a smaller staging, "
                "or fetch less at a time"
            ) from None
        self.reserved += size
        self._free.add_slab(self._slabs[-1].ctypes.data, size)

    def reap(self) -> None:
        """Finish the transfers whose copies have ended."""
        with self._lock:
            for transfer in [transfer for transfer in self._busy if transfer.has_ended()]:
                self.finish(transfer)

    def finish(self, transfer: Transfer) -> None:
        """Call once its event is done; calling again does nothing."""
        with self._lock:
            if transfer.address:
                if transfer.landed is not None:
                    transfer.landed[:] = host.view(transfer.address, (transfer.size,), _BYTE)
                address, transfer.address = transfer.address, 0
                self._free.give(address, aligned(transfer.size))
            self._busy.pop(transfer, None)

    def _take(self, size: int, stream: StreamState) -> Transfer | None:
        with self._lock:
            while self._busy and (oldest := next(iter(self._busy))).has_ended():
                self.finish(oldest)
            if (address := self._free.take(aligned(size))) is None:
                self._recover()
                if (address := self._free.take(aligned(size))) is None:
                    return None
            self._busy[transfer := Transfer(address, size, stream)] = None
            return transfer

    def _recover(self) -> None:
        """Make all free that no copy is using."""
        for transfer in self._busy:
            if transfer.event is None and transfer.thread == threading.get_ident():
                transfer.event = self._backend.event_behind(transfer.stream)
        self.reap()
        taken = sorted((each.address, aligned(each.size)) for each in self._busy if each.address)
        free = FreeList()
        for slab in self._slabs:
            free.add_slab(slab.ctypes.data, slab.size, taken)
        self._free = free

    def _send(self, transfer: Transfer, to: int, source: int, data: Any = None) -> None:
        try:
            if data is not None:
                host.view(transfer.address, (transfer.size,), _BYTE)[:] = data
            self._backend.copy_bytes(to, source, transfer.size, transfer.stream)
        finally:
            transfer.event = self._backend.record_event(transfer.stream)

    def upload(self, data: NDArray[np.uint8], address: int, stream: StreamState) -> None:
        """Returns once `data` has been read. Waits only if staging is full."""
        step = self.size // 4
        for start in range(0, data.size, step):
            piece = data[start : start + step]
            while (transfer := self._take(piece.size, stream)) is None:
                with self._lock:
                    oldest = next((each.event for each in self._busy if each.event), None)
                if oldest is not None:
                    self._backend.wait(oldest, "an upload that found staging full")
            self._send(transfer, address + start, transfer.address, piece)

    def download(self, address: int, into: NDArray[np.uint8], stream: StreamState, pool: Any) -> list[Transfer]:
        """Never waits: if staging is full it grows."""
        transfers, step = [], self.size // 4
        for start in range(0, into.size, step):
            piece = into[start : start + step]
            while (transfer := self._take(piece.size, stream)) is None:
                with self._lock:
                    self._add_slab(size := max(self.size, aligned(into.size - start) + step))
                    self.extra_slabs += 1
                for observer in observers.active:
                    observer.grew(pool, size)
            transfer.landed = piece
            self._send(transfer, transfer.address, address + start)
            transfers.append(transfer)
        return transfers

    def close(self) -> None:
        """Called when the device is idle. Futures keep their results."""
        self.reap()
        self._slabs.clear()
