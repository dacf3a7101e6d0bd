"""The benchmark's own use of the GPU, kept apart from the pool that it measures."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np

HOLD_LIMIT_NS = 30_000_000


def source(name: str) -> str:
    return (Path(__file__).parent / "kernels" / f"{name}.cu").read_text()


def own_memory() -> AbstractContextManager[None]:
    """Allocate from CuPy's own pool, as data, reference answers and peers do."""
    return cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc)


def synchronize() -> None:
    cupy.cuda.runtime.deviceSynchronize()


@cache
def _hold() -> tuple[Any, Any, np.ndarray]:
    pinned = cupy.cuda.alloc_pinned_memory(4)
    return cupy.RawKernel(source("hold"), "hold"), pinned, np.frombuffer(pinned, np.int32, 1)


@contextmanager
def held_stream() -> Iterator[Any]:
    """Keep the current stream busy until the block ends or a time limit passes. Gives an event that follows."""
    kernel, pinned, released = _hold()
    synchronize()
    released[0] = 0
    kernel((1,), (1,), (np.uint64(pinned.ptr), np.uint64(HOLD_LIMIT_NS)))
    try:
        yield cupy.cuda.get_current_stream().record()
    finally:
        released[0] = 1
