"""Checked calls of the CUDA driver, and its events."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from poolalgo.errors import CudaError

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
# The driver's documentation says of these that any further work returns the same error.
_FATAL = """ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS INVALID_ADDRESS_SPACE INVALID_PC ASSERT CONTAINED
    HARDWARE_STACK_ERROR LAUNCH_FAILED LAUNCH_TIMEOUT TENSOR_MEMORY_LEAK""".split()  # noqa: SIM905
_RELAXED = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
_Mode = ctypes.c_int * 1
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned, if it succeeded."""
    if result[0]:
        message = f"CUDA failed with {result[0].name}: {cu.cuGetErrorString(result[0])[1].decode()}"
        if result[0].name.removeprefix("CUDA_ERROR_") in _FATAL:
            message += ". An earlier kernel caused this, and the CUDA context is lost: restart the process"
        raise CudaError(message)
    return result[1] if len(result) > 1 else None


def relaxed(function: Callable[..., Any], *args: Any) -> Any:
    """Call something that queries, allocates or loads. In a thread's usual mode, that would break any other thread's
    capture in global mode, which is PyTorch's default."""
    exchange, mode = _library().cuThreadExchangeStreamCaptureMode, _Mode(_RELAXED)
    try:
        exchange(mode)
        return function(*args)
    finally:
        if mode[0] != _RELAXED:
            exchange(mode)


@functools.cache
def _library() -> Any:
    """For the calls around each query, which cuda.bindings would make several times as dear as the query."""
    return ctypes.CDLL("libcuda.so.1")


def is_ready(result: tuple[Any, ...]) -> bool:
    """The answer of a query."""
    if result[0] == _NOT_READY:
        return False
    check(result)
    return True


class CudaEvent:
    """An event that goes back to `spare` when dropped, since a finalizer must not call CUDA."""

    __slots__ = ("__del__", "raw")

    def __init__(self, raw: Any, spare: list[Any]) -> None:
        self.raw = raw
        self.__del__ = functools.partial(spare.append, raw)

    def done(self) -> bool:
        return is_ready(relaxed(cu.cuEventQuery, self.raw))


class PinnedMemory:
    """Page-locked host memory that NumPy can view. Its address goes to `dead` when the last view is gone."""

    def __init__(self, size: int, dead: list[int]) -> None:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        self._dead = dead
        self._address = 0
        if (result := relaxed(cu.cuMemHostAlloc, size, flags))[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the driver has no more")
        self._address = int(check(result))
        self.__array_interface__ = {"version": 3, "data": (self._address, False), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        if self._address:
            self._dead.append(self._address)
