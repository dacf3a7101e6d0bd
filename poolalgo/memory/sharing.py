"""Pointing other libraries' allocators at the pool."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from poolalgo.errors import StateError
from poolalgo.memory.cache import Cache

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
        if cuda.is_initialized() if name == "torch" else _numba_has_context():
            raise StateError(f"{name} has used CUDA already and cannot change allocator: call configure before that")
        if name == "torch" and not cuda.is_available():
            raise StateError("share has 'torch', but this build of PyTorch cannot use the GPU")


def _numba_has_context() -> bool:
    from numba.cuda.cudadrv.driver import driver

    return any(device.primary_context is not None for device in driver.devices.values())


def share_permanently(libraries: frozenset[str]) -> None:
    """Both go to RMM's current resource for the device, which is the pool's."""
    if "torch" in libraries - _permanent:
        from rmm.allocators.torch import rmm_torch_allocator

        sys.modules["torch.cuda"].memory.change_current_allocator(rmm_torch_allocator)
    if "numba" in libraries - _permanent:
        from rmm.allocators.numba import RMMNumbaManager

        sys.modules["numba.cuda"].set_memory_manager(RMMNumbaManager)
    _permanent.update(libraries & PERMANENT)


def cupy_allocator(cache: Cache) -> Callable[[int], Any]:
    """What `cupy.cuda.set_allocator` takes."""
    from poolalgo.backends.cuda.leases import allocator

    return allocator(cache.backend, cache.allocate)  # type: ignore[arg-type]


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
