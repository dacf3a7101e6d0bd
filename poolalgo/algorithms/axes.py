"""`axis=`: an array as lines, which an algorithm takes one by one.

Along one axis, or several neighbouring ones, any array has the shape (outer, length, inner). If `inner` is 1 its lines
are one flat array, or segments of equal width. Otherwise totals and scans go to `leading_axis`, and the rest transpose.
"""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms.segments import Segments
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning import moves
from poolalgo.planning.operands import Form, Length, Table
from poolalgo.planning.plan import Columns, Note, Plan

Axis = int | tuple[int, ...] | None


def take_axis(name: str, axis: Any, *, several: bool = False) -> Axis:
    if axis is None or type(axis) is int:
        return axis
    items = axis if several and isinstance(axis, tuple) else (axis,)
    if not all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items):
        raise ArgumentTypeError(f"{name}: axis is {axis!r:.40}; give an int{', a tuple of them' * several}, or None")
    return tuple(map(operator.index, items))


def axes_of(table: Table, axis: Axis) -> list[int]:
    """Counted from 0, and ascending. The table's columns must have one shape."""
    shape = table.require_one_shape().shape
    given = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    for each in given:
        if not -len(shape) <= each < len(shape):
            raise ArgumentError(f"{table.name} has shape {shape}, which has no axis {each}: change axis, or reshape it")
    axes = sorted({each % len(shape) for each in given})
    if len(axes) < len(given):
        raise ArgumentError(f"axis={axis} names an axis twice")
    return axes


@dataclasses.dataclass(frozen=True)
class Lines:
    """Those along the axes `first` to `stop - 1` of some `rows` of that `shape`, or those between `offsets`."""

    plan: Plan
    shape: Shape
    rows: Length
    first: int
    stop: int
    outer: Length
    length: Length
    inner: int
    offsets: Table | None = None

    @classmethod
    def along(cls, plan: Plan, table: Table, rows: Length, axis: Axis, offsets: Table | None = None) -> "Lines":
        """`axis` is one, or None."""
        axes = axes_of(table, axis)
        if offsets is not None and len(table.shape) != 1:
            raise ArgumentError(f"{table.name} has shape {table.shape}, and segments split only a 1-D array: ravel it")
        lines = cls.of(plan, table.shape, rows, range(axes[0], axes[-1] + 1) if axes else range(0))
        return dataclasses.replace(lines, offsets=offsets)

    @classmethod
    def of(cls, plan: Plan, shape: Shape, rows: Length, axes: range) -> "Lines":
        first, stop = axes.start, axes.stop
        if first == 0:
            outer, length = Length(1), plan.scaled(rows, math.prod(shape[1:stop]))
        else:
            outer, length = plan.scaled(rows, math.prod(shape[1:first])), Length(math.prod(shape[first:stop]))
        return cls(plan, shape, rows, first, stop, outer, length, math.prod(shape[stop:]))

    def segments(self) -> Segments | None:
        """Of `as_items`. None if that is one line."""
        if self.offsets is not None:
            return Segments.between(self.plan, self.rows, self.offsets)
        if self.first == 0 and self.inner == 1:
            return None
        return Segments.of_rows(self.plan, self.plan.scaled(self.outer, self.inner), self.length.capacity)

    # Results

    def result(self, form: Form, **reuse: Any) -> Table:
        """With an item for each of the lines' own. `form` is that of an item, and `reuse` is for `Plan.result`."""
        return self.plan.result(
            self.form(form, self.length.capacity), self.rows if self.first else self.length, **reuse
        )

    def form(self, form: Form, *length: int) -> Form:
        """That of a result whose lines have this length, or with no length one item."""
        shape = (*self.shape[: self.first], *length, *self.shape[self.stop :])
        return form._replace(row_shapes=tuple(shape[1:] + item for item in form.row_shapes))

    def totals(self, form: Form) -> Table:
        """A result with an item for each line."""
        rest = self.shape[self.stop :]
        rows = self.rows if self.first else Length(math.prod(rest[:1]))
        return self.plan.result(self.form(form), rows, is_0d=not (self.first or rest))

    # Line after line

    def item_form(self, table: Table) -> Form:
        return table.form._replace(row_shapes=tuple(column.shape[len(self.shape) :] for column in table))

    def as_items(self, table: Table, padding: Sequence[int] = ()) -> Table:
        """Its items as rows, line after line. In a copy, `padding` fills each line up past a Vector's count."""
        items = self.room_for(table, self.item_form(table), self.length.capacity)
        for index, (column, into) in enumerate(zip(table, items, strict=True) if self.inner != 1 else ()):
            source, bits = column.reshaped(*into.shape), padding[index] if padding else 0
            moves.transpose(self.plan, self.outer, self.length, Length(self.inner), source, into, bits)
        return items

    def room_for(self, result: Table, form: Form, length: int) -> Table:
        """Where to write the items of a result, line after line, before `put_back`."""
        rows = Length(self.outer.capacity * length * self.inner)
        if self.inner != 1:
            return self.plan.scratch_table(form, rows)
        shapes = [(rows.capacity, *item) for item in form.row_shapes]
        return result.with_columns([column.reshaped(*shape) for column, shape in zip(result, shapes, strict=True)])

    def put_back(self, items: Table, result: Table, length: Length | None = None) -> None:
        for column, into in zip(items, result, strict=True) if self.inner != 1 else ():
            moves.transpose(self.plan, self.outer, Length(self.inner), length or self.length, column, into)

    # The same in NumPy

    def host_rows(self, x: NDArray[Any]) -> NDArray[Any]:
        """A row for each line."""
        outer, length, inner = self._host_extents(x.shape)
        item = x.shape[len(self.shape) :]
        return x.reshape(outer, length, inner, *item).swapaxes(1, 2).reshape(outer * inner, length, *item)

    def host_items(self, columns: Columns) -> Columns:
        return tuple(rows.reshape(math.prod(rows.shape[:2]), *rows.shape[2:]) for rows in map(self.host_rows, columns))

    def host_bounds(self, note: Note, shape: Shape, offsets: Columns | None) -> NDArray[np.int64]:
        """Line i is `host_items(...)[bounds[i] : bounds[i + 1]]`."""
        outer, length, inner = self._host_extents(shape)
        return np.arange(outer * inner + 1) * length if offsets is None else Segments.on_host(note, length, offsets)

    def host_put_back(self, items: Columns, shape: Shape, length: int | None = None) -> Columns:
        """The result for an input of that shape."""
        outer, own_length, inner = self._host_extents(shape)
        length = own_length if length is None else length
        whole = *shape[: self.first], length, *shape[self.stop : len(self.shape)]
        turned = [x.reshape(outer, inner, length, *x.shape[1:]).swapaxes(1, 2) for x in items]
        return tuple(x.reshape(*whole, *x.shape[3:]) for x in turned)

    def _host_extents(self, shape: Shape) -> tuple[int, int, int]:
        parts = shape[: self.first], shape[self.first : self.stop], shape[self.stop : len(self.shape)]
        return math.prod(parts[0]), math.prod(parts[1]), math.prod(parts[2])
