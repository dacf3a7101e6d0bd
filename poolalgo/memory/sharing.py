"""Pointing other libraries' allocators at the pool."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from poolalgo.errors import StateError

PERMANENT = frozenset({"torch", "numba"})  # These libraries cannot change allocator once they have used one.

_lock = threading.Lock()
_permanent: set[str] = set()
_cupy_allocators: dict[int | str, Callable[[int], Any]] = {}
_cupy_before: Any = None


def check_in_time(libraries: frozenset[str]) -> None:
    """Refuse before anything has been changed."""
    for name in sorted((libraries & PERMANENT) - _permanent):
        try:
            __import__(f"{name}.cuda")
        except ImportError as error:
            raise StateError(f"share has {name!r}, which cannot be imported: {error}") from error
        cuda = sys.modules[f"{name}.cuda"]
        if name == "torch" and cuda.is_initialized():
            raise _too_late(name)
        if name == "torch" and not cuda.is_available():
            raise StateError("share has 'torch', but this build of PyTorch cannot use the GPU")


def _too_late(name: str) -> StateError:
    return StateError(f"{name} has used CUDA already and cannot change allocator: call configure before that")


def share_with_numba(libraries: frozenset[str]) -> None:
    """Only trying tells whether it is too late, so this comes before the pool opens."""
    if "numba" in libraries - _permanent:
        from numba import cuda
        from rmm.allocators.numba import RMMNumbaManager  # It draws from the device's current resource.

        cuda.set_memory_manager(RMMNumbaManager)
        if not isinstance(manager := cuda.current_context().memory_manager, RMMNumbaManager):
            cuda.set_memory_manager(type(manager))
            raise _too_late("numba")
        _permanent.add("numba")


def share_with_torch(libraries: frozenset[str]) -> None:
    if "torch" in libraries - _permanent:
        from rmm.allocators.torch import rmm_torch_allocator

        from poolalgo.memory.shared_torch import honour_record_stream

        honour_record_stream(rmm_torch_allocator)
        sys.modules["torch.cuda"].memory.change_current_allocator(rmm_torch_allocator)
        _permanent.add("torch")


def share_with_cupy(device: int | str, allocator: Callable[[int], Any] | None) -> None:
    """Set or remove one device's allocator. CuPy has a single one for all devices."""
    import cupy

    global _cupy_before
    with _lock:
        if not _cupy_allocators:
            _cupy_before = cupy.cuda.get_allocator()
        if allocator is None:
            del _cupy_allocators[device]
        else:
            _cupy_allocators[device] = allocator
        if not _cupy_allocators:
            cupy.cuda.set_allocator(_cupy_before)
        elif cupy.cuda.runtime.getDeviceCount() == 1:
            cupy.cuda.set_allocator(allocator)
        else:
            current_device, before = cupy.cuda.runtime.getDevice, _cupy_before
            cupy.cuda.set_allocator(lambda size: _cupy_allocators.get(current_device(), before)(size))
