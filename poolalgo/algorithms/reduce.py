"""Totals and the positions of extremes: of all items, of segments, or along axes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms import leading_axis
from poolalgo.algorithms.axes import Axis, Lines, axes_of, take_axis
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.leading_axis import Chunks
from poolalgo.algorithms.operators import Operator, take_operator
from poolalgo.algorithms.row_segments import plan_row_totals
from poolalgo.algorithms.segments import Segments
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType, c_name, is_float
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning import computed
from poolalgo.planning.operands import Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
THREAD_BYTES = 64  # What a thread loads at once.
MAX_BLOCKS_PER_SM = 4

SEGMENT_THREADS = 128
SEGMENT_BLOCKS_PER_SM = 8
TILES_PER_SM = 128  # A tile is one warp's work.
MIN_TILE_ROUNDS = 2  # A round is one load by each lane.
MAX_TEAM_ROUNDS = 4  # A segment that would take its team of lanes longer goes to the whole warp.
SEGMENT_COST = 4  # What starting a segment costs, in items.


def reduce(
    values: Any,
    op: Any = "sum",
    *,
    axis: int | tuple[int, ...] | None = -1,
    init: Any = None,
    segments: Any = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The totals along `axis`, so one for each row of a 2-D array; or those of `segments` of the first axis.

    `op` is sum, prod, min, max, and, or, xor, or an associative function. `init` goes in front of each total's items;
    a function needs one. A float total has the same bits on every run.
    """
    call = new_call("reduce", stream)
    dtypes = call.table("values", values, COMPUTED)
    call.optional_table("segments", segments)
    choice, axes = take_operator(call, values, dtypes, op, init, dtype, out), take_axis("reduce", axis, several=True)
    return call.run(_reduce if segments is None else _reduce_segments, out, choice, axes)


def argmin(values: Any, *, axis: int | None = -1, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """Along `axis`, the position of the first least item or the first NaN, or -1 if there are no items."""
    call = new_call("argmin", stream)
    call.table("values", values, COMPUTED)
    return call.run(_position, out, True, take_axis("argmin", axis), dtype)


def argmax(values: Any, *, axis: int | None = -1, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """Along `axis`, the position of the first greatest item or the first NaN, or -1 if there are no items."""
    call = new_call("argmax", stream)
    call.table("values", values, COMPUTED)
    return call.run(_position, out, False, take_axis("argmax", axis), dtype)


def _reduce(plan: Plan, values: Table, _: None, *taken: Any) -> HostVersion:
    """Axes that are not neighbours take a stage each, the last first."""
    axes, shape, rows = axes_of(values, taken[-1]), values.shape, values.length
    op = Operator(plan, values, taken)
    runs = [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])]
    final, *earlier = [range(run[0], run[-1] + 1) for run in runs] or [range(len(shape), len(shape))]
    has_items = all(shape[axis] for stage in earlier for axis in stage)
    source = op.reading(values)
    for stage in reversed(earlier):
        lines, shape = Lines.of(plan, shape, rows, stage), shape[: stage.start] + shape[stage.stop :]
        totals = op.writing(plan.scratch_table(lines.form(Form.of(*op.accumulators)), rows))
        if has_items:
            _fold_lines(plan, struct("total_reducer<{op}, false>", op=op), op.accumulators, source, lines, totals)
        source = totals
    lines = Lines.of(plan, shape, rows, final)
    result = lines.totals(Form.of(*op.dtypes, is_tuple=values.is_tuple))
    plan_totals(plan, op, source, lines if has_items else dataclasses.replace(lines, length=Length(0)), result)

    def on_host(note: Note, columns: Columns, _: None, *taken: Any) -> list[Columns]:
        host, kept = op.on_host(taken), [n for axis, n in enumerate(columns[0].shape) if axis not in axes]
        items = host.lift(tuple(np.moveaxis(column, axes, range(-len(axes), 0)).ravel() for column in columns))
        bounds = np.arange(math.prod(kept) + 1) * math.prod(columns[0].shape[axis] for axis in axes)
        return [tuple(column.reshape(kept) for column in host.finish(host.reduce(items, bounds)))]

    return on_host


def plan_totals(plan: Plan, op: Operator, values: Table, lines: Lines, result: Table) -> None:
    """One for each line of `values`, which are as `op` reads them."""
    _fold_lines(plan, struct("total_reducer<{op}>", op=op), op.accumulators, values, lines, op.writing(result))


def _reduce_segments(plan: Plan, values: Table, offsets: Table, *taken: Any) -> HostVersion:
    if taken[-1] != -1 and axes_of(values, taken[-1]) != [0]:
        raise ArgumentError(f"segments split the first axis, and axis is {taken[-1]}: leave it out")
    rows, row_shape = values.length, values.require_rows().require_one_shape().shape[1:]
    segments, op = Segments.between(plan, rows, offsets), Operator(plan, values, taken)
    form = Form.of(*op.dtypes, row_shape=row_shape, is_tuple=values.is_tuple)
    if offsets.length.counts:
        sink, (result,) = plan.dynamic_result(segments.capacity, form)
    else:
        sink, result = plan.sink(segments.capacity), plan.result(form, Length(segments.capacity))
    values = plan.readable(values, rows, in_tiles=True, skips_rows=True)
    if row_shape:
        plan_row_totals(plan, segments, op, values, result, sink)
    else:
        reducer = struct("total_reducer<{op}>", op=op)
        _fold(plan, reducer, op.accumulators, op.reading(values), segments, op.writing(result), sink)

    def on_host(note: Note, columns: Columns, offsets: Columns, *taken: Any) -> list[Columns]:
        host = op.on_host(taken)
        return [host.finish(host.reduce(host.lift(columns), Segments.on_host(note, len(columns[0]), offsets)))]

    return on_host


def _position(plan: Plan, values: Table, least: bool, axis: Axis, asked: Any) -> HostVersion:
    column, lines = values.single(ndim=None), Lines.along(plan, values, values.length, axis)
    dtype = index_dtype(plan, asked, lines.length.capacity - 1)
    if dtype.kind != "i":
        raise ArgumentTypeError(f"out or dtype is {dtype}, and a position may be -1: use a signed integer type")
    sign = 1 << 8 * column.dtype.itemsize - 1
    if is_float(column.dtype):
        key, flip = column, sign * least
    else:
        key, flip = column.flat.bits, sign * (column.dtype.kind == "i") ^ (2 * sign - 1) * least
    reducer, total = struct(f"position_reducer<{c_name(key.dtype)}>", flip=flip), [np.dtype(np.int64)] * 2
    _fold_lines(plan, reducer, total, values.with_columns([key]), lines, lines.totals(Form.of(dtype)))

    def on_host(note: Note, columns: Columns) -> list[Columns]:
        rows, shape = lines.host_rows(columns[0]), columns[0].shape
        if rows.dtype.kind not in "biuf":  # ml_dtypes has its own view of NaN.
            rows = rows.astype(np.float32)
        found = (np.argmin if least else np.argmax)(rows, axis=1) if rows.shape[1] else np.full(len(rows), -1)
        return [(found.astype(dtype).reshape(shape[: lines.first] + shape[lines.stop :]),)]

    return on_host


def _fold_lines(
    plan: Plan, reducer: Argument, total: Sequence[DType], values: Table, lines: Lines, result: Table
) -> None:
    values = plan.readable(values, lines.rows, in_tiles=True)
    if lines.inner != 1:
        return leading_axis.plan_totals(plan, Chunks.of(lines), reducer, total, values, result)
    sink = plan.sink(lines.outer.capacity)
    _fold(plan, reducer, total, dataclasses.replace(values, length=lines.length), lines.segments(), result, sink)


def _fold(
    plan: Plan,
    reducer: Argument,
    total: Sequence[DType],
    values: Table,
    segments: Segments | None,
    result: Table,
    sink: Argument,
) -> None:
    """Launch `reducer`, whose value has the members `total`, over each segment or over all items."""
    members, source = len(total), computed.reader(values)
    sizes = [dtype.itemsize for dtype in computed.tiled_dtypes(values, total)]
    loaded = sum(dtype.itemsize for dtype in computed.loaded_dtypes(values))
    is_light = loaded <= 2 * sum(sizes) and not computed.is_costly(values)
    items = max(1, min(16 // max(sizes), 2 ** (THREAD_BYTES // sum(sizes)).bit_length() // 2))  # A power of two.
    loads = max(1, THREAD_BYTES // (items * sum(sizes)))
    words = members + 1  # Enough for a `partial` in C++.
    if segments is None:
        grid = plan.grid(values.length.capacity, THREADS * items * loads, MAX_BLOCKS_PER_SM)
        storage, arrived = plan.scratch("u8", grid * words), plan.zeroed("u4", 1)
        min_blocks_per_sm = MAX_BLOCKS_PER_SM if members <= 2 and is_light else 1
        launch = plan.kernel("reduce.cuh", "reduce", grid, THREADS, [THREADS, items, loads], min_blocks_per_sm)
        return launch(rows=values.length, reducer=reducer, input=source, out=result, storage=storage, arrived=arrived)

    min_size, max_tiles = 32 * items * loads * MIN_TILE_ROUNDS, TILES_PER_SM * plan.multiprocessors
    tiles = plan.grid(segments.items + segments.capacity * SEGMENT_COST, min_size, TILES_PER_SM)
    pieces = {"open": plan.scratch("i8", tiles)} | {n: plan.scratch("u8", tiles * words) for n in ("heads", "rests")}
    cut = struct("line_plan", min_size=min_size, max_tiles=max_tiles, segment_cost=SEGMENT_COST, **pieces)
    grid, tuning = plan.grid(32 * tiles, SEGMENT_THREADS), [items, loads, MAX_TEAM_ROUNDS]
    min_blocks_per_sm = SEGMENT_BLOCKS_PER_SM if len(sizes) == 1 and is_light else 1
    launch = plan.kernel("reduce.cuh", "reduce_tiles", grid, SEGMENT_THREADS, tuning, min_blocks_per_sm)
    launch(split=segments, cut=cut, reducer=reducer, input=source, out=result, result=sink)
    if (segments.items if segments.width is None else segments.width) > min_size:
        launch = plan.kernel("reduce.cuh", "reduce_pieces", grid, SEGMENT_THREADS, [SEGMENT_THREADS])
        launch(split=segments, cut=cut, reducer=reducer, out=result)
