"""Pool memory in the form that CuPy takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cupy.cuda import get_current_stream
from cupy.cuda.memory import MemoryPointer, UnownedMemory

from poolalgo.backends.interface import Lane

if TYPE_CHECKING:
    from poolalgo.backends.cuda.backend import CudaBackend


class CudaLease(UnownedMemory):  # type: ignore[misc]
    """CuPy's PythonFunctionAllocator will not do: in a reference cycle, it loses its callback before it calls it.

    The owner is the function that frees it. Python gets a finalizer through the class's descriptor, so it calls that
    function directly.
    """

    __slots__ = ()
    __del__ = UnownedMemory._owner


def nothing(device: int) -> Any:
    """The pointer of an array of no bytes."""
    return MemoryPointer(UnownedMemory(0, 0, None, device), 0)


def allocator(backend: "CudaBackend", allocate: Callable[[int, Lane], Any]) -> Callable[[int], Any]:
    """What `cupy.cuda.set_allocator` takes. The usual case of `current_lane` is inlined, since every call shows."""
    device, attribute = backend.device, backend.lane_attribute

    def malloc(size: int) -> Any:
        if not size:
            return nothing(device)
        block = allocate(size, getattr(get_current_stream(device), attribute, None) or backend.current_lane())
        return MemoryPointer(CudaLease(block.address, size, block.free, device), 0)

    return malloc
