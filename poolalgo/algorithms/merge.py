"""Merging sorted keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.common_keys import require_alike
from poolalgo.algorithms.ordering import host_order, row_order
from poolalgo.arrays.checks import flag
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, Passable, struct
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.operands import WORD_SIZES, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
ITEMS = {4: 23, 8: 9, 16: 5, 32: 3, 64: 1}  # By a key's bytes. Odd, so that threads use different banks.
BLOCKS_PER_SM = 4
SPLIT_WAYS = 4
MAX_TILES_IN_ONE_LAUNCH = 1024
MAX_KEY_COLUMNS = 8


def merge(a: Any, b: Any, *, descending: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The keys of two sorted sides, in order. Among equal keys those of `a` come first."""
    call = new_call("merge", stream)
    call.table("a", a)
    call.table("b", b)
    return call.run(_merge, out, flag("merge: descending", descending))


def merge_by_key(
    a: Any, a_values: Any, b: Any, b_values: Any, *, descending: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """`(keys, values)`: as `merge`, and each key takes its row of values along."""
    call = new_call("merge_by_key", stream)
    call.table("a", a)
    call.table("b", b)
    call.table("a_values", a_values)
    call.table("b_values", b_values)
    return call.run(_merge, out, flag("merge_by_key: descending", descending), parts=2)


def limit_columns(keys: Table) -> None:
    if len(keys.columns) > MAX_KEY_COLUMNS:
        raise ArgumentError(f"{keys.name} has {len(keys.columns)} columns; give keys of at most {MAX_KEY_COLUMNS}")


def key_bytes(keys: Table) -> int:
    """A power of two that a key fits in, with any padding between its columns."""
    return 1 << (len(keys.columns) * max(dtype.itemsize for dtype in keys.dtypes) - 1).bit_length()


def _merge(plan: Plan, a: Table, b: Table, *rest: Any) -> HostVersion:
    values: tuple[Table, ...] = rest[:-1]
    descending: bool = rest[-1]
    pairs = [(a.require(), b.require()), *([(values[0].require_rows(), values[1].require_rows())] if values else [])]
    for left, right in pairs:
        require_alike(left, right)
        for x, y in zip(left, right, strict=True):
            if x.dtype != y.dtype:
                raise ArgumentTypeError(f"{left.name} has dtype {x.dtype} and {right.name} {y.dtype}; convert one")
            if x.row_shape != y.row_shape:
                raise ArgumentError(f"{left.name} has shape {x.shape} and {right.name} {y.shape}; rows must be alike")
    a_rows, b_rows = plan.rows(a, *values[:1]), plan.rows(b, *values[1:])
    limit_columns(a)
    order = row_order(a.dtypes, descending)
    sides = struct("merge_sides<{order}, {a}>", order=order, a=a.bits, b=b.bits, a_rows=a_rows, b_rows=b_rows)
    capacity, is_vector = a_rows.capacity + b_rows.capacity, bool(a_rows.counts or b_rows.counts)
    sink, results = plan.dynamic_result(capacity, *(left.form for left, _ in pairs), is_vector=is_vector)

    items = ITEMS[max(key_bytes(a), 4)]
    tile, room = THREADS * items, results[0].length.capacity
    tiles = -(-room // tile)
    splits: Passable = Argument("i64*", (0,))
    if tiles > MAX_TILES_IN_ONE_LAUNCH:
        splits = plan.scratch("i8", tiles + 1)
        launch = plan.kernel("merge.cuh", "merge_splits", plan.grid(tiles, 64, 32), 64, [SPLIT_WAYS])
        launch(sides=sides, tile_size=tile, capacity=room, splits=splits)
    grid = plan.grid(room, tile, 16 if is_vector else None)
    launch = plan.kernel("merge.cuh", "merge", grid, THREADS, [THREADS, items], BLOCKS_PER_SM)
    for mover in _movers(values[0], values[1], results[1]) if values else [Argument("no_values")]:
        launch(sides=sides, splits=splits, out=results[0].bits, values=mover, to=sink)

    def on_host(note: Note, *tables: Columns) -> Sequence[Columns]:
        parts = zip(tables[::2], tables[1::2], strict=True)
        joined = [tuple(np.concatenate(pair) for pair in zip(*part, strict=True)) for part in parts]
        order = host_order(joined[0], descending)
        return [tuple(column[order] for column in part) for part in joined]

    return on_host


def _movers(a: Table, b: Table, out: Table) -> list[Argument]:
    """One launch moves all narrow columns. A wide one repeats the merge, which costs less than its rows do."""
    triples = list(zip(a, b, out, strict=True))
    movers = [
        struct("wide_values", a=x.raw, b=y.raw, out=z.raw, row_bytes=x.row_bytes)
        for x, y, z in triples
        if x.row_bytes not in WORD_SIZES
    ]
    if narrow := [triple for triple in triples if triple[0].row_bytes in WORD_SIZES]:
        a, b, out = (a.with_columns(side).bits for side in zip(*narrow, strict=True))
        movers.append(struct("narrow_values<{a}>", a=a, b=b, out=out))
    return movers
