"""The launches of a sort by one key. Which of them do the work is decided on the device, from the real lengths."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolalgo.algorithms.ordering import key_order
from poolalgo.algorithms.segments import Segments
from poolalgo.algorithms.sort.tuning import (
    BLOCK_ITEMS,
    COOPERATIVE_ALONE,
    COOPERATIVE_FEW_ITEMS,
    COOPERATIVE_ITEMS,
    COOPERATIVE_MIN_ITEMS,
    COUNT_BLOCKS_PER_SM,
    COUNT_BYTES,
    COUNT_THREADS,
    MIN_SWEPT_DIGITS,
    SWEEP_BLOCKS_PER_SM,
    SWEEP_THREADS,
    TILE_THREADS,
    WARP_ITEMS,
    WARPS,
    OnChip,
    Sweep,
    tie_items,
)
from poolalgo.backends.declarations import Argument, Word, struct
from poolalgo.backends.dtypes import is_float
from poolalgo.planning import moves
from poolalgo.planning.operands import Column, Length
from poolalgo.planning.plan import Plan

RADIX = 256
_CONTROL_WORDS = 5
_MAX_PAYLOAD = 5
_MOVED, _POSITION, _POSITION_IN_SEGMENT, _INTEGER_KEY, _WIDENED = range(5)


class Move(NamedTuple):
    source: Column | None  # None stands for the rows' positions.
    target: Column

    @property
    def is_in_place(self) -> bool:
        return self.source is not None and self.source.address == self.target.address


@dataclasses.dataclass(frozen=True)
class Sort:
    items: Length
    key: Column
    descending: bool
    bits: int | None
    segments: Segments | None

    @property
    def radix_key(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(np.uint64 if self.key.dtype.itemsize == 8 else np.uint32)

    @property
    def order(self) -> Argument:
        """Keys that keep a promise of fewer `bits` are not negative, and a flipped sign would break it."""
        dtype = self.key.dtype
        is_promised = self.bits is not None and self.bits < 8 * dtype.itemsize
        return key_order(np.dtype(f"u{dtype.itemsize}") if is_promised else dtype, self.descending)

    @property
    def digits(self) -> int:
        return (
            self.key.dtype.itemsize if self.bits is None else max(1, min(-(-self.bits // 8), self.key.dtype.itemsize))
        )


def launch(plan: Plan, sort: Sort, key_out: Column | None, payload: Sequence[Move], relative: bool) -> None:
    """Sort `payload` by the key. Positions count from the start of their segment if `relative`, else of the array."""
    chip, capacity = OnChip(plan, sort.radix_key.itemsize), sort.items.capacity
    takes_passes, wide = sort.segments is None and capacity > chip.max_cooperative, None
    if takes_passes and len(payload) == 1 and payload[0].source is None and payload[0].target.row_bytes == 8:
        # Passes cost by the byte, so positions go through them narrow.
        wide, payload = payload[0].target, [Move(None, plan.scratch(np.uint32, capacity))]
    stages = _Stages(plan, sort, key_out, payload, relative, chip)
    if sort.segments is not None:
        return stages.segmented(sort.segments)
    if not takes_passes:
        return stages.cooperative()
    if sort.items.counts:
        with plan.scope():
            stages.cooperative()
    stages.flat_sweeps(chip.max_cooperative if sort.items.counts else 0, wide)


@dataclasses.dataclass(frozen=True)
class _Stages:
    plan: Plan
    sort: Sort
    key_out: Column | None
    moves: Sequence[Move]
    relative: bool
    chip: OnChip

    @property
    def capacity(self) -> int:
        return self.sort.items.capacity

    @functools.cached_property
    def sweep(self) -> Sweep:
        sort, payload = self.sort, [move.target for move in self.moves]
        if sort.segments is not None:
            return Sweep(self.plan, sort.key, payload, sort.segments.width, is_flat=False)
        return Sweep(self.plan, sort.key, payload, None if sort.items.counts else self.capacity, is_flat=True)

    # Arguments

    def keys(self, column: Column | None = None) -> Argument:
        sort, kind = self.sort, f"any_keys<u{8 * self.sort.radix_key.itemsize}>"
        (flip, infinity), faults = sort.order.words, self.plan.faults(are_possible=sort.bits is not None)
        order = {"flip": flip, "infinity": infinity, "promised_bits": 64 if sort.bits is None else sort.bits}
        return struct(kind, data=(column or sort.key).raw, size=sort.key.row_bytes, **order, faults=faults)

    def payload(self, columns: Sequence[Move], restores_key: bool = False) -> Argument:
        listed = [struct("payload_column", kind=_MOVED, size=0, source=None, target=None)] * _MAX_PAYLOAD
        for index, (source, target) in enumerate(columns):
            kind = _MOVED if source is not None else _POSITION_IN_SEGMENT if self.relative else _POSITION
            kind = _WIDENED if source and source.row_bytes < target.row_bytes else kind
            kind = _INTEGER_KEY if restores_key and index == 0 else kind
            sides = {"source": source.address if source else None, "target": target.address}
            listed[index] = struct("payload_column", kind=kind, size=target.row_bytes, **sides)
        return struct("payload", count=len(columns), column=listed)

    @property
    def columns(self) -> list[Move]:
        """All that the caller wants written, the key first."""
        return [Move(self.sort.key, self.key_out), *self.moves] if self.key_out else list(self.moves)

    @property
    def restores_key(self) -> bool:
        return self.key_out is not None and not is_float(self.sort.key.dtype)

    def lists(self, control: Column, longest: int, digits: int, flat: bool = False) -> tuple[Argument, int, int]:
        """Room for the runs, of at most `longest` rows, that no warp can sort; and the most jobs and tiles."""
        plan, for_a_block = self.plan, TILE_THREADS * self.chip.block_items
        for_a_warp = 32 * WARP_ITEMS[-1]
        listed = 0 if self.sort.segments is None or longest <= for_a_warp else self.capacity // (for_a_warp + 1)
        jobs = 1 if flat else self.capacity // (for_a_block + 1) if longest > for_a_block else 0
        tile = self.sweep.tile if jobs else 0
        tiles = jobs and self.capacity // tile + jobs
        sizes = {"for_blocks": 2 * listed, "jobs": 4 * jobs, "job_of_tile": 0 if flat else tiles}
        sizes["bins"] = jobs * digits * RADIX
        room = {name: plan.scratch(np.uint32, size).address if size else None for name, size in sizes.items()}
        limits = {"digits": digits, "tile": tile, "max_for_a_block": for_a_block}
        return struct("sort_lists", control=control.address, **room, **limits), jobs, tiles

    # Flat sorts

    def cooperative(self) -> None:
        plan, chip, most = self.plan, self.chip, min(self.capacity, self.chip.max_cooperative)
        alone = min(COOPERATIVE_ALONE, chip.max_tile) if chip.max_blocks > 1 else chip.max_tile
        few = TILE_THREADS * COOPERATIVE_FEW_ITEMS
        if alone < most <= few * chip.max_blocks:
            alone = few  # So that the smaller kernel will do.
        blocks = 1 if most <= alone else min(plan.grid(most, TILE_THREADS * COOPERATIVE_MIN_ITEMS), chip.max_blocks)
        stash, shared_rows = [], self.columns
        barrier: Word = 0
        counts = words = highs = None
        if blocks > 1:
            for index, move in enumerate(self.columns):
                if move.is_in_place and not (index == 0 and self.restores_key):
                    stash.append(Move(move.source, plan.scratch(move.target.bits.dtype, most)))
                    shared_rows[index] = Move(stash[-1].target, move.target)
            barrier, counts = plan.zeroed(np.uint64, 2).address, plan.scratch(np.uint16, 2 * blocks * RADIX)
            words, highs = plan.scratch(np.uint64, most), plan.scratch(np.uint32, most * (self.sort.radix_key == "u8"))
        # A plain array of this length never goes to one block, but a Vector may.
        largest = max(min(most, alone) if blocks == 1 or self.sort.items.counts else 0, -(-most // blocks))
        items = max(-(-largest // TILE_THREADS), COOPERATIVE_MIN_ITEMS)
        tuning = [COOPERATIVE_FEW_ITEMS if items <= COOPERATIVE_FEW_ITEMS else COOPERATIVE_ITEMS]
        shared = items * TILE_THREADS * chip.staged_bytes
        plan.kernel("sort/cooperative.cuh", "sort_cooperative", blocks, TILE_THREADS, tuning, 1, shared, blocks > 1)(
            count=self.sort.items,
            alone=alone,
            most=most,
            min_items=COOPERATIVE_MIN_ITEMS,
            keys=self.keys(),
            rows=self.payload(self.columns, self.restores_key),
            stash=self.payload(stash),
            shared_rows=self.payload(shared_rows, self.restores_key),
            barrier=Argument("grid_barrier*", (barrier,)),
            counts=struct("count_exchange", counts=counts),
            between=struct(f"item_exchange<u{8 * self.sort.radix_key.itemsize}>", words=words, highs=highs),
        )

    def flat_sweeps(self, least: int, wide: Column | None) -> None:
        """The top digits often leave only short runs of ties, which one more launch sorts by all the others.

        That takes some launches that mostly have nothing to do, for too little gain if the keys are narrow and in a
        Vector, which may be far from full. `wide` gets the last column, if given.
        """
        plan, sort = self.plan, self.sort
        has_enough_digits = sort.digits >= 2 * MIN_SWEPT_DIGITS + bool(sort.items.counts)
        tie_digits = sort.digits - MIN_SWEPT_DIGITS if has_enough_digits else 0
        controls = plan.scratch(np.uint64, (2, _CONTROL_WORDS))
        columns = self._with_keys()
        spare = self._spare(columns)
        with plan.scope():
            lists, jobs, tiles = self.lists(controls, self.capacity, sort.digits, flat=True)
            launch = plan.kernel("sort/routes.cuh", "start_flat_sort", 1, 32)
            launch(count=sort.items, least=least, controls=2, lists=lists)
            self._sweeps(lists, jobs, tiles, sort.digits, columns, spare, tie_digits)
        columns = [Move(target, target) for _, target in columns]
        shared: dict[str, Any] = {"count": sort.items, "swept": Argument("sort_control*", (controls.address,))}
        if tie_digits:
            lists, jobs, tiles = self.lists(controls.rows_from(1), self.capacity, tie_digits)
            delivered = [*columns[:-1], Move(columns[-1].source, wide)] if wide else columns
            rows = self.payload(delivered[self.key_out is None :], self.restores_key)
            items = tie_items(sort.radix_key.itemsize, self.capacity)
            launch = self._by_blocks("sort/ties.cuh", "sort_ties", self.capacity, items)
            launch(keys=self.keys(columns[0].target), rows=rows, lists=lists, **shared)
            self._sweeps(lists, jobs, tiles, tie_digits, columns, spare)
        if wide:
            launch = plan.kernel("sort/ties.cuh", "widen_rest", plan.grid(tiles, 1, 2), 1024)
            launch(lists=lists, narrow=columns[-1].target, wide=wide.bits, **shared)

    # Segmented sorts

    def segmented(self, segments: Segments) -> None:
        plan, sort, keys = self.plan, self.sort, self.keys()
        longest = self.capacity if segments.width is None else segments.width
        control = plan.scratch(np.uint64, _CONTROL_WORDS)
        if segments.width is None or longest > 32 * WARP_ITEMS[-1]:
            moves.clear(plan, control)
        if segments.width is None:
            launch = plan.kernel("sort/segmented.cuh", "check_offsets", plan.grid(segments.capacity, 256, 8), 256)
            launch(split=segments, control=Argument("sort_control*", (control.address,)))
        if sort.bits is not None:
            grid = plan.grid(self.capacity, 256, 8)
            plan.kernel("sort/segmented.cuh", "check_bits", grid, 256)(count=sort.items, keys=keys)
        lists, jobs, tiles = self.lists(control, longest, sort.digits)
        items = WARP_ITEMS[longest > 32 * WARP_ITEMS[0]]
        warps = max(segments.capacity, self.capacity // 1024 * (segments.width is None))
        min_blocks_per_sm = 4 if items == WARP_ITEMS[0] else 2
        grid, tuning = plan.grid(warps, WARPS, min_blocks_per_sm), [WARPS, items]
        launch = plan.kernel("sort/segmented.cuh", "sort_segments", grid, 32 * WARPS, tuning, min_blocks_per_sm)
        launch(split=segments, keys=keys, rows=self.payload(self.columns), lists=lists)
        if longest > 32 * items and (segments.width is None or not jobs):
            launch = self._by_blocks("sort/segmented.cuh", "sort_listed", longest)
            launch(keys=keys, rows=self.payload(self.columns, self.restores_key), lists=lists)
        if jobs:
            columns = self._with_keys()
            self._sweeps(lists, jobs, tiles, sort.digits, columns, self._spare(columns))

    # Stages

    def _by_blocks(self, header: str, function: str, longest: int, *tuning: int) -> Callable[..., None]:
        grid = self.plan.grid(self.capacity, 32 * WARP_ITEMS[-1], 2)
        shared = min(-(-longest // TILE_THREADS), self.chip.block_items) * TILE_THREADS * self.chip.staged_bytes
        return self.plan.kernel(header, function, grid, TILE_THREADS, [*tuning, BLOCK_ITEMS], 2, shared)

    def _with_keys(self) -> list[Move]:
        """Passes move the keys, whether the caller wants them or not."""
        return [
            Move(self.sort.key, self.key_out or self.plan.scratch(self.sort.key.dtype, self.capacity)),
            *self.moves,
        ]

    def _spare(self, columns: Sequence[Move]) -> list[Column]:
        return [self.plan.scratch(target.bits.dtype, self.capacity) for _, target in columns]

    def _sweeps(
        self,
        lists: Argument,
        jobs: int,
        tiles: int,
        digits: int,
        columns: Sequence[Move],
        spare: Sequence[Column],
        tie_digits: int = 0,
    ) -> None:
        plan, sort = self.plan, self.sort
        lookback = plan.scratch(np.uint32 if self.capacity < 2**30 else np.uint64, (tiles, RADIX))
        keys, grid = self.keys(columns[0].source), plan.grid(tiles, 1, COUNT_BLOCKS_PER_SM)
        tuning = [COUNT_THREADS, COUNT_BYTES // sort.radix_key.itemsize]
        launch = plan.kernel("sort/routes.cuh", "count_digits", grid, COUNT_THREADS, tuning, COUNT_BLOCKS_PER_SM)
        launch(keys=keys, lists=lists, lookback=lookback.raw, row_bytes=lookback.row_bytes)
        in_place = any(move.is_in_place for move in columns) + all(move.is_in_place for move in columns)
        launch = plan.kernel("sort/routes.cuh", "route_jobs", plan.grid(jobs, 1, 4), 256)
        launch(keys=keys, lists=lists, in_place=in_place, tie_digits=tie_digits)

        kind = f"columns<{', '.join(f'u{8 * column.row_bytes}' for column in spare)}>"
        sides: Any = {"input": [move.source for move in columns], "output": [move.target for move in columns]}
        sides["spare"] = spare
        tables = {name: Argument(kind, tuple(c.address if c else 0 for c in side)) for name, side in sides.items()}
        shared = max(self.sweep.tile_bytes, (SWEEP_THREADS // 16 + 2) * RADIX * 4)  # A tile, or its ranks.
        grid, tuning = plan.grid(tiles, 1, SWEEP_BLOCKS_PER_SM), [SWEEP_THREADS, self.sweep.items, self.sweep.window]
        launch = plan.kernel("sort/sweep.cuh", "sweep", grid, SWEEP_THREADS, tuning, SWEEP_BLOCKS_PER_SM, shared)
        options = {"positions_are_relative": self.relative, "prefetches": self.sweep.prefetches}
        launch(lists=lists, lookback=lookback, order=sort.order, **options, **tables)
