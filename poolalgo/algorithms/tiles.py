"""Launching the single-pass kernels: the shape of a tile, and the state of the look-back (kernels/lookback.cuh)."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from poolalgo.backends.declarations import struct
from poolalgo.backends.dtypes import DType, c_name
from poolalgo.planning.operands import Length
from poolalgo.planning.plan import Plan

PAUSE = 100  # Nanoseconds between two polls of an earlier tile.
AHEAD_PER_SM = 1  # How many tiles later the one is that a block prefetches.
MAX_NARROW_COUNT = 2**32 - 2  # Up to here, tiles pass their counts on in 32 bits.
_LINE = 16  # Words.


class Tiling(NamedTuple):
    """`tiling` in kernels/tiles.cuh, and how many such blocks share a multiprocessor."""

    threads: int
    width: int
    packs: int
    min_blocks_per_sm: int
    waves: int = 1  # Of such blocks, at most, for a Vector. Past those, each block takes several tiles.

    @classmethod
    def fitting(cls, threads: int, min_blocks_per_sm: int, items: int, width: int) -> "Tiling":
        """At most `items` for each thread but at least one, in packs of at most `width`, which is a power of two."""
        width = min(width, 1 << max(items, 1).bit_length() - 1)
        return cls(threads, width, max(items // width, 1), min_blocks_per_sm)

    @property
    def tile_items(self) -> int:
        return self.threads * self.width * self.packs


def count_dtype(items: int) -> DType:
    """The type in which tiles count up to `items`."""
    return np.dtype(np.uint32 if items <= MAX_NARROW_COUNT else np.uint64)


def single_pass(
    plan: Plan, header: str, function: str, tiling: Tiling, items: Length, carried: Sequence[DType]
) -> Callable[..., None]:
    """What launches `function<tiling, count type>`, whose tiles pass on a struct of `carried`."""
    tiles = plan.grid(items.capacity, tiling.tile_items)
    max_bytes = len(carried) * max(dtype.itemsize for dtype in carried)  # Whatever the struct's padding.
    words = 1 if max_bytes <= 4 else 2 * -(-max_bytes // 8)
    state = plan.zeroed(np.uint64, 3 * _LINE + words * (tiles + -(-tiles // 32)))
    most = tiling.min_blocks_per_sm * tiling.waves if items.counts else None
    grid = plan.grid(items.capacity, tiling.tile_items, most)
    types = f"tiling<{tiling.threads}, {tiling.width}, {tiling.packs}>", c_name(count_dtype(items.capacity))
    launch = plan.kernel(header, function, grid, tiling.threads, types, tiling.min_blocks_per_sm)
    ahead = AHEAD_PER_SM * plan.multiprocessors
    return functools.partial(launch, state=struct("lookback_state", words=state, pause=PAUSE, ahead=ahead))
