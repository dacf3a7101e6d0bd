"""Checked calls of the CUDA driver, and its events."""

from typing import Any

from cuda.bindings import driver as cu

from poolalgo.errors import CudaError

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned, if it succeeded."""
    if result[0]:
        raise CudaError(f"CUDA failed with {result[0].name}: {cu.cuGetErrorString(result[0])[1].decode()}")
    return result[1] if len(result) > 1 else None


def is_ready(result: tuple[Any, ...]) -> bool:
    """The answer of a query."""
    if result[0] == _NOT_READY:
        return False
    check(result)
    return True


class CudaEvent:
    """An event that goes back to `spare` when dropped, since a finalizer must not call CUDA."""

    __slots__ = ("_spare", "raw")

    def __init__(self, raw: Any, spare: list[Any]) -> None:
        self.raw = raw
        self._spare = spare

    def done(self) -> bool:
        return is_ready(cu.cuEventQuery(self.raw))

    def __del__(self) -> None:
        self._spare.append(self.raw)


class PinnedMemory:
    """Page-locked host memory that NumPy can view. Its address goes to `dead` when the last view is gone."""

    def __init__(self, size: int, dead: list[int]) -> None:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        self._dead = dead
        self._address = 0
        self._address = int(check(cu.cuMemHostAlloc(size, flags)))
        self.__array_interface__ = {"version": 3, "data": (self._address, False), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        if self._address:
            self._dead.append(self._address)
