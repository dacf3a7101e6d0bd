"""Searching sorted keys."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.common_keys import CommonKeys
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.merge import key_bytes, limit_columns
from poolalgo.algorithms.ordering import row_order
from poolalgo.arrays.checks import flag
from poolalgo.arrays.creation import full_with
from poolalgo.arrays.vector import new_call
from poolalgo.dispatch.call import Call, is_scalar
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.expressions import lookups
from poolalgo.expressions.values import tracer_of
from poolalgo.planning import computed
from poolalgo.planning.operands import Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 1024  # In one block a multiprocessor, so that they share one heap.
ROW_THREADS = 512  # Rows of keys have no heap.
ROW_BLOCKS_PER_SM = {4: 3, 8: 2}  # By the bytes of a key.
ITEMS = 4
HEAP_BYTES = 128 << 10
LEAF_BYTES = 32


def searchsorted(
    sorted: Any,
    queries: Any,
    *,
    side: str = "left",
    descending: bool = False,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """For each query, how many of the sorted keys come before it; with `side="right"`, or are equal to it.

    Each row of 2-D keys has its own row of queries. In a traced function, the query is one value of the row.
    """
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side={side!r} is unknown; give 'left' or 'right'")
    descending = flag("searchsorted: descending", descending)
    if tracer := tracer_of("searchsorted", queries, out, stream):
        position = lookups.searchsorted(tracer, sorted, queries, side, descending)
        return position if dtype is None else position.astype(dtype)
    call = new_call("searchsorted", stream)
    call.table("sorted", sorted)
    call.table("queries", _on_device(call, queries), COMPUTED)
    return call.run(_searchsorted, out, side, descending, dtype)


def _on_device(call: Call, queries: Any) -> Any:
    if isinstance(queries, tuple):
        return tuple(_on_device(call, column) for column in queries)
    if not is_scalar(queries):
        return queries
    if (dtype := np.asarray(queries).dtype).hasobject:
        raise ArgumentError("searchsorted: the query is an integer of over 64 bits: make it a float")
    return full_with(call.another(), (), queries, dtype)


def _searchsorted(plan: Plan, keys: Table, queries: Table, side: Any, descending: bool, asked: Any) -> HostVersion:
    common, shape, lead = CommonKeys(keys.require_rows(), queries), queries.shape, len(keys.shape) - 1
    limit_columns(keys)
    if lead and (len(shape) < lead or shape[1:lead] != keys.shape[1:lead]):
        raise ArgumentError(
            f"sorted has shape {keys.shape} and queries {shape}: each row of keys needs its own queries"
        )
    rows = plan.rows(keys, queries) if lead else queries.length
    size = keys.shape[-1] if lead else keys.length.capacity
    dtype = index_dtype(plan, asked, size)
    result = plan.result(Form.of(dtype, row_shape=shape[1:]), rows, over_any=[queries], is_0d=not shape)

    among, wanted = (common.of(plan, table) for table in (keys, plan.readable(queries, rows)))
    among, wanted = (table.with_columns([column.flat for column in table]) for table in (among, wanted))
    size_of_key = max(key_bytes(among), 4)
    leaf = 1 if lead else 1 << (max(LEAF_BYTES // size_of_key, 1).bit_length() - 1)
    threads, blocks_per_sm = (ROW_THREADS, ROW_BLOCKS_PER_SM.get(size_of_key, 1)) if lead else (THREADS, 1)
    width = math.prod(shape[1:])
    grid = plan.grid(rows.capacity * width, threads * ITEMS, blocks_per_sm)
    useful_levels = 0 if lead else min(size // leaf, rows.capacity * width // grid).bit_length()
    levels = min(useful_levels, (min(HEAP_BYTES, plan.shared_bytes) // size_of_key).bit_length() - 1)
    tuning: list[int | str] = [ITEMS, leaf, side == "right", "u32" if among.shape[0] < 2**32 else "u64"]
    plan.kernel("searchsorted.cuh", "searchsorted", grid, threads, tuning, blocks_per_sm, size_of_key << levels)(
        max_levels=levels,
        sorted_rows=Length(size) if lead else keys.length,
        sorted=computed.reader(among.bits),
        rows=rows,
        width=width,
        per_table=math.prod(shape[lead:]) if lead else 0,
        queries=computed.reader(wanted.bits),
        order=row_order(among.dtypes, descending),
        out=result.columns[0].flat.bits,
    )

    def on_host(note: Note, *tables: Columns) -> Sequence[Columns]:
        among, wanted = (common.on_host(table, descending) for table in tables)
        found = np.empty(wanted.shape, dtype)
        for line in np.ndindex(among.shape[:-1]):
            found[line] = np.searchsorted(among[line], wanted[line], side)
        return [(found,)]

    return on_host
