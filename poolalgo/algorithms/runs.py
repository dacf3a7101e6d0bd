"""Algorithms over runs of equal keys. Keys are equal when they sort as equal: all NaNs are, and so are both zeros."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.operators import Operator, take_operator
from poolalgo.algorithms.ordering import host_radix_keys, row_order
from poolalgo.algorithms.scan import MAX_ITEMS, plan_from_heads, scan_on_host
from poolalgo.algorithms.sort import plan_sort
from poolalgo.algorithms.tiles import Tiling, count_dtype, single_pass
from poolalgo.arrays.checks import flag
from poolalgo.arrays.vector import ArrayCall, Vector
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.planning.operands import Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
MIN_BLOCKS_PER_SM = 4
STAGED_BYTES = 128  # For each thread, in shared memory.
AHEAD = 256  # A block prefetches the tile this much later: about half of those that a large GPU runs at once.

_PLACE = np.dtype(np.uint16)
_NO_COLUMNS = Argument("columns<>")


def reduce_by_key(
    keys: Any, values: Any, op: Any = "sum", *, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """Vectors `(keys, totals)`, with a row for each run of consecutive equal keys."""
    call = ArrayCall("reduce_by_key", stream)
    call.table("keys", keys)
    dtypes = call.table("values", values, COMPUTED)
    parts = tuple(out) if isinstance(out.dtype if isinstance(out, Vector) else out, tuple) else ()
    totals = parts[1] if len(parts) == 2 else None
    choice = take_operator(call, values, dtypes, op, None, dtype, totals, needs_init=False)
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
    call = ArrayCall("scan_by_key", stream)
    call.table("keys", keys)
    dtypes = call.table("values", values, COMPUTED)
    choice = take_operator(call, values, dtypes, op, init, dtype, out, needs_init=exclusive)
    return call.run(_scan_by_key, out, choice, exclusive)


def run_length_encode(values: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """Vectors `(values, counts)`, with a row for each run of consecutive equal values."""
    call = ArrayCall("run_length_encode", stream)
    call.table("values", values)
    return call.run(_encode, out, True, dtype, parts=2)


def unique(values: Any, *, return_counts: bool = False, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """A Vector of the distinct values in ascending order; with `return_counts`, Vectors `(values, counts)`."""
    counted = flag("unique: return_counts", return_counts)
    if dtype is not None and not counted:
        raise ArgumentError("unique: dtype is the type of the counts: pass return_counts=True, or leave dtype out")
    call = ArrayCall("unique", stream)
    call.table("values", values)
    return call.run(_unique, out, counted, dtype, parts=1 + counted)


def _reduce_by_key(plan: Plan, keys: Table, values: Table, *taken: Any) -> HostVersion:
    rows = plan.rows(keys.require(), values.require())
    op = Operator(plan, values, taken, part=1)
    form = Form.of(*op.dtypes, is_tuple=values.is_tuple)
    sink, (firsts, totals) = plan.dynamic_result(rows.capacity, keys.form, form, over=[keys, values])
    source, dtypes = op.tile_input(plan, values, rows)
    loaded, staged = keys.dtypes + dtypes, keys.dtypes + op.accumulators
    launch = _kernel(plan, "reduce_runs", rows, loaded, staged, op.accumulators)
    launch(source=_heads(keys), op=op, values=source, keys_out=firsts.bits, totals=op.writing(totals), end=sink)

    def on_host(note: Note, keys: Columns, values: Columns, *taken: Any) -> list[Columns]:
        host, bounds = op.on_host(taken), _run_bounds(keys)
        totals = host.reduce(host.lift(values), bounds, with_init=False)
        return [tuple(column[bounds[:-1]] for column in keys), host.finish(totals)]

    return on_host


def _scan_by_key(plan: Plan, keys: Table, values: Table, *taken: Any) -> HostVersion:
    exclusive: bool = taken[-1]
    rows = plan.rows(keys.require(), values.require())
    op = Operator(plan, values, taken)
    result = plan.result(Form.of(*op.dtypes, is_tuple=values.is_tuple), rows, over_any=[values])
    plan_from_heads(plan, rows, op, values, result, _heads(keys), exclusive, keys.dtypes)
    return lambda note, keys, values, *taken: [
        scan_on_host(op, op.on_host(taken), values, _run_bounds(keys), exclusive)
    ]


def _encode(plan: Plan, values: Table, counted: bool, asked: Any, keys: Table | None = None) -> HostVersion:
    """The runs of `values`, or of `keys`, which earlier launches made of them."""
    rows, keys = plan.rows(values.require()), keys or values
    dtypes = [index_dtype(plan, asked, rows.capacity, part=1)] if counted else []
    sink, (firsts, *lengths) = plan.dynamic_result(rows.capacity, values.form, *map(Form.of, dtypes), over=[values])
    launch = _kernel(plan, "encode_runs", rows, keys.dtypes, (*keys.dtypes, _PLACE), [count_dtype(rows.capacity + 1)])
    launch(source=_heads(keys), keys_out=firsts.bits, lengths=lengths[0].bits if counted else _NO_COLUMNS, end=sink)

    def on_host(note: Note, keys: Columns) -> list[Columns]:
        bounds = _run_bounds(keys)
        return [tuple(column[bounds[:-1]] for column in keys), *((np.diff(bounds).astype(dtype),) for dtype in dtypes)]

    return on_host


def _unique(plan: Plan, values: Table, counted: bool, asked: Any) -> HostVersion:
    rows = plan.rows(values.require())
    ordered = plan.scratch_table(values.form, rows)
    with plan.scope():
        plan_sort(plan, rows, values, ordered)
    encode = _encode(plan, values, counted, asked, ordered)

    def on_host(note: Note, columns: Columns) -> Sequence[Columns]:
        order = np.lexsort([host_radix_keys(column) for column in reversed(columns)])
        return encode(note, tuple(column[order] for column in columns))

    return on_host


def _heads(keys: Table) -> Argument:
    return struct("key_heads<{keys}, {order}>", keys=keys.bits, order=row_order(keys.dtypes))


def _kernel(
    plan: Plan, function: str, rows: Length, loaded: Sequence[DType], staged: Sequence[DType], total: Sequence[DType]
) -> Callable[..., None]:
    """A kernel of runs.cuh, which has one more item than there are rows."""
    items = STAGED_BYTES // max(sum(dtype.itemsize for dtype in dtypes) for dtypes in (loaded, staged))
    width = 16 // max(dtype.itemsize for dtype in loaded)
    tiling = Tiling.fitting(THREADS if items else 32, MIN_BLOCKS_PER_SM, min(items, MAX_ITEMS), width)
    extent = Length(rows.capacity + 1, rows.counts)
    carried = [count_dtype(extent.capacity), *total]
    return functools.partial(single_pass(plan, "runs.cuh", function, tiling, extent, carried, AHEAD), rows=rows)


def _run_bounds(keys: Columns) -> NDArray[np.int64]:
    is_bound = np.ones(len(keys[0]) + 1, bool)
    is_bound[1:-1] = np.any([np.diff(host_radix_keys(column)) != 0 for column in keys], axis=0)
    return np.flatnonzero(is_bound)
