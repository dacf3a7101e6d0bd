"""How many rows each kernel of the sort takes at a time, from the card's properties."""

from collections.abc import Sequence

from poolalgo.backends.dtypes import is_float
from poolalgo.planning.operands import Column
from poolalgo.planning.plan import Plan

# One warp: items for each lane, and warps in a block.
WARP_ITEMS = (4, 16)
WARPS = 8

# One block, alone or as a tile of a cooperative grid: the most items for each thread.
TILE_THREADS = 512
BLOCK_ITEMS = 12
COOPERATIVE_ITEMS = 16
COOPERATIVE_FEW_ITEMS = 4  # Up to here a smaller kernel is used, with fewer unused items to step over.
COOPERATIVE_MIN_ITEMS = 2
COOPERATIVE_ALONE = 4096
TILE_STATIC_SHARED = 19 << 10

# Device-wide passes.
SWEEP_THREADS = 256
SWEEP_MAX_ITEMS = 51  # A thread holds the ranks and one column at a time, and more would spill from its registers.
SWEEP_MAX_FLOAT_ITEMS = 47
SWEEP_MAX_WIDE_ITEMS = 35  # With any 8-byte column.
SWEEP_ITEMS_STEP = 8  # Each number of items is a kernel to compile.
SWEEP_TILE_BYTES = 94 << 10  # Two larger tiles would leave a multiprocessor too little L1 cache.
SWEEP_BLOCKS_PER_SM = 2
SWEEP_STATIC_SHARED = 2 << 10
SWEEP_CACHE_SHARE = 0.45  # If the tiles in flight take more of the L2 cache, prefetched rows leave it unread.
ONE_WAVE_WINDOW = 4  # Tiles that start together look far back, so they read so many at a time.
COUNT_THREADS = 1024
COUNT_BLOCKS_PER_SM = 2
COUNT_BYTES = 32  # Of keys, that each thread loads at a time.
MIN_SWEPT_DIGITS = 2  # The top ones. The others may be sorted only among ties, if there are at least as many.

# Ties. With more items a thread, less of a tile is lost to the run that does not fit, but 8-byte keys would spill.
TIE_ITEMS = 8
LONG_TIE_ITEMS = 12
ROWS_FOR_LONG_TIES = 2**25


class OnChip:
    """What fits in shared memory, where a row is its radix key and its origin."""

    def __init__(self, plan: Plan, radix_key_bytes: int) -> None:
        self.staged_bytes = radix_key_bytes + 4
        room = (plan.shared_bytes - TILE_STATIC_SHARED) // (TILE_THREADS * self.staged_bytes)
        self.block_items = min(BLOCK_ITEMS, room)
        self.max_tile = TILE_THREADS * min(COOPERATIVE_ITEMS, room)
        self.max_blocks = min(plan.resident_blocks, 512)  # Origins have 23 bits.
        self.max_cooperative = self.max_tile * self.max_blocks


class Sweep:
    """The tiles of the device-wide passes. `rows` are those of the array, or of each segment, if they are known."""

    def __init__(self, plan: Plan, key: Column, payload: Sequence[Column], rows: int | None, is_flat: bool) -> None:
        sizes = [column.row_bytes for column in (key, *payload)]
        most = SWEEP_MAX_WIDE_ITEMS if 8 in sizes else SWEEP_MAX_FLOAT_ITEMS if is_float(key.dtype) else SWEEP_MAX_ITEMS
        row_bytes = sum(sizes)
        tile_bytes = min(SWEEP_TILE_BYTES, plan.shared_bytes // SWEEP_BLOCKS_PER_SM - SWEEP_STATIC_SHARED)
        threads = SWEEP_THREADS * SWEEP_BLOCKS_PER_SM * plan.multiprocessors
        self.items, self.window = min(most, tile_bytes // (SWEEP_THREADS * row_bytes)), 1
        if rows is not None:
            # An array is taken in waves of blocks, and a segment in tiles. Fewer items may need no more of these turns,
            # and the last is then fuller.
            for_a_thread = -(-rows // (threads if is_flat else SWEEP_THREADS))
            turns = -(-for_a_thread // self.items)
            needed = -(-for_a_thread // turns)
            self.items -= SWEEP_ITEMS_STEP * int((self.items - needed) // SWEEP_ITEMS_STEP)
            self.window = ONE_WAVE_WINDOW if is_flat and turns == 1 else 1
        self.tile = SWEEP_THREADS * self.items
        self.tile_bytes = self.tile * row_bytes
        self.prefetches = threads * self.items * row_bytes <= SWEEP_CACHE_SHARE * plan.cache_bytes


def tie_items(radix_key_bytes: int, rows: int) -> int:
    return LONG_TIE_ITEMS if radix_key_bytes == 4 and rows > ROWS_FOR_LONG_TIES else TIE_ITEMS
