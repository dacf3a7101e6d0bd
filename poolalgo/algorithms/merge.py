"""Merging and searching sorted keys."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.ordering import host_radix_keys, row_order
from poolalgo.arrays.checks import flag
from poolalgo.arrays.vector import ArrayCall
from poolalgo.backends.declarations import Argument, Passable, struct
from poolalgo.backends.dtypes import DType, is_mixed_64
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import lookups
from poolalgo.expressions.values import tracer_of
from poolalgo.planning import computed, moves
from poolalgo.planning.operands import WORD_SIZES, Form, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

MERGE_THREADS = 256
MERGE_ITEMS = {4: 23, 8: 9, 16: 5, 32: 3, 64: 1}  # By a key's bytes. Odd, so that threads use different banks.
MERGE_BLOCKS_PER_SM = 4
SPLIT_WAYS = 4
MAX_TILES_IN_ONE_LAUNCH = 1024
SEARCH_THREADS = 512
SEARCH_ITEMS = 4
SEARCH_HEAP_BYTES = 32768
SEARCH_BLOCKS_PER_SM = {4: 3, 8: 2}  # By a key's bytes.
MAX_KEY_COLUMNS = 8


def merge(a: Any, b: Any, *, descending: bool = False, out: Any = None, stream: Any = None) -> Any:
    """The keys of two sorted sides, in order. Among equal keys those of `a` come first."""
    call = ArrayCall("merge", stream)
    call.table("a", a)
    call.table("b", b)
    return call.run(_merge, out, flag("merge: descending", descending))


def merge_by_key(
    a: Any, a_values: Any, b: Any, b_values: Any, *, descending: bool = False, out: Any = None, stream: Any = None
) -> Any:
    """`(keys, values)`: as `merge`, and each key takes its row of values along."""
    call = ArrayCall("merge_by_key", stream)
    call.table("a", a)
    call.table("b", b)
    call.table("a_values", a_values)
    call.table("b_values", b_values)
    return call.run(_merge, out, flag("merge_by_key: descending", descending), parts=2)


def searchsorted(
    sorted: Any, queries: Any, *, side: str = "left", dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """For each query, how many of the ascending keys are less; with `side="right"`, how many are not greater.

    In a traced function, the query is one value of the row.
    """
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side={side!r} is unknown; give 'left' or 'right'")
    if tracer := tracer_of("searchsorted", queries, out, stream):
        position = lookups.searchsorted(tracer, sorted, queries, side)
        return position if dtype is None else position.astype(dtype)
    call = ArrayCall("searchsorted", stream)
    call.table("sorted", sorted)
    call.table("queries", queries, COMPUTED)
    return call.run(_searchsorted, out, side, dtype)


def _limit_columns(keys: Table) -> None:
    if len(keys.columns) > MAX_KEY_COLUMNS:
        raise ArgumentError(f"{keys.name} has {len(keys.columns)} columns; give keys of at most {MAX_KEY_COLUMNS}")


def _key_bytes(keys: Table) -> int:
    """A power of two that a key fits in, with any padding between its columns."""
    return 1 << (len(keys.columns) * max(dtype.itemsize for dtype in keys.dtypes) - 1).bit_length()


def _host_keys(columns: Columns, descending: bool = False) -> NDArray[Any]:
    """One array that NumPy orders as kernels order the rows."""
    radix_keys = [host_radix_keys(column, descending) for column in columns]
    return radix_keys[0] if len(radix_keys) == 1 else np.rec.fromarrays(radix_keys)


def _require_alike(a: Table, b: Table) -> None:
    if len(a.columns) != len(b.columns):
        raise ArgumentError(
            f"{a.name} has {len(a.columns)} columns and {b.name} {len(b.columns)}; give as many of each"
        )


def _merge(plan: Plan, a: Table, b: Table, *rest: Any) -> HostVersion:
    values: tuple[Table, ...] = rest[:-1]
    descending: bool = rest[-1]
    pairs = [(a.require(), b.require()), *([(values[0].require_rows(), values[1].require_rows())] if values else [])]
    for left, right in pairs:
        _require_alike(left, right)
        for x, y in zip(left, right, strict=True):
            if x.dtype != y.dtype:
                raise ArgumentTypeError(f"{left.name} has dtype {x.dtype} and {right.name} {y.dtype}; convert one")
            if x.row_shape != y.row_shape:
                raise ArgumentError(f"{left.name} has shape {x.shape} and {right.name} {y.shape}; rows must be alike")
    a_rows, b_rows = plan.rows(a, *values[:1]), plan.rows(b, *values[1:])
    _limit_columns(a)
    order = row_order(a.dtypes, descending)
    sides = struct("merge_sides<{order}, {a}>", order=order, a=a.bits, b=b.bits, a_rows=a_rows, b_rows=b_rows)
    capacity, is_vector = a_rows.capacity + b_rows.capacity, bool(a_rows.counts or b_rows.counts)
    sink, results = plan.dynamic_result(capacity, *(left.form for left, _ in pairs), is_vector=is_vector)

    items = MERGE_ITEMS[max(_key_bytes(a), 4)]
    tile, room = MERGE_THREADS * items, results[0].length.capacity
    tiles = -(-room // tile)
    splits: Passable = Argument("i64*", (0,))
    if tiles > MAX_TILES_IN_ONE_LAUNCH:
        splits = plan.scratch("i8", tiles + 1)
        launch = plan.kernel("merge.cuh", "merge_splits", plan.grid(tiles, 64, 32), 64, [SPLIT_WAYS])
        launch(sides=sides, tile_size=tile, capacity=room, splits=splits)
    grid = plan.grid(room, tile, 16 if is_vector else None)
    launch = plan.kernel("merge.cuh", "merge", grid, MERGE_THREADS, [MERGE_THREADS, items], MERGE_BLOCKS_PER_SM)
    for mover in _movers(values[0], values[1], results[1]) if values else [Argument("no_values")]:
        launch(sides=sides, splits=splits, out=results[0].bits, values=mover, to=sink)

    def on_host(note: Note, *tables: Columns) -> Sequence[Columns]:
        parts = zip(tables[::2], tables[1::2], strict=True)
        joined = [tuple(np.concatenate(pair) for pair in zip(*part, strict=True)) for part in parts]
        order = np.argsort(_host_keys(joined[0], descending), kind="stable")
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


def _common_dtype(key: DType, query: DType) -> DType:
    if is_mixed_64(key, query):  # Compared by their signs first, and then by their bits.
        return np.dtype(np.uint64)
    try:
        return np.promote_types(key, query)
    except TypeError:
        raise ArgumentTypeError(
            f"sorted has dtype {key} and queries {query}, with no common one: convert one"
        ) from None


def _searchsorted(plan: Plan, keys: Table, queries: Table, side: Any, asked: Any) -> HostVersion:
    shape = queries.columns[0].shape
    _require_alike(keys.require(), queries.require(ndim=range(65)))
    queries.require_one_shape()
    dtypes = [_common_dtype(*pair) for pair in zip(keys.dtypes, queries.dtypes, strict=True)]
    dtype = index_dtype(plan, asked, keys.length.capacity)
    result = plan.result(Form.of(dtype, row_shape=shape[1:]), queries.length, over_any=[queries], is_0d=not shape)
    with_signs = list(map(is_mixed_64, keys.dtypes, queries.dtypes))
    _limit_columns(keys)

    def comparable(table: Table) -> Table:
        columns, table = [], plan.stored(table) if any(with_signs) else table
        for column, common, has_signs in zip(table, dtypes, with_signs, strict=True):
            columns += [moves.signs(plan, table.length, column).flat] if has_signs else []
            columns.append(moves.converted(plan, table.length, column, common).flat)
        return table.with_columns(columns)

    def comparable_on_host(table: Columns) -> NDArray[Any]:
        pairs = [(x >= 0, x.astype(d))[not signs :] for x, d, signs in zip(table, dtypes, with_signs, strict=True)]
        return _host_keys(tuple(column.ravel() for pair in pairs for column in pair))

    keys, queries = comparable(keys), comparable(queries)
    levels = (SEARCH_HEAP_BYTES // max(_key_bytes(keys), 4)).bit_length() - 1
    width, min_blocks_per_sm = math.prod(shape[1:]), SEARCH_BLOCKS_PER_SM.get(max(_key_bytes(keys), 4), 1)
    grid = plan.grid(queries.length.capacity * width, SEARCH_THREADS * SEARCH_ITEMS, min_blocks_per_sm)
    tuning: list[int | str] = [SEARCH_ITEMS, levels, side == "right", "u32" if keys.length.capacity < 2**32 else "u64"]
    launch = plan.kernel("searchsorted.cuh", "searchsorted", grid, SEARCH_THREADS, tuning, min_blocks_per_sm)
    among = {"sorted_rows": keys.length, "sorted": keys.bits, "order": row_order(keys.dtypes)}
    source = computed.reader(queries.bits)
    launch(**among, rows=queries.length, width=width, queries=source, out=result.columns[0].flat.bits)

    def on_host(note: Note, *tables: Columns) -> Sequence[Columns]:
        among, wanted = map(comparable_on_host, tables)
        return [(np.searchsorted(among, wanted, side).astype(dtype).reshape(tables[1][0].shape),)]

    return on_host
