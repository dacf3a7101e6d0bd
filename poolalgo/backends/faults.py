"""The fault record: one word of pinned memory that kernels write and waits read. See detail/faults.cuh."""

import ctypes
import enum
import threading

import numpy as np
from numpy.typing import NDArray

from poolalgo.errors import CapacityError, DeviceFault

_VALUE_BITS = 48
_MAX_SITES = 1 << 12


class Fault(enum.IntEnum):
    OVERFLOW = 1
    INDEX = 2
    OFFSETS = 3
    UNEQUAL_COUNTS = 4
    NEGATIVE_COUNT = 5
    EDGES = 6
    BITS = 7


_MESSAGES = {
    Fault.OVERFLOW: "a Vector of capacity {} overflowed; it holds the first items and `dropped` counts the rest. "
    "Give it more capacity, or make it with on_overflow='drop'",
    Fault.INDEX: "index {} is negative or too large; indices must lie in 0..length-1",
    Fault.OFFSETS: "segment {} has bad offsets; offsets must not decrease, and must lie in 0..length",
    Fault.UNEQUAL_COUNTS: "one argument has {} rows and another, matched with it row by row, does not; "
    "Vectors need equal counts, and a plain array at least that many items",
    Fault.NEGATIVE_COUNT: "a count is {}; counts must not be negative",
    Fault.EDGES: "bin edge {} is NaN or below the one before it; edges must not decrease",
    Fault.BITS: "a key does not fit in bits={}; raise `bits` or leave it out",
}

_sites = {"a kernel": 0}
_lock = threading.Lock()


def site(name: str) -> int:
    """The number by which a fault names the call that it came from."""
    with _lock:
        return _sites.setdefault(name, len(_sites)) if len(_sites) < _MAX_SITES else _sites.get(name, 0)


class FaultRecord:
    """Holds the first fault since the last one was raised."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self.address: int = memory.ctypes.data
        self._word = ctypes.c_uint64.from_address(self.address)
        self._word.value = 0

    def note(self, site: int, stop: int, kind: Fault, value: int) -> None:
        """What `fault_log::note` does on the GPU, for the host back end."""
        if stop:
            ctypes.c_uint64.from_address(stop).value = 1
        most = (1 << _VALUE_BITS - 1) - 1
        if not self._word.value:
            self._word.value = kind << 60 | site << _VALUE_BITS | max(-most, min(int(value), most)) % (1 << _VALUE_BITS)

    def raise_pending(self) -> None:
        if not self._word.value:
            return
        with _lock:
            word, self._word.value = self._word.value, 0
            names = list(_sites)
        if word:
            kind, half = Fault(word >> 60), 1 << _VALUE_BITS - 1
            value = (word + half) % (2 * half) - half
            error = CapacityError if kind is Fault.OVERFLOW else DeviceFault
            raise error(f"{names[(word >> _VALUE_BITS) % _MAX_SITES]}: {_MESSAGES[kind].format(value)}")
