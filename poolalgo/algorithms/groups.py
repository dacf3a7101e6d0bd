"""Groups of equal keys that come in any order: those of a sort's runs, or of a hash table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms import runs
from poolalgo.algorithms.hashed_groups import Totals, unless_hashed
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.operators import UFUNCS, Choice, Mean, Operator, part_of, take_operator
from poolalgo.algorithms.ordering import host_order
from poolalgo.algorithms.sort import plan_sort
from poolalgo.arrays.checks import flag
from poolalgo.arrays.vector import new_call
from poolalgo.errors import ArgumentError
from poolalgo.planning.operands import Form, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

_OPS = (*UFUNCS, "mean")


def unique(
    values: Any,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """A Vector of the distinct values, ascending; or a tuple of that and what is asked for, in the options' order.

    The index is where each first occurs, and the inverse has each value's position among the distinct ones.
    """
    has_index, has_inverse = flag("unique: return_index", return_index), flag("unique: return_inverse", return_inverse)
    has_counts = flag("unique: return_counts", return_counts)
    parts = 1 + has_index + has_inverse + has_counts
    if dtype is not None and parts == 1:
        raise ArgumentError("unique: dtype is that of counts and indices: pass return_counts=True, or leave it out")
    call = new_call("unique", stream)
    call.table("values", values)
    if not (has_inverse and has_counts):
        return call.run(_unique, out, has_index, has_counts, has_inverse, dtype, parts=parts)
    # The planner takes the inverse last, since the others share one length.
    given = _last_two_swapped(out) if isinstance(out, tuple) else out
    result = call.run(_unique, given, has_index, True, True, dtype, parts=parts)
    return out if result is given else _last_two_swapped(result)


def _last_two_swapped(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return parts[:-2] + parts[:-3:-1]


def group_reduce(
    keys: Any, values: Any, op: Any = "sum", *, dtype: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """Vectors `(keys, totals)`, with a row for each distinct key, ascending.

    `op` is that of `reduce`, or "mean". A function meets a key's values in their order.
    """
    call = new_call("group_reduce", stream)
    call.table("keys", keys)
    dtypes = call.table("values", values)
    choice = take_operator(call, values, dtypes, op, None, dtype, part_of(out, 1), needs_init=False, names=_OPS)
    return call.run(_group_reduce, out, choice, parts=2)


def _unique(plan: Plan, values: Table, has_index: bool, has_counts: bool, has_inverse: bool, asked: Any) -> HostVersion:
    keys = plan.flattened(values.require(ndim=None), values.length)
    most = keys.length.capacity
    largest = [most - 1] * has_index + [most] * has_counts + [most - 1] * has_inverse
    dtypes = [index_dtype(plan, asked, n, part) for part, n in enumerate(largest, 1)]
    forms = keys.form, *map(Form.of, dtypes[: has_index + has_counts])
    sink, (distinct, *found) = plan.dynamic_result(most, *forms, over=[] if has_inverse else [values])
    firsts, counts, numbers = found[0] if has_index else None, found[-1] if has_counts else None, None
    if has_inverse:
        (numbers,) = plan.result(Form.of(dtypes[-1], row_shape=values.shape[1:]), values.length, is_0d=not values.shape)

    totals = _counting(plan, keys, counts) if counts else None
    with unless_hashed(plan, keys, distinct, sink, totals, firsts, numbers) as rows:
        ordered = plan.scratch_table(keys.form, rows)
        order = plan.scratch_table(Form.of(np.uint32), rows) if has_index or has_inverse else None
        plan_sort(plan, rows, keys, ordered, None, order)
        if order:
            runs.plan_number_runs(plan, rows, ordered, numbers, firsts, order.columns[0])
        runs.plan_encode_runs(plan, rows, ordered, distinct, counts, sink)

    def on_host(note: Note, columns: Columns) -> Sequence[Columns]:
        order = host_order(flat := [column.ravel() for column in columns])
        bounds, inverse = runs.run_bounds(tuple(column[order] for column in flat)), np.empty_like(order)
        index, counts = order[bounds[:-1]], np.diff(bounds)
        inverse[order] = np.arange(len(counts)).repeat(counts)
        wanted = [index] * has_index + [counts] * has_counts + [inverse.reshape(columns[0].shape)] * has_inverse
        return [tuple(column[index] for column in flat), *((x.astype(d),) for x, d in zip(wanted, dtypes, strict=True))]

    return on_host


def _counting(plan: Plan, keys: Table, counts: Table) -> Totals:
    ones = plan.mapped(lambda *key: np.uint32(1), keys)
    return Totals(Operator(plan, ones, [Choice("sum", np.dtype(np.uint32))]), ones, counts)


def _group_reduce(plan: Plan, keys: Table, values: Table, *taken: Any) -> HostVersion:
    keys = dataclasses.replace(keys, length=plan.rows(keys.require(), values.require_rows()))
    op = (Mean if taken[-1].name == "mean" else Operator)(plan, values, taken, part=1)
    form = runs.totals_form(op, values)
    has_rows = bool(form.row_shapes[0])  # Those stay where they are, and only their positions are sorted.
    over = [] if has_rows else [keys, values]
    sink, (distinct, totals) = plan.dynamic_result(keys.length.capacity, keys.form, form, over=over)

    with unless_hashed(plan, keys, distinct, sink, Totals(op, values, totals)) as rows:
        ordered = plan.scratch_table(keys.form, rows)
        moved = plan.scratch_table(Form.of(np.uint32) if has_rows else values.form, rows)
        plan_sort(plan, rows, keys, ordered, None if has_rows else values, moved)
        source, order = (values, moved.columns[0]) if has_rows else (moved, None)
        runs.plan_reduce_runs(plan, rows, ordered, op, source, distinct, totals, sink, order)

    def on_host(note: Note, keys: Columns, values: Columns, *taken: Any) -> Sequence[Columns]:
        order = host_order(keys)
        return runs.reduce_runs_on_host(op, tuple(x[order] for x in keys), tuple(x[order] for x in values), taken)

    return on_host
