"""A range of host addresses, whose pages exist only once they are touched."""

import mmap

import numpy as np

_NO_RESERVE = 0x4000  # MAP_NORESERVE, which Python names from 3.13 on.


class HostPages:
    """Raises OSError if the system allows no such range."""

    granule = 2 << 20  # As on a GPU, so that a pool grows in the same steps.

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size + self.granule, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        self._base = np.frombuffer(self._memory, np.uint8).ctypes.data
        self.start, self.size = self._base + -self._base % self.granule, size

    def map(self, address: int, size: int) -> None: ...
    def move(self, source: int, address: int, size: int) -> None: ...

    def unmap(self, address: int, size: int) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED, address - self._base, size)

    def close(self) -> None:
        """The range goes with this object."""
