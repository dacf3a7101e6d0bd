"""Checked calls of the CUDA driver, and its events."""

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
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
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
    usual = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
    try:
        return function(*args)
    finally:
        if usual is not None:
            cu.cuThreadExchangeStreamCaptureMode(usual)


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
