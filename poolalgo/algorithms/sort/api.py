"""The public sorts, and their NumPy version."""

from typing import Any

import numpy as np

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.ordering import host_radix_keys
from poolalgo.algorithms.segments import Segments, find_segments
from poolalgo.algorithms.sort.tables import plan_sort
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import ArrayCall
from poolalgo.backends.faults import Fault
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.operands import Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan


def sort(
    keys: Any,
    *,
    descending: bool = False,
    segments: Any = None,
    bits: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The keys in order. A tuple of keys sorts by the first, then the second, and so on.

    Every sort is stable, descending ones too; NaN is greatest, and -0.0 equals 0.0. `segments` (offsets) or a 2-D
    array (one segment a row) sorts each segment on its own. `bits` promises that integer keys lie in 0..2**bits-1.
    """
    call = ArrayCall("sort", stream)
    call.table("keys", keys)
    call.optional_table("segments", segments)
    return call.run(_sort, out, descending, bits)


def sort_by_key(
    keys: Any,
    values: Any,
    *,
    descending: bool = False,
    segments: Any = None,
    bits: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`(keys, values)` in the order of the keys. The options are those of `sort`."""
    call = ArrayCall("sort_by_key", stream)
    call.table("keys", keys)
    call.table("values", values)
    call.optional_table("segments", segments)
    return call.run(_sort_by_key, out, descending, bits, parts=2)


def argsort(
    keys: Any,
    *,
    descending: bool = False,
    segments: Any = None,
    bits: int | None = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The indices that sort the keys, counted from the start of each segment. The options are those of `sort`."""
    call = ArrayCall("argsort", stream)
    call.table("keys", keys)
    call.optional_table("segments", segments)
    return call.run(_argsort, out, dtype, descending, bits)


class _Sorting:
    """What the three planners share."""

    def __init__(
        self, plan: Plan, keys: Table, rows: Length, offsets: Table | None, descending: Any, bits: Any
    ) -> None:
        keys.require(ndim=(1, 2))
        if descending not in (True, False):
            raise ArgumentTypeError(f"descending={descending!r} is neither True nor False")
        if bits is not None:
            keys.require(ndim=(1, 2), kinds="iu")
            whole_number("bits", bits, most=8 * max(dtype.itemsize for dtype in keys.dtypes))
        self.plan, self.keys, self.rows = plan, keys, rows
        self.descending, self.bits = bool(descending), None if bits is None else int(bits)
        self.segments: Segments | None = find_segments(plan, keys, offsets, rows)
        self.axes = len(keys.columns[0].shape)

    def launch(self, keys_out: Table | None, values: Table | None, values_out: Table | None) -> None:
        tables: Any = [table and self._as_items(table) for table in (self.keys, keys_out, values, values_out)]
        plan_sort(self.plan, self.rows, *tables, descending=self.descending, segments=self.segments, bits=self.bits)

    def _as_items(self, table: Table) -> Table:
        return table if self.axes == 1 else table.with_columns([column.with_axes_joined for column in table])

    def host_order(self, note: Note, keys: Columns, offsets: Columns | None) -> tuple[Any, Any]:
        """For each place of the flat result, the position that it comes from, and where its segment starts."""
        for column in keys if self.bits is not None else ():
            if (needed := int(column.view(f"u{column.itemsize}").max(initial=0)).bit_length()) > (self.bits or 0):
                note(Fault.BITS, needed, self.bits)
        radix_keys = [host_radix_keys(column.ravel(), self.descending) for column in reversed(keys)]
        if self.segments is None:
            return np.lexsort(radix_keys), 0
        bounds = self.segments.on_host(note, keys, offsets)
        starts = np.arange(keys[0].size)  # An item outside the segments is one by itself.
        starts[bounds[0] : bounds[-1]] = np.repeat(bounds[:-1], np.diff(bounds))
        return np.lexsort([*radix_keys, starts]), starts

    def host_take(self, columns: Columns, order: Any) -> Columns:
        return tuple(x.reshape(len(order), *x.shape[self.axes :])[order].reshape(x.shape) for x in columns)


def _sort(plan: Plan, keys: Table, offsets: Table | None, *options: Any) -> HostVersion:
    sorting = _Sorting(plan, keys, keys.length, offsets, *options)
    sorting.launch(plan.result(keys.form, keys.length, over=keys), None, None)
    return lambda note, keys, offsets: [sorting.host_take(keys, sorting.host_order(note, keys, offsets)[0])]


def _sort_by_key(plan: Plan, keys: Table, values: Table, offsets: Table | None, *options: Any) -> HostVersion:
    rows = plan.rows(keys, values.require_rows())
    sorting = _Sorting(plan, keys, rows, offsets, *options)
    width = keys.columns[0].row_shape
    for column in values:
        if column.row_shape[: len(width)] != width:
            raise ArgumentError(f"keys has shape {keys.columns[0].shape} and values {column.shape}: make them match")
    sorting.launch(plan.result(keys.form, rows, over=keys), values, plan.result(values.form, rows, over=values))

    def on_host(note: Note, keys: Columns, values: Columns, offsets: Columns | None) -> Any:
        order, _ = sorting.host_order(note, keys, offsets)
        return [sorting.host_take(keys, order), sorting.host_take(values, order)]

    return on_host


def _argsort(plan: Plan, keys: Table, offsets: Table | None, asked: Any, *options: Any) -> HostVersion:
    sorting = _Sorting(plan, keys, keys.length, offsets, *options)
    row_shape = keys.columns[0].row_shape
    dtype = index_dtype(plan, asked, (row_shape or [keys.length.capacity])[0] - 1)
    sorting.launch(None, None, plan.result(Form.of(dtype, row_shape=row_shape), keys.length))

    def on_host(note: Note, keys: Columns, offsets: Columns | None) -> Any:
        order, starts = sorting.host_order(note, keys, offsets)
        return [((order - starts).astype(dtype).reshape(keys[0].shape),)]

    return on_host
