"""The public sorts, and their NumPy version."""

from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Axis, Lines, take_axis
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.ordering import host_radix_keys, last_key
from poolalgo.algorithms.sort.tables import plan_sort
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.faults import Fault
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.operands import Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan


def sort(
    keys: Any,
    *,
    axis: int | None = -1,
    descending: bool = False,
    segments: Any = None,
    bits: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The keys in order along `axis`. A tuple of keys sorts by the first, then the second, and so on.

    Every sort is stable, descending ones too; NaN is greatest, and -0.0 equals 0.0. `segments` (offsets) sorts each
    segment on its own. `bits` promises that integer keys lie in 0..2**bits-1.
    """
    call = new_call("sort", stream)
    call.table("keys", keys)
    call.optional_table("segments", segments)
    return call.run(_sort, out, take_axis("sort", axis), descending, bits)


def sort_by_key(
    keys: Any,
    values: Any,
    *,
    axis: int | None = -1,
    descending: bool = False,
    segments: Any = None,
    bits: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`(keys, values)` in the order of the keys. The options are those of `sort`."""
    call = new_call("sort_by_key", stream)
    call.table("keys", keys)
    call.table("values", values)
    call.optional_table("segments", segments)
    return call.run(_sort_by_key, out, take_axis("sort_by_key", axis), descending, bits, parts=2)


def argsort(
    keys: Any,
    *,
    axis: int | None = -1,
    descending: bool = False,
    segments: Any = None,
    bits: int | None = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The indices that sort the keys, counted from the start of each line or segment. The options are `sort`'s."""
    call = new_call("argsort", stream)
    call.table("keys", keys)
    call.optional_table("segments", segments)
    return call.run(_argsort, out, dtype, take_axis("argsort", axis), descending, bits)


class _Sorting:
    """What the three planners share."""

    def __init__(
        self, plan: Plan, keys: Table, rows: Length, offsets: Table | None, axis: Axis, descending: Any, bits: Any
    ) -> None:
        keys.require(ndim=None, kinds="biuf" if bits is None else "iu")
        if descending not in (True, False):
            raise ArgumentTypeError(f"descending={descending!r} is neither True nor False")
        if bits is not None:
            whole_number("bits", bits, most=8 * max(dtype.itemsize for dtype in keys.dtypes))
        self.plan, self.keys, self.lines = plan, keys, Lines.along(plan, keys, rows, axis, offsets)
        self.descending, self.bits = bool(descending), None if bits is None else int(bits)

    def launch(self, keys_out: Table | None, values: Table | None, values_out: Table | None) -> None:
        lines, segments = self.lines, self.lines.segments()
        padding = [last_key(dtype, self.descending, self.bits) for dtype in self.keys.dtypes]
        keys, moved = lines.as_items(self.keys, padding), values and lines.as_items(values)
        targets = self._target(keys_out, keys), self._target(values_out, moved)
        options: dict[str, Any] = {"descending": self.descending, "bits": self.bits, "segments": segments}
        rows = segments.rows if segments else lines.length
        plan_sort(self.plan, rows, keys, targets[0], moved, targets[1], **options)
        for target, result in zip(targets, (keys_out, values_out), strict=True):
            if target and result:
                lines.put_back(target, result)

    def _target(self, result: Table | None, items: Table | None) -> Table | None:
        """A transposed copy is sorted in place."""
        if result is None or (items and self.lines.inner != 1):
            return result and items
        return self.lines.room_for(result, items.form if items else Form.of(*result.dtypes), self.lines.length.capacity)

    def host_order(self, note: Note, keys: Columns, offsets: Columns | None) -> tuple[Any, Any]:
        """For each of the result's items, line after line: where it comes from, and where its line starts."""
        bounds, keys = self.lines.host_bounds(note, keys[0].shape, offsets), self.lines.host_items(keys)
        for column in keys if self.bits is not None else ():
            if (needed := int(column.view(f"u{column.itemsize}").max(initial=0)).bit_length()) > (self.bits or 0):
                note(Fault.BITS, needed, self.bits)
        starts = np.arange(keys[0].size)  # An item outside the segments is one by itself.
        starts[bounds[0] : bounds[-1]] = np.repeat(bounds[:-1], np.diff(bounds))
        return np.lexsort([*(host_radix_keys(column, self.descending) for column in reversed(keys)), starts]), starts

    def host_take(self, columns: Columns, order: Any) -> Columns:
        return self.lines.host_put_back(tuple(x[order] for x in self.lines.host_items(columns)), columns[0].shape)


def _sort(plan: Plan, keys: Table, offsets: Table | None, *options: Any) -> HostVersion:
    sorting = _Sorting(plan, keys, keys.length, offsets, *options)
    sorting.launch(sorting.lines.result(sorting.lines.item_form(keys), over=keys), None, None)
    return lambda note, keys, offsets: [sorting.host_take(keys, sorting.host_order(note, keys, offsets)[0])]


def _sort_by_key(plan: Plan, keys: Table, values: Table, offsets: Table | None, *options: Any) -> HostVersion:
    sorting = _Sorting(plan, keys, plan.rows(keys.require_rows(), values.require_rows()), offsets, *options)
    for column in values:
        if column.shape[1 : len(keys.shape)] != keys.shape[1:]:
            raise ArgumentError(f"keys has shape {keys.shape} and values {column.shape}: make them match")
    keys_out, values_out = (sorting.lines.result(sorting.lines.item_form(x), over=x) for x in (keys, values))
    sorting.launch(keys_out, values, values_out)

    def on_host(note: Note, keys: Columns, values: Columns, offsets: Columns | None) -> Any:
        order, _ = sorting.host_order(note, keys, offsets)
        return [sorting.host_take(keys, order), sorting.host_take(values, order)]

    return on_host


def _argsort(plan: Plan, keys: Table, offsets: Table | None, asked: Any, *options: Any) -> HostVersion:
    sorting = _Sorting(plan, keys, keys.length, offsets, *options)
    dtype = index_dtype(plan, asked, sorting.lines.length.capacity - 1)
    sorting.launch(None, None, sorting.lines.result(Form.of(dtype)))

    def on_host(note: Note, keys: Columns, offsets: Columns | None) -> Any:
        order, starts = sorting.host_order(note, keys, offsets)
        return [sorting.lines.host_put_back(((order - starts).astype(dtype),), keys[0].shape)]

    return on_host
