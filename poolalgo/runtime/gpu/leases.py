"""Pool memory in the form that CuPy takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cupy.cuda import get_current_stream
from cupy.cuda.memory import MemoryPointer, UnownedMemory

from poolalgo.runtime.backend import Lane

if TYPE_CHECKING:
    from poolalgo.runtime.gpu.backend import CudaBackend


class _Lease(UnownedMemory):  # type: ignore[misc]
    """CuPy's PythonFunctionAllocator will not do: in a reference cycle, it loses its callback before it calls it.

    The owner is the function that frees it.
    """

    __slots__ = ()

    def __del__(self) -> None:
        self._owner(self.ptr, 0)


def lease(address: int, size: int, device: int, free: Callable[[int, int], None]) -> Any:
    """A pointer that calls `free(address, 0)` when the last array over it is gone."""
    if not size:
        return MemoryPointer(UnownedMemory(0, 0, None, device), 0)
    return MemoryPointer(_Lease(address, size, free, device), 0)


def allocator(
    backend: "CudaBackend", allocate: Callable[[int, Lane], int], free: Callable[[int, int], None]
) -> Callable[[int], Any]:
    """What `cupy.cuda.set_allocator` takes. `current_lane` and `lease` are inlined, since every call shows."""
    device, attribute = backend.device, backend.lane_attribute

    def malloc(size: int) -> Any:
        if not size:
            return lease(0, 0, device, free)
        lane = get_current_stream(device).__dict__.get(attribute) or backend.current_lane()
        return MemoryPointer(_Lease(allocate(size, lane), size, free, device), 0)

    return malloc
