"""Launches that only move bytes: copies, fills and conversions."""

import math
from typing import TYPE_CHECKING

from poolalgo.backends.dtypes import DType
from poolalgo.errors import ArgumentError
from poolalgo.planning.arguments import Argument
from poolalgo.planning.layouts import contiguous_strides
from poolalgo.planning.operands import Column, Length, Table

if TYPE_CHECKING:
    from poolalgo.planning.launches import Launches

THREADS = 256
MAX_AXES = 8


def move(plan: "Launches", rows: Length, source: Column, target: Column, after: Length | None = None) -> None:
    """Copy rows between columns of any strides; to the rows past `after`, if given, as far as they fit."""
    if not (source.size and target.size) or (after is None and _is_same(source, target)):
        return
    place = Argument("placement", (*(after or Length(0)).argument.words, target.capacity))
    if source.strides is None and target.strides is None:
        grid = plan.grid(rows.capacity * source.row_bytes, THREADS * 64, 32)
        plan.launch(
            "move.cuh", "copy_rows", rows, source.row_bytes, source.raw, target.raw, place, grid=grid, threads=THREADS
        )
        return
    if len(source.shape) > MAX_AXES:
        raise ArgumentError(f"a strided array has {len(source.shape)} axes, and the most is {MAX_AXES}: reshape it")
    words = [source.dtype.itemsize, max(len(source.shape), 1)]
    for numbers in (source.shape, _strides(source), _strides(target)):
        words += [number % 2**64 for number in numbers] + [0] * (MAX_AXES - len(numbers))
    grid = plan.grid(rows.capacity * math.prod(source.row_shape), THREADS, 32)
    axes = Argument("strided_axes", tuple(words))
    plan.launch("move.cuh", "copy_strided", rows, axes, source.raw, target.raw, place, grid=grid, threads=THREADS)


def move_table(plan: "Launches", rows: Length, source: Table, target: Table) -> None:
    for column, into in zip(source, target, strict=True):
        move(plan, rows, column, into)


def take(plan: "Launches", rows: Length, source: Table, indices: Column, target: Table) -> None:
    """Row i of `target` becomes row `indices[i]` of `source`. Rows may have any width; the indices must be valid."""
    for column, into in zip(source, target, strict=True):
        grid = plan.grid(rows.capacity * -(-column.row_bytes // 16), THREADS * 4, 16 if rows.counts else None)
        arguments = rows, column.row_bytes, column.raw, indices.bits, into.raw
        plan.launch("move.cuh", "take_rows", *arguments, grid=grid, threads=THREADS)


def convert(plan: "Launches", rows: Length, source: Column, target: Column) -> None:
    """Copy rows between contiguous columns of two number types."""
    width = math.prod(source.row_shape)
    grid = plan.grid(rows.capacity * width, THREADS * 4, 32)
    plan.launch("move.cuh", "convert", rows, width, source, target, grid=grid, threads=THREADS)


def converted(plan: "Launches", rows: Length, column: Column, dtype: DType) -> Column:
    """The column itself if it has that dtype, or else a copy in scratch."""
    if column.dtype == dtype:
        return column
    copy = plan.scratch(dtype, (rows.capacity, *column.row_shape))
    convert(plan, rows, column, copy)
    return copy


def clear(plan: "Launches", column: Column) -> None:
    """Set all bytes of a contiguous column to zero."""
    size = column.size * column.dtype.itemsize
    plan.launch("move.cuh", "clear_bytes", size, column.raw, grid=plan.grid(size, THREADS * 64, 32), threads=THREADS)


def _is_same(source: Column, target: Column) -> bool:
    return source.address == target.address and source.strides == target.strides


def _strides(column: Column) -> tuple[int, ...]:
    return column.strides or contiguous_strides(column.shape, column.dtype.itemsize)
