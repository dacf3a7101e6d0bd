"""Bringing a sort of any tables down to sorts by one key of a few narrow columns."""

import dataclasses

import numpy as np

from poolalgo.algorithms.segments import Segments
from poolalgo.algorithms.sort import stages
from poolalgo.algorithms.sort.stages import Move, Sort
from poolalgo.errors import ArgumentError
from poolalgo.planning import moves
from poolalgo.planning.operands import WORD_SIZES, Column, Length, Table
from poolalgo.planning.plan import Plan

MAX_ITEMS = 2**31 - 1
# More than this is cheaper to move once, by the sorted positions, than in every pass.
MAX_PAYLOAD_COLUMNS = 4
MAX_PAYLOAD_BYTES = 16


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
    items = rows if segments is None or segments.width is None else plan.scaled(rows, segments.width)
    if items.capacity > MAX_ITEMS:
        raise ArgumentError(f"{keys.name} has {items.capacity} items, and a sort takes at most {MAX_ITEMS}")
    if items.capacity == 0 and segments is None:
        return
    sort = Sort(items, keys.columns[0], descending, bits, segments)
    moved = [Move(*pair) for pair in zip(values, values_out or (), strict=True)] if values else []
    moved = [move for move in moved if move.target.row_bytes]
    positions = values_out.columns[0] if values_out and not values else None
    payload = moved if positions is None else [Move(None, positions)]
    sizes = [move.target.row_bytes for move in payload] + sorted(key.row_bytes for key in keys)[1:]
    with plan.scope():
        if len(sizes) <= MAX_PAYLOAD_COLUMNS and sum(sizes) <= MAX_PAYLOAD_BYTES and set(sizes) <= set(WORD_SIZES):
            return _sort_with_payload(plan, sort, keys, keys_out, payload)
        order = _find_order(plan, sort, keys)
        if keys_out:
            moved += [Move(*pair) for pair in zip(keys, keys_out, strict=True)]
        for move in moved:
            _take(plan, items, move, order)
        if positions is not None and segments is None:
            moves.convert(plan, items, order, positions)
        elif positions is not None and segments is not None:
            launch = plan.kernel("sort/segmented.cuh", "positions_in_segments", plan.grid(items.capacity, 256, 32), 256)
            launch(split=segments, positions=order, to=positions.bits)


def _sort_with_payload(plan: Plan, sort: Sort, keys: Table, keys_out: Table | None, payload: list[Move]) -> None:
    """Sort by each key in turn, the last first, with the others as its payload: stability keeps the earlier work."""
    needed = keys_out or [plan.scratch(key.dtype, sort.items.capacity) for key in keys.columns[:-1]]
    sources, targets = list(keys), [*needed, None][: len(keys.columns)]
    for turn in reversed(range(len(sources))):
        others = [index for index in range(len(sources) if keys_out else turn) if index != turn]
        key_moves = [Move(sources[index], target) for index in others if (target := targets[index])]
        with plan.scope():
            stages.launch(plan, dataclasses.replace(sort, key=sources[turn]), targets[turn], payload + key_moves, True)
        sources = [target or source for source, target in zip(sources, targets, strict=True)]
        payload = [Move(target, target) for _, target in payload]


def _find_order(plan: Plan, sort: Sort, keys: Table) -> Column:
    """The same turns, with only the positions as payload."""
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
