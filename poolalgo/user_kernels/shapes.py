"""The grid, block and shared memory of a launch."""

import math
from typing import Any

from poolalgo.arrays.checks import whole_number
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentError

MAX_BLOCKS = 2**31 - 1, 65535, 65535
MAX_THREADS = 1024, 1024, 64


def launch_extents(grid: Any, block: Any) -> Shape:
    """Three each. With the bytes of dynamic shared memory after them, they are a launch's shape."""
    return *_extents("grid", grid, MAX_BLOCKS), *_extents("block", block, MAX_THREADS)


def block_threads(shape: Shape) -> int:
    return math.prod(shape[3:6])


def check_block(threads: int, shared: int, max_threads: int, max_shared: int) -> None:
    if threads > max_threads:
        raise ArgumentError(f"block has {threads} threads, and this kernel can run {max_threads} at most: use fewer")
    whole_number("shared_mem", shared, most=max_shared)


def _extents(name: str, extents: Any, most: Shape) -> Shape:
    if not isinstance(extents, tuple):
        return whole_number(name, extents, 1, most[0]), 1, 1
    if not 1 <= len(extents) <= 3:
        raise ArgumentError(f"{name} has {len(extents)} dimensions: give 1 to 3")
    return tuple(whole_number(f"{name}[{axis}]", n, 1, most[axis]) for axis, n in enumerate((*extents, 1, 1)[:3]))
