"""Algorithms over runs of equal keys. Keys are equal when they sort as equal: all NaNs are, and so are both zeros."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms import leading_axis
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.leading_axis import Chunks
from poolalgo.algorithms.operators import Operator, part_of, take_operator
from poolalgo.algorithms.ordering import host_radix_keys, row_order
from poolalgo.algorithms.row_segments import plan_row_totals
from poolalgo.algorithms.scan import MAX_ITEMS, plan_from_heads, plan_offsets, scan_on_host
from poolalgo.algorithms.segments import Segments
from poolalgo.algorithms.tiles import Tiling, count_dtype, single_pass
from poolalgo.arrays.checks import flag
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.planning.operands import Column, Form, Length, Table, or_null
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
MIN_BLOCKS_PER_SM = 4
STAGED_BYTES = 128  # For each thread, in shared memory.
# Fewer threads with more items each spend less on shuffles, but take longer over one tile and need more shared memory.
LONG_ROWS_PER_SM = 16384
LONG_THREADS = 160
LONG_STAGED_BYTES = 256

_PLACE = np.dtype(np.uint16)
_NO_COLUMNS = Argument("columns<>")


def reduce_by_key(
    keys: Any, values: Any, op: Any = "sum", *, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """Vectors `(keys, totals)`, with a row for each run of consecutive equal keys."""
    call = new_call("reduce_by_key", stream)
    call.table("keys", keys)
    dtypes = call.table("values", values, COMPUTED)
    choice = take_operator(call, values, dtypes, op, None, dtype, part_of(out, 1), needs_init=False)
    return call.run(_reduce_by_key, out, choice, parts=2)


def scan_by_key(
    keys: Any,
    values: Any,
    op: Any = "sum",
    *,
    exclusive: bool = False,
    init: Any = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """A `scan` of `values` that starts anew with each run of consecutive equal keys."""
    exclusive = flag("scan_by_key: exclusive", exclusive)
    call = new_call("scan_by_key", stream)
    call.table("keys", keys)
    dtypes = call.table("values", values, COMPUTED)
    choice = take_operator(call, values, dtypes, op, init, dtype, out, needs_init=exclusive)
    return call.run(_scan_by_key, out, choice, exclusive)


def run_length_encode(values: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """Vectors `(values, counts)`, with a row for each run of consecutive equal values."""
    call = new_call("run_length_encode", stream)
    call.table("values", values)
    return call.run(_encode, out, dtype, parts=2)


def _reduce_by_key(plan: Plan, keys: Table, values: Table, *taken: Any) -> HostVersion:
    rows, op = plan.rows(keys.require(), values.require_rows()), Operator(plan, values, taken, part=1)
    form = totals_form(op, values)
    over = [] if form.row_shapes[0] else [keys, values]
    sink, (firsts, totals) = plan.dynamic_result(rows.capacity, keys.form, form, over=over)
    plan_reduce_runs(plan, rows, keys, op, values, firsts, totals, sink)
    return lambda note, keys, values, *taken: reduce_runs_on_host(op, keys, values, taken)


def totals_form(op: Operator, values: Table) -> Form:
    return Form.of(*op.dtypes, row_shape=values.require_one_shape().shape[1:], is_tuple=values.is_tuple)


def plan_reduce_runs(
    plan: Plan,
    rows: Length,
    keys: Table,
    op: Operator,
    values: Table,
    firsts: Table,
    totals: Table,
    sink: Argument,
    order: Column | None = None,
) -> None:
    """Values with rows of several items may be in another `order` than the keys."""
    values = plan.readable(values, rows, in_tiles=True)
    if values.shape[1:]:
        lengths = plan.scratch_table(Form.of(count_dtype(rows.capacity)), firsts.length)
        plan_encode_runs(plan, rows, keys, firsts, lengths, sink)
        entries, end = plan.scratch_length(firsts.length.capacity + 1)
        offsets = plan.scratch_table(Form.of(np.int64), entries)
        plan_offsets(plan, lengths, offsets.columns[0], end)
        segments = Segments.between(plan, rows, offsets)
        return plan_row_totals(plan, segments, op, values, totals, plan.sink(totals.length.capacity), order)
    source, dtypes = op.tile_input(values)
    loaded, staged = keys.dtypes + dtypes, keys.dtypes + op.accumulators
    launch = _kernel(plan, "reduce_runs", rows, loaded, staged, op.accumulators)
    launch(source=_heads(keys), op=op, values=source, keys_out=firsts.bits, totals=op.writing(totals), end=sink)


def reduce_runs_on_host(op: Operator, keys: Columns, values: Columns, taken: Sequence[Any]) -> list[Columns]:
    host, bounds = op.on_host(taken), run_bounds(keys)
    totals = host.reduce(host.lift(values), bounds, with_init=False)
    return [tuple(column[bounds[:-1]] for column in keys), host.finish(totals)]


def _scan_by_key(plan: Plan, keys: Table, values: Table, *taken: Any) -> HostVersion:
    exclusive: bool = taken[-1]
    rows, op = plan.rows(keys.require(), values.require_rows()), Operator(plan, values, taken)
    result = plan.result(totals_form(op, values), rows, over_any=[values])
    values = plan.readable(values, rows, in_tiles=True)
    if values.shape[1:]:
        chunks = Chunks(Length(1), rows, leading_axis.row_width(values, rows), plan.scratch(np.int32, rows.capacity))
        plan_number_runs(plan, rows, keys, chunks.owners)
        leading_axis.plan_scan(plan, chunks, op, values, result, exclusive)
    else:
        plan_from_heads(plan, rows, 1, op, values, result, _heads(keys), exclusive, keys.dtypes)
    return lambda note, keys, values, *taken: [scan_on_host(op, op.on_host(taken), values, run_bounds(keys), exclusive)]


def _encode(plan: Plan, values: Table, asked: Any) -> HostVersion:
    rows = values.require().length
    dtype = index_dtype(plan, asked, rows.capacity, part=1)
    sink, (firsts, lengths) = plan.dynamic_result(rows.capacity, values.form, Form.of(dtype), over=[values])
    plan_encode_runs(plan, rows, values, firsts, lengths, sink)

    def on_host(note: Note, keys: Columns) -> list[Columns]:
        bounds = run_bounds(keys)
        return [tuple(column[bounds[:-1]] for column in keys), (np.diff(bounds).astype(dtype),)]

    return on_host


def plan_encode_runs(
    plan: Plan, rows: Length, keys: Table, firsts: Table, lengths: Table | None, sink: Argument
) -> None:
    launch = _kernel(plan, "encode_runs", rows, keys.dtypes, (*keys.dtypes, _PLACE), [count_dtype(rows.capacity + 1)])
    launch(source=_heads(keys), keys_out=firsts.bits, lengths=lengths.bits if lengths else _NO_COLUMNS, end=sink)


def plan_number_runs(
    plan: Plan,
    rows: Length,
    keys: Table,
    numbers: Column | None,
    firsts: Table | None = None,
    order: Column | None = None,
) -> None:
    """Write each row's run to `numbers`, and each run's first row to `firsts`. `order` has where the rows came from."""
    items = min(STAGED_BYTES // (keys.row_bytes + 8), MAX_ITEMS)
    tiling = Tiling.fitting(THREADS, MIN_BLOCKS_PER_SM, items, 16 // max(4, *(x.itemsize for x in keys.dtypes)))
    launch = single_pass(plan, "runs.cuh", "number_runs", tiling, rows, [count_dtype(rows.capacity)])
    first, capacity = (firsts.columns[0].bits, firsts.length.capacity) if firsts else (None, 0)
    targets = {"numbers": or_null(numbers and numbers.flat.bits), "firsts": or_null(first)}
    launch(rows=rows, source=_heads(keys), order=or_null(order), **targets, capacity=capacity)


def _heads(keys: Table) -> Argument:
    return struct("key_heads<{keys}, {order}>", keys=keys.bits, order=row_order(keys.dtypes))


def _kernel(
    plan: Plan, function: str, rows: Length, loaded: Sequence[DType], staged: Sequence[DType], total: Sequence[DType]
) -> Callable[..., None]:
    """A kernel of runs.cuh, which has one more item than there are rows."""
    has_room = plan.shared_bytes > MIN_BLOCKS_PER_SM * LONG_THREADS * LONG_STAGED_BYTES
    is_long = has_room and rows.capacity > LONG_ROWS_PER_SM * plan.multiprocessors
    threads, room, pack = (LONG_THREADS, LONG_STAGED_BYTES, 32) if is_long else (THREADS, STAGED_BYTES, 16)
    items = room // max(sum(dtype.itemsize for dtype in dtypes) for dtypes in (loaded, staged))
    width = min(pack // max(dtype.itemsize for dtype in loaded), 16)
    tiling = Tiling.fitting(threads if items else 32, MIN_BLOCKS_PER_SM, min(items, MAX_ITEMS), width)
    extent = Length(rows.capacity + 1, rows.counts)
    carried = [count_dtype(extent.capacity), *total]
    return functools.partial(single_pass(plan, "runs.cuh", function, tiling, extent, carried), rows=rows)


def run_bounds(keys: Columns) -> NDArray[np.int64]:
    is_bound = np.ones(len(keys[0]) + 1, bool)
    is_bound[1:-1] = np.any([np.diff(host_radix_keys(column)) != 0 for column in keys], axis=0)
    return np.flatnonzero(is_bound)
