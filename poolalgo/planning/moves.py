"""Launches that need no algorithm: copies, fills, conversions, and storing computed columns."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed
from poolalgo.planning.launches import Launches
from poolalgo.planning.operands import WORD_SIZES, Column, Length, Scalar, Table

THREADS = 256
UNLOADED_TURNS = 8
MAX_AXES = 8
TILE_BYTES = 16384  # What a block transposes at once.
MIN_TILED_ITEMS = 256  # Of each of many matrices.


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
    numbers = {"extent": source.shape, "source": source.byte_strides, "target": target.byte_strides}
    padded: dict[str, Any] = {name: [*each, *[0] * MAX_AXES][:MAX_AXES] for name, each in numbers.items()}
    axes = struct("strided_axes", item_bytes=source.dtype.itemsize, rank=max(len(source.shape), 1), **padded)
    launch = _kernel(plan, "copy_strided", rows.capacity * math.prod(source.row_shape), 1)
    launch(rows=rows, axes=axes, source=source.raw, target=target.raw, place=place)


def move_table(plan: Launches, rows: Length, source: Table, target: Table) -> None:
    for column, into in zip(source, target, strict=True):
        move(plan, rows, column, into)


def transpose(
    plan: Launches, count: Length, rows: Length, columns: Length, source: Column, target: Column, padding: int = 0
) -> None:
    """Of `count` matrices, whose items are the rows of `source`. A row past the count has the bits `padding`."""
    height, width, size = rows.capacity, columns.capacity, source.row_bytes
    word = np.dtype(f"u{math.gcd(source.dtype.itemsize, 8) if size not in WORD_SIZES else size}")
    if not source.size:
        return
    if count.capacity > 1 and height * width < MIN_TILED_ITEMS:
        shape = count.capacity, int(width), int(height), size // word.itemsize
        strides = int(height * width * size), size, int(width * size), word.itemsize
        return move(plan, count, Column(word, shape, source.address, strides), Column(word, shape, target.address))
    log_tile = (TILE_BYTES // max(word.itemsize, 4)).bit_length() - 1
    log_width = min(max(width - 1, 1).bit_length(), max(log_tile - max(height - 1, 1).bit_length(), 5))
    tiles = count.capacity * -(-width >> log_width) * -(-height >> log_tile - log_width)
    launch = plan.kernel("transpose.cuh", "transpose", tiles * (size // word.itemsize), THREADS, [THREADS, log_tile], 4)
    sides = {"source": Column(word, (), source.address), "target": Column(word, (), target.address)}
    shapes: dict[str, Any] = {"count": count, "rows": rows, "columns": columns, "item_words": size // word.itemsize}
    launch(**shapes, log_width=log_width, padding=padding, **sides)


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


def commit(plan: Launches, rows: Length, sink: Argument, factor: int = 1) -> None:
    plan.kernel("move.cuh", "commit_product", 1, 1)(rows=rows, factor=factor, to=sink)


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
