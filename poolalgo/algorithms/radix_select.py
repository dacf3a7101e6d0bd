"""Launching a search of each row for one key, digit by digit: see kernels/radix_select.cuh."""

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.backends.declarations import Argument, struct
from poolalgo.planning import computed
from poolalgo.planning.operands import Table
from poolalgo.planning.plan import Plan

# By the most items in a row: a block's threads, and a digit's bits. With none, a warp ranks the row's keys.
BLOCK_SHAPES = {128: (32, 0), 1024: (32, 8), 16384: (256, 8), 2**63: (1024, 11)}
LOADED_BYTES = 32
MIN_BLOCK_ITEMS = 32768  # Of a row that several blocks share.
MAX_KEPT = 1 << 17  # Candidates that are copied for the later passes,
LOG_MIN_GAIN = 8  # if they are this much fewer than the row's keys.


class Selection:
    """The launches that search each of some lines, which are rows."""

    def __init__(self, plan: Plan, lines: Lines, source: Table) -> None:
        self._plan, self._lines = plan, lines
        self.input = plan.stored(source) if computed.is_costly(source) else plan.readable(source, lines.rows)
        self._threads, self._bits = next(shape for most, shape in BLOCK_SHAPES.items() if lines.length.capacity <= most)

    def passes(self, bits: int) -> int:
        return -(-bits // self._bits) if self._bits else 0

    def launch(self, function: str, search: Argument, passes: int, limbs: int, key_size: int, keeps: bool) -> None:
        plan, rows, width = self._plan, self._lines.outer, self._lines.length
        blocks = max(min(plan.multiprocessors // max(rows.capacity, 1), width.capacity // MIN_BLOCK_ITEMS), 1)
        shared = struct("shared_rows", blocks=1, states=None, sums=None, arrived=None, kept=None, room=0)
        if blocks > 1:
            room = min(width.capacity >> LOG_MIN_GAIN, MAX_KEPT) * keeps
            shared = struct(
                "shared_rows",
                blocks=blocks,
                states=plan.scratch(np.uint8, rows.capacity * (key_size + 32)).address,
                sums=plan.zeroed(np.uint64, rows.capacity * limbs << self._bits),
                arrived=plan.zeroed(np.uint32, rows.capacity),
                kept=plan.scratch(np.uint8, rows.capacity * room * key_size).address,
                room=room,
            )
        loaded = sum(max(dtype.itemsize, 4) for dtype in computed.loaded_dtypes(self.input))
        loads = LOADED_BYTES // max(loaded, 4) if self._bits else 1 << (max(width.capacity - 1, 0) >> 5).bit_length()
        tuning = [self._threads, self._bits, max(loads, 1)]
        grid, min_blocks_per_sm = plan.grid(rows.capacity * blocks, 1, 256), 1024 // self._threads
        launch = plan.kernel(f"{function}.cuh", function, grid, self._threads, tuning, min_blocks_per_sm)
        for first, end in [(at, at + 1) for at in range(passes + 1)] if blocks > 1 else [(0, passes + 1)]:
            launch(rows=rows, width=width, search=search, shared=shared, first_pass=first, end_pass=end)
