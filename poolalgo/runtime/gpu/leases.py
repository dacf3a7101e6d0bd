"""Pool memory in the form that CuPy takes."""

from collections.abc import Callable
from typing import Any

from cupy.cuda.memory import MemoryPointer, UnownedMemory


class _Lease(UnownedMemory):  # type: ignore[misc]
    """CuPy's PythonFunctionAllocator will not do: in a reference cycle, it loses its callback before it calls it."""

    __slots__ = ("free",)

    def __del__(self) -> None:
        if self.ptr:
            self.free(self.ptr, 0)


def lease(address: int, size: int, device: int, free: Callable[[int, int], None]) -> Any:
    """A pointer that calls `free(address, 0)` when the last array over it is gone."""
    memory = _Lease(address, size, None, device)
    memory.free = free
    return MemoryPointer(memory, 0)
