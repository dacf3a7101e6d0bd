"""Gather and scatter within each line of an array."""

import math
from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Axis, axes_of, take_axis
from poolalgo.algorithms.indexing import Indices, check_values, plan_scatter, take_values
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import struct
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.planning import moves
from poolalgo.planning.operands import Length, Table, broadcast_row_shape
from poolalgo.planning.places import places, steps_within
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan


def take_along_axis(x: Any, indices: Any, axis: int | None = -1, *, out: Any = None, stream: Any = None) -> Any:
    """From each line of `x` along `axis`, the items at its `indices`. One out of range is a fault, and gives zero."""
    call = new_call("take_along_axis", stream)
    call.table("x", x)
    call.table("indices", indices, COMPUTED)
    return call.run(_take, out, take_axis(call.name, axis))


def put_along_axis(
    x: Any, indices: Any, values: Any, axis: int | None = -1, *, out: Any = None, stream: Any = None
) -> Any:
    """Write `values`, which broadcast to the indices, into each line of `x`; or into a copy in `out`. Returns that.

    Among equal indices any one wins. One out of range is a fault, and is skipped.
    """
    call = new_call("put_along_axis", stream)
    columns = len(call.table("x", x))
    call.table("indices", indices, COMPUTED)
    take_values(call, values, columns)
    return call.run(_put, x if out is None else out, take_axis(call.name, axis))


class _Along:
    """Indices into the lines of `x`. Along its other axes the two broadcast, to `shape`, which has `rows`."""

    def __init__(self, plan: Plan, x: Table, indices: Table, axis: Axis, values: Table | None = None) -> None:
        given = indices.single(ndim=(1 if axis is None else len(x.require_one_shape().shape),), kinds="iu")
        at, own = (0, (math.prod(x.require_one_shape().shape),)) if axis is None else (axes_of(x, axis)[0], x.shape)
        self._is_flat, self._axis = axis is None, at
        others = [(*shape[:at], 1, *shape[at + 1 :]) for shape in (own, given.shape)]
        try:
            common = 1, *broadcast_row_shape("", others)
        except ArgumentError:
            raise ArgumentError(
                f"x has shape {own} and indices {given.shape}: their other axes must broadcast"
            ) from None

        matched = plan.row_tables(x, indices) if at else [indices]
        self._has_rows = [table in matched for table in (x, indices)]
        if values and len(values.shape) == len(own) and (values.length.counts or values.shape[0] != 1):
            matched.append(values)
        self._has_rows.append(values in matched)
        plan.tables["the lines of x"] = plan.tables[x.name]  # So that the host version still gets all of x.
        self.rows = plan.rows(*("the lines of x" if table is x else table for table in matched))
        row_shape = [given.shape[at] if each == at else common[each] for each in range(1, len(own))]
        self.shape = self.rows.capacity, *row_shape

        steps = list(steps_within(own, (*self.shape[:at], own[at], *self.shape[at + 1 :])))
        step, steps[at] = steps[at], 0
        lines = struct("along_axis<{starts}>", starts=places(self.shape, tuple(steps)), step=step)
        limit = Length(own[at]) if at else plan.scaled(x.length, math.prod(x.shape[1:]) if self._is_flat else 1)
        (column,) = plan.broadcast(Table("indices", (given,), self.rows), self.shape)
        self.indices = Indices(plan, self.rows, column, limit, lines)

    def on_host(self, note: Note, x: Any, indices: Any, values: Any = None) -> tuple[Any, Any]:
        """Which indices are valid, and the flat positions in `x` of those."""
        own, at = (x.size,) if self._is_flat else x.shape, self._axis
        rows = min(len(each) for each, has_rows in zip((x, indices, values), self._has_rows, strict=True) if has_rows)
        shape = rows, *self.shape[1:]
        indices = np.broadcast_to(indices[:rows] if self._has_rows[1] else indices, shape)
        valid = (indices >= -own[at]) & (indices < own[at])
        if not valid.all():
            note(Fault.INDEX, indices[~valid][0], own[at])
        where = [*np.nonzero(valid)]
        where[at] = indices[valid].astype(np.int64)
        return valid, np.ravel_multi_index(where, own, "wrap") if valid.any() else where[at]


def _take(plan: Plan, x: Table, indices: Table, axis: Axis) -> HostVersion:
    along = _Along(plan, x, indices, axis)
    result = plan.result(x.form._replace(row_shapes=(along.shape[1:],) * len(x.columns)), along.rows)
    along.indices.move("gather", x.flat, result.flat)

    def on_host(note: Note, x: Columns, indices: Columns) -> list[Columns]:
        valid, positions = along.on_host(note, x[0], indices[0])
        taken = tuple(np.zeros(valid.shape, column.dtype) for column in x)
        for column, into in zip(x, taken, strict=True):
            into[valid] = column.ravel()[positions]
        return [taken]

    return on_host


def _put(plan: Plan, x: Table, indices: Table, *operands: Any) -> HostVersion:
    values, axis = operands[:-1], operands[-1]
    check_values(values, x)
    table = values[0].require_one_shape() if isinstance(values[0], Table) else None
    along = _Along(plan, x, indices, axis, table)
    result = plan.result(x.form, x.length, over=x, is_0d=not x.shape)
    moves.move_table(plan, x.length, x, result)
    if table:
        shape = along.shape
        if len(table.shape) > len(shape) or broadcast_row_shape("values", [shape, table.shape]) != shape[1:]:
            raise ArgumentError(f"values has shape {table.shape}, and must broadcast to that of the indices, {shape}")
        plan.row_tables(indices, table)  # It refuses a Vector of fewer axes.
        table = plan.readable(plan.broadcast(Table("values", table.columns, along.rows), shape), along.rows)
        values = (plan.flattened(table, along.rows),)
    plan_scatter(plan, values[0].length if table else along.rows, along.indices, values, result.flat)

    def on_host(note: Note, x: Columns, indices: Columns, *values: Any) -> list[Columns]:
        sources = values[0] if table else values
        valid, positions = along.on_host(note, x[0], indices[0], sources[0])
        columns = tuple(column.copy() for column in x)
        for column, source in zip(columns, sources, strict=True):
            column.reshape(-1)[positions] = np.broadcast_to(source, valid.shape)[valid]
        return [columns]

    return on_host
