"""Bringing a sort of any tables down to sorts by one key of a few narrow columns."""

import dataclasses

import numpy as np

from poolalgo.algorithms.segments import Segments
from poolalgo.algorithms.sort import stages
from poolalgo.algorithms.sort.stages import Move, Sort
from poolalgo.calls import moves
from poolalgo.calls.operands import WORD_SIZES, Column, Length, Table
from poolalgo.calls.plan import Plan
from poolalgo.errors import ArgumentError

MOST_ITEMS = 2**31 - 1
# More than this is cheaper to move once, by the sorted positions, than in every pass.
MOST_RIDING_COLUMNS = 4
MOST_RIDING_BYTES = 16


def plan_sort(
    plan: Plan,
    rows: Length,
    keys: Table,
    keys_out: Table | None,
    values: Table | None = None,
    values_out: Table | None = None,
    *,
    descending: bool = False,
    segments: Segments | None = None,
    bits: int | None = None,
) -> None:
    """Launch a stable sort of flat tables. A column of an output may be the same column of its input.

    With `values_out` and no `values`, that one integer column gets each row's position in its segment.
    """
    items = rows if segments is None or segments.width is None else _items_of(rows, segments.width)
    if items.capacity > MOST_ITEMS:
        raise ArgumentError(f"{keys.name} has {items.capacity} items, and a sort takes at most {MOST_ITEMS}")
    sort = Sort(items, keys.columns[0], descending, bits, segments)
    moved = [Move(*pair) for pair in zip(values, values_out or (), strict=True)] if values else []
    moved = [move for move in moved if move.target.row_bytes]
    positions = values_out.columns[0] if values_out and not values else None
    sizes = [move.target.row_bytes for move in moved]
    rides = len(sizes) <= MOST_RIDING_COLUMNS and sum(sizes) <= MOST_RIDING_BYTES and set(sizes) <= set(WORD_SIZES)
    if items.capacity == 0 and segments is None:
        return
    with plan.scope():
        if len(keys.columns) == 1 and rides:
            riders = moved if positions is None else [Move(None, positions)]
            stages.launch(plan, sort, keys_out.columns[0] if keys_out else None, riders, relative=True)
            return
        order = _find_order(plan, sort, keys)
        if keys_out:
            moved += [Move(*pair) for pair in zip(keys, keys_out, strict=True)]
        for move in moved:
            _take(plan, items, move, order)
        if positions is not None and segments is None:
            moves.convert(plan, items, order, positions)
        elif positions is not None and segments is not None:
            arguments, grid = (segments, order, positions.bits), plan.grid(items.capacity, 256, 32)
            plan.launch("sort/segmented.cuh", "positions_in_segments", *arguments, grid=grid, threads=256)


def _items_of(rows: Length, width: int) -> Length:
    if rows.counts:
        raise ArgumentError("a Vector of 2-D rows cannot be sorted row by row: pass its data, or its trim()")
    return Length(rows.capacity * width)


def _find_order(plan: Plan, sort: Sort, keys: Table) -> Column:
    """Sort positions by each key in turn, the last first: stability keeps the earlier sorts' work."""
    order = plan.scratch(np.uint32, sort.items.capacity)
    for turn, key in enumerate(reversed(keys.columns)):
        with plan.scope():
            if turn == 0:
                stages.launch(plan, dataclasses.replace(sort, key=key), None, [Move(None, order)], relative=False)
                continue
            reordered = plan.scratch(key.dtype, sort.items.capacity)
            _take(plan, sort.items, Move(key, reordered), order)
            stages.launch(
                plan, dataclasses.replace(sort, key=reordered), reordered, [Move(order, order)], relative=False
            )
    return order


def _take(plan: Plan, items: Length, move: Move, order: Column) -> None:
    source, target = move
    assert source is not None
    with plan.scope():
        if move.is_in_place:
            source = plan.scratch(source.dtype, (items.capacity, *source.row_shape))
            moves.move(plan, items, target, source)
        moves.take(plan, items, Table("", (source,), items), order, Table("", (target,), items))
