"""Counts, or sums of weights, by bin."""

import math
from typing import Any

import numpy as np

from poolalgo.algorithms.equal_bins import EqualBins, comparable, take_range
from poolalgo.algorithms.index_types import sign_bit, valid_indices
from poolalgo.algorithms.operators import usual_result
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType, c_name, is_float, is_mixed_64
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.call import is_scalar
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed, moves
from poolalgo.planning.operands import Column, Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 1024
MAX_BLOCKS_PER_SM = 1
THREAD_ITEMS = 16  # What a thread loads at once, in at most MAX_LOADS packs.
MAX_LOADS = 4
BLOCK_ITEMS = 16384  # Each block clears and merges all its bins, so fewer items do not pay for another block.
SHARED_BYTES = 96 * 1024  # Bins that fit in this, and on the card, are private to each block.
STATIC_SHARED = 1024
CACHED_BINS = 4096  # Otherwise a block keeps this many.

MAX_BINS = 2**31 - 1


def bincount(
    values: Any, length: int, *, weights: Any = None, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """How often each of 0..length-1 occurs in `values`, or the sum of its `weights`. Any other value is a fault."""
    if type(length) is not int or not 0 <= length <= MAX_BINS:
        length = whole_number("bincount: length", length, 0, MAX_BINS)
    call = new_call("bincount", stream)
    call.table("values", values, COMPUTED)
    call.optional_table("weights", weights, COMPUTED)
    call.length(length)
    return call.run(_bincount, out, dtype)


def histogram(
    values: Any,
    bins: Any,
    range: Any = None,
    *,
    weights: Any = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """NumPy's counts, or sums of `weights`. `bins` is a number of equal bins over `range`, or the edges."""
    call = new_call("histogram", stream)
    call.table("values", values, COMPUTED)
    call.optional_table("weights", weights, COMPUTED)
    if is_scalar(bins) or isinstance(bins, str):
        count = whole_number("histogram: bins", bins, 1, MAX_BINS)
        return call.run(_equal_histogram, out, count, take_range(range), dtype)
    if range is not None:
        raise ArgumentError("histogram: bins is not a number, and edges set their own range: leave out range")
    call.table("bins", bins)
    return call.run(_edge_histogram, out, dtype)


def _bincount(plan: Plan, values: Table, weights: Table | None, length: int, asked: Any) -> HostVersion:
    column = values.single(kinds="biu")
    inputs, dtype = _weighted(plan, values.bits, weights, asked)
    plan.faults()
    sign = sign_bit(column.dtype)
    bins = struct("index_bins", bins=length, limit=min(length, sign or length), sign=sign)
    _count(plan, bins, inputs, plan.result(Form.of(dtype), Length(length)), plan.sink(length))

    def on_host(note: Note, values: Columns, weights: Columns | None, length: int) -> list[Columns]:
        indices = values[0].astype(np.uint8) if values[0].dtype.kind == "b" else values[0]
        good = valid_indices(note, indices, length)
        return _count_on_host(good, indices[good].astype(np.intp), weights, length, dtype)

    return on_host


def _equal_histogram(
    plan: Plan, values: Table, weights: Table | None, count: int, ends: tuple[Any, ...], asked: Any
) -> HostVersion:
    column = values.single(ndim=None)
    if column.dtype.kind == "b":  # The kernel holds the range's ends in the values' type, and those may be past 1.
        values = values.with_columns([Column(np.dtype(np.uint8), column.shape, column.address)])
    bins = EqualBins(column.dtype, count, *ends[:2])
    inputs, dtype = _weighted(plan, values, weights, asked)
    _count(plan, bins.argument, inputs, plan.result(Form.of(dtype), Length(count)), plan.sink(count))
    return lambda note, values, weights: _count_on_host(*bins.on_host(values[0]), weights, count, dtype)


def _edge_histogram(plan: Plan, values: Table, weights: Table | None, edges: Table, asked: Any) -> HostVersion:
    column = edges.single()
    plan.faults()
    common = np.result_type(comparable(values.single(ndim=None).dtype), comparable(column.dtype))
    common = np.dtype(np.float32) if common == np.float16 else common
    name, size = c_name(common), common.itemsize
    if is_mixed_64(values.dtypes[0], column.dtype):
        common, name, size = np.dtype(object), "any_integer", 16
    if column.capacity > MAX_BINS + 1:
        raise ArgumentError(f"bins has {column.capacity} edges; give at most {MAX_BINS + 1}")
    count = max(column.capacity - 1, 0)
    inputs, dtype = _weighted(plan, values, weights, asked)
    if edges.length.counts:
        sink, (result,) = plan.dynamic_result(count, Form.of(dtype))
    else:
        sink, result = plan.sink(count), plan.result(Form.of(dtype), Length(count))
    bins = struct(f"edge_bins<{name}, {c_name(column.dtype)}>", entries=edges.length, edges=column)
    _count(plan, bins, inputs, result, sink, (count + count // 32) * size)

    def on_host(note: Note, values: Columns, weights: Columns | None, edges: Columns) -> list[Columns]:
        if len(edges[0]) < 2:
            return [(np.zeros(0, dtype),)]
        bad = ~(edges[0] >= np.concatenate([edges[0][:1], edges[0][:-1]]))
        if bad.any():
            note(Fault.EDGES, int(bad.argmax()))
        x, at = values[0].astype(common), edges[0].astype(common)
        is_inside = (x >= at[0]) & (x <= at[-1])
        return _count_on_host(is_inside, np.searchsorted(at[1:-1], x[is_inside], "right"), weights, len(at) - 1, dtype)

    return on_host


def _weighted(plan: Plan, values: Table, weights: Table | None, asked: Any) -> tuple[Table, DType]:
    """The values and any weights as one table, and the result's dtype."""
    if weights is None:
        return values, plan.dtypes([np.dtype(np.int64)], asked)[0]
    column = weights.single(ndim=None)
    if len(column.shape) != len(values.shape) or column.row_shape != values.shape[1:]:
        raise ArgumentError(f"weights has shape {column.shape} and values {values.shape}: make them match")
    (dtype,) = plan.dtypes([usual_result("sum", column.dtype)], asked)
    return Table("values", (*values, column), plan.rows(values, weights)), dtype


def _count_on_host(is_counted: Any, bins: Any, weights: Columns | None, length: int, dtype: DType) -> list[Columns]:
    if weights is None:
        return [(np.bincount(bins, minlength=length).astype(dtype),)]
    totals = np.zeros(length, np.float64 if is_float(dtype) else np.uint64)
    np.add.at(totals, bins, weights[0][is_counted].astype(totals.dtype))
    return [(totals.astype(dtype),)]


def _sum_types(weights: Column | None, result: DType) -> tuple[DType, DType]:
    """What a block adds up in, and what the blocks' sums are added in."""
    if weights is None:
        return np.dtype(np.uint32), np.dtype(np.uint64)
    if not is_float(result):
        return np.dtype(np.uint64), np.dtype(np.uint64)
    return np.dtype(np.float64 if result.itemsize == 8 else np.float32), np.dtype(np.float64)


def _count(plan: Plan, bins: Argument, inputs: Table, result: Table, sink: Argument, table_bytes: int = 0) -> None:
    """Launch the count of `inputs`: values, and perhaps weights. The bins need `table_bytes` of shared memory."""
    inputs = plan.readable(inputs, inputs.length, in_tiles=True)
    (values, *weights), rows, count = inputs.columns, inputs.length, result.length.capacity
    out = Column(result.dtypes[0], (count,), result.columns[0].address)
    out = out if is_float(out.dtype) else out.bits
    block_sum, total = _sum_types(weights[0] if weights else None, out.dtype)
    slots = count + 2 - count % 2  # One is spare, and what follows the sums stays aligned.
    shared = slots * block_sum.itemsize + table_bytes
    is_private = shared <= min(SHARED_BYTES, plan.shared_bytes - STATIC_SHARED)
    if is_private:
        totals, arrived = plan.zeroed(total, count), plan.zeroed("u4", 1).argument
    else:
        slots, shared = CACHED_BINS, CACHED_BINS * (block_sum.itemsize + 4)
        totals, arrived = out if out.dtype == total else plan.scratch(total, count), Argument("u32*", (0,))
        moves.clear(plan, totals)

    width = math.prod(values.row_shape)
    most = rows.capacity * width
    loaded = computed.loaded_dtypes(inputs) or inputs.dtypes
    items = 16 // max(2, *(dtype.itemsize for dtype in loaded))  # The bins of 16 items would spill.
    loads = max(1, min(THREAD_ITEMS // items, MAX_LOADS // len(loaded)))
    is_early = items <= 4  # Narrower items take a register each, and leave none for loading the next ones early.
    # A block's counts are 32-bit.
    grid = max(plan.grid(most, BLOCK_ITEMS, MAX_BLOCKS_PER_SM), plan.grid(most, 2**31))
    tuning: list[int | str] = [items, loads, is_early, is_private, c_name(block_sum)]
    launch = plan.kernel("histogram.cuh", "count_bins", grid, THREADS, tuning, MAX_BLOCKS_PER_SM, shared)
    sums = {"slots": slots, "totals": totals, "arrived": arrived, "out": out if is_private else totals}
    launch(
        rows=rows, width=width, bins=bins, input=computed.reader(inputs), block_items=BLOCK_ITEMS, **sums, result=sink
    )
    if not is_private and totals is not out:
        moves.convert(plan, result.length, totals, out)
