"""Launches that need no algorithm: copies, fills, conversions, and storing computed columns."""

import math
from collections.abc import Callable
from typing import Any

from poolalgo.backends.declarations import struct
from poolalgo.backends.dtypes import DType
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed
from poolalgo.planning.launches import Launches
from poolalgo.planning.layouts import contiguous_strides
from poolalgo.planning.operands import Column, Length, Scalar, Table

THREADS = 256
UNLOADED_TURNS = 8
MAX_AXES = 8


def move(plan: Launches, rows: Length, source: Column, target: Column, after: Length | None = None) -> None:
    """Copy rows between columns of any strides; to the rows past `after`, if given, as far as they fit."""
    if not (source.size and target.size) or (after is None and _is_same(source, target)):
        return
    place = struct("placement", skipped=after or Length(0), capacity=target.capacity)
    if source.strides is None and target.strides is None:
        launch = _kernel(plan, "copy_rows", rows.capacity * source.row_bytes, 64)
        return launch(rows=rows, row_bytes=source.row_bytes, source=source.raw, target=target.raw, place=place)
    if len(source.shape) > MAX_AXES:
        raise ArgumentError(f"a strided array has {len(source.shape)} axes, and the most is {MAX_AXES}: reshape it")
    numbers = {"extent": source.shape, "source": _strides(source), "target": _strides(target)}
    padded: dict[str, Any] = {name: [*each, *[0] * MAX_AXES][:MAX_AXES] for name, each in numbers.items()}
    axes = struct("strided_axes", item_bytes=source.dtype.itemsize, rank=max(len(source.shape), 1), **padded)
    launch = _kernel(plan, "copy_strided", rows.capacity * math.prod(source.row_shape), 1)
    launch(rows=rows, axes=axes, source=source.raw, target=target.raw, place=place)


def move_table(plan: Launches, rows: Length, source: Table, target: Table) -> None:
    for column, into in zip(source, target, strict=True):
        move(plan, rows, column, into)


def take(plan: Launches, rows: Length, source: Table, indices: Column, target: Table) -> None:
    """Row i of `target` becomes row `indices[i]` of `source`. Rows may have any width; the indices must be valid."""
    for column, into in zip(source, target, strict=True):
        grid = plan.grid(rows.capacity * -(-column.row_bytes // 16), THREADS * 4, 16 if rows.counts else None)
        launch = plan.kernel("move.cuh", "take_rows", grid, THREADS)
        launch(rows=rows, row_bytes=column.row_bytes, source=column.raw, indices=indices.bits, target=into.raw)


def store(plan: Launches, rows: Length, source: Table, target: Table, after: Length | None = None) -> None:
    """Convert rows of numbers, contiguous or computed and of one shape, in one launch. `after` is as in `move`."""
    shape, widest = source.columns[0].shape, max(x.itemsize for x in computed.loaded_dtypes(source) + target.dtypes)
    width, items = math.prod(shape[1:]), 1 if computed.is_costly(source) or not shape else max(16 // widest, 4)
    grid = plan.grid(rows.capacity * width, THREADS * items, 16 if rows.counts else None)
    if not computed.loaded(source):  # With no loads to overlap, a thread may as well spread its set-up over more rows.
        grid = max(grid // UNLOADED_TURNS, min(grid, 8 * plan.multiprocessors))
    threads = THREADS if shape or after else 1
    arguments: dict[str, Any] = {"rows": rows, "width": width, "input": computed.reader(source, is_inlined=True)}
    if after is None:
        plan.kernel("transform.cuh", "transform", grid, threads, [items], takes_any_grid=True)(**arguments, out=target)
    else:
        launch = plan.kernel("transform.cuh", "transform_to_end", grid, threads, [items], takes_any_grid=True)
        launch(**arguments, out=target, place=struct("placement", skipped=after, capacity=target.columns[0].capacity))


def convert(plan: Launches, rows: Length, source: Column, target: Column) -> None:
    store(plan, rows, Table("source", (source,), rows), Table("target", (target,), rows))


def converted(plan: Launches, rows: Length, column: Column, dtype: DType) -> Column:
    """The column itself if it has that dtype, or else a copy in scratch."""
    if column.dtype == dtype:
        return column
    copy = plan.scratch(dtype, (rows.capacity, *column.row_shape))
    convert(plan, rows, column, copy)
    return copy


def signs(plan: Launches, rows: Length, column: Column) -> Column:
    """In scratch, a byte for each item of a contiguous column: 0 if it is negative, and else 1."""
    width, marks = math.prod(column.row_shape), plan.scratch("u1", (rows.capacity, *column.row_shape))
    _kernel(plan, "mark_signs", rows.capacity * width, 4)(rows=rows, width=width, source=column, target=marks)
    return marks


def clear(plan: Launches, column: Column) -> None:
    """Set all bytes of a contiguous column to zero."""
    size = column.size * column.dtype.itemsize
    _kernel(plan, "clear_bytes", size, 64)(bytes=size, target=column.raw)


def fill(plan: Launches, rows: Length, target: Column, value: Scalar) -> None:
    """Write each item of a contiguous column's rows."""
    width = math.prod(target.row_shape)
    launch = _kernel(plan, "fill", rows.capacity * width, 4) if target.shape else plan.kernel("move.cuh", "fill", 1, 1)
    launch(rows=rows, width=width, target=target, value=value)


def count_up(plan: Launches, target: Column, first: Scalar, step: Scalar) -> None:
    _kernel(plan, "count_up", target.size, 4)(rows=Length(target.size), target=target, first=first, step=step)


def _kernel(plan: Launches, function: str, items: int, per_thread: int) -> Callable[..., None]:
    return plan.kernel("move.cuh", function, plan.grid(items, THREADS * per_thread, 32), THREADS, takes_any_grid=True)


def _is_same(source: Column, target: Column) -> bool:
    return source.address == target.address and source.strides == target.strides


def _strides(column: Column) -> tuple[int, ...]:
    return column.strides or contiguous_strides(column.shape, column.dtype.itemsize)
