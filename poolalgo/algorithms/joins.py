"""Matching the keys of two sides, through a hash table of one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.common_keys import CommonKeys
from poolalgo.algorithms.expand import expand_on_host, plan_expand
from poolalgo.algorithms.hashing import KeyTable
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.sort import plan_sort
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import struct
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Form, Length, Table, or_null
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan, Truncated

THREADS = 256
LOADS = 2
MAX_BLOCKS_PER_SM = 32

_SIDES: tuple[Any, ...] = "left", "right"


def isin(values: Any, test: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Whether each of `values` is among those of `test`, which may have any shape. NaN is in a set that holds NaN."""
    call = new_call("isin", stream)
    call.table("values", values, COMPUTED)
    call.table("test", test)
    return call.run(_isin, out)


def join(
    left: Any, right: Any, capacity: int, *, how: str = "inner", dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """Vectors `(left_index, right_index)` of the pairs of equal keys, ordered by left and then by right.

    With `how="left"`, a left key with no match is paired with -1. More than `capacity` pairs are an overflow.
    """
    if not isinstance(how, str) or how not in ("inner", "left"):
        raise ArgumentError(f"join: how={how!r:.40} is unknown; give 'inner' or 'left'")
    call = new_call("join", stream)
    call.table("left", left, COMPUTED)
    call.table("right", right)
    call.length(whole_number("join: capacity", capacity))
    return call.run(_join, out, how == "left", dtype, parts=2)


def _isin(plan: Plan, values: Table, test: Table) -> HostVersion:
    common = CommonKeys(values, test)
    result = plan.result(Form.of(bool, row_shape=values.shape[1:]), values.length, is_0d=not values.shape)
    table = _filled_table(plan, plan.flattened(common.of(plan, test), test.length), None)
    wanted = plan.flattened(common.of(plan, values), values.length)
    _look_up(plan, "find_rows", table, wanted)(found=result.columns[0])

    def on_host(note: Note, values: Columns, test: Columns) -> Sequence[Columns]:
        among, wanted = np.sort(common.on_host(test), None), common.on_host(values)
        return [(np.searchsorted(among, wanted, "left") < np.searchsorted(among, wanted, "right"),)]

    return on_host


def _join(plan: Plan, left: Table, right: Table, capacity: int, keeps_all: bool, asked: Any) -> HostVersion:
    """Where right keys repeat, their rows are sorted by the row that owns their key's slot, which takes few passes."""
    common, most = CommonKeys(left.require(), right.require()), right.length.capacity
    dtypes = index_dtype(plan, asked, left.length.capacity - 1, 0), index_dtype(plan, asked, most - 1, 1)
    if keeps_all and dtypes[1].kind != "i":
        raise ArgumentTypeError(f"out or dtype is {dtypes[1]}, and a right index may be -1: use a signed integer type")
    sink, results = plan.dynamic_result(capacity, *map(Form.of, dtypes))

    owners, order, bounds = (plan.scratch(np.uint32, size) for size in (most, most, 2 * most))
    table = _filled_table(plan, common.of(plan, right), owners)
    rows = table.rows_to_sort
    by_owner = Table("right", (owners,), rows)
    plan_sort(plan, rows, by_owner, by_owner, None, by_owner.with_columns([order]), bits=most.bit_length())
    _kernel(plan, "bound_owners", rows)(rows=rows, owners=owners, bounds=bounds)

    starts, counts = (plan.scratch(dtype, left.length.capacity) for dtype in (np.int32, np.uint32))
    launch = _look_up(plan, "match_rows", table, common.of(plan, left))
    launch(bounds=bounds, min_pairs=keeps_all, starts=starts, counts=counts)
    matches = struct("matches", sorted_rows=rows.counts[0], starts=starts, order=order)
    plan_expand(plan, Table("counts", (counts,), left.length), results[0], results[1], sink, matches)

    def on_host(note: Note, left: Columns, right: Columns, capacity: int) -> Sequence[Columns]:
        order = np.argsort(among := common.on_host(right), kind="stable")
        starts, ends = (np.searchsorted(among[order], common.on_host(left), side) for side in _SIDES)
        owners, ranks, total = expand_on_host(note, np.maximum(ends - starts, keeps_all), capacity)
        matched = np.append(order, -1)[np.where(starts < ends, starts, -1)[owners] + ranks]
        return [Truncated(column.astype(dtype), total) for column, dtype in zip((owners, matched), dtypes, strict=True)]

    return on_host


def _filled_table(plan: Plan, keys: Table, owners: Column | None) -> KeyTable:
    table = KeyTable(plan, keys)
    plan.kernel("hashing.cuh", "clear_table", plan.grid(table.entries, 4 * THREADS, 8), THREADS)(table=table)
    _kernel(plan, "insert_rows", keys.length, LOADS)(table=table, owners=or_null(owners))
    return table


def _look_up(plan: Plan, function: str, table: KeyTable, keys: Table) -> Callable[..., None]:
    source = computed.reader(keys.bits, is_inlined=True)
    return functools.partial(_kernel(plan, function, keys.length, LOADS), table=table, rows=keys.length, input=source)


def _kernel(plan: Plan, function: str, rows: Length, *tuning: int) -> Callable[..., None]:
    grid = plan.grid(rows.capacity, THREADS * LOADS, MAX_BLOCKS_PER_SM)
    return plan.kernel("joins.cuh", function, grid, THREADS, tuning)
