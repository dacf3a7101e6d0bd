"""Totals and the positions of extremes: of all items, of segments or of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.operators import Operator, take_operator
from poolalgo.algorithms.segments import Segments, find_segments
from poolalgo.arrays.vector import ArrayCall
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType, c_name, is_float
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentTypeError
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
    init: Any = None,
    segments: Any = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The total of `values` as a 0-d array, or one total for each of `segments` or for each row of a 2-D array.

    `op` is sum, prod, min, max, and, or, xor, or an associative function. `init` goes in front of each total's items;
    a function needs one. A float total has the same bits on every run.
    """
    call = ArrayCall("reduce", stream)
    dtypes = call.table("values", values, COMPUTED)
    call.optional_table("segments", segments)
    return call.run(_reduce, out, take_operator(call, values, dtypes, op, init, dtype, out))


def argmin(values: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """The position of the first least item or the first NaN, or -1 if there are no items; in each row if 2-D."""
    call = ArrayCall("argmin", stream)
    call.table("values", values, COMPUTED)
    return call.run(_position, out, True, dtype)


def argmax(values: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """The position of the first greatest item or the first NaN, or -1 if there are no items; in each row if 2-D."""
    call = ArrayCall("argmax", stream)
    call.table("values", values, COMPUTED)
    return call.run(_position, out, False, dtype)


def _reduce(plan: Plan, values: Table, offsets: Table | None, *taken: Any) -> HostVersion:
    segments = find_segments(plan, values, offsets, values.length)
    op = Operator(plan, values, taken)
    result, sink = _result(plan, Form.of(*op.dtypes, is_tuple=values.is_tuple), segments)
    reducer = struct("total_reducer<{op}>", op=op)
    _fold(plan, reducer, op.accumulators, op.reading(values), segments, op.writing(result), sink)

    def on_host(note: Note, columns: Columns, offsets: Columns | None, *taken: Any) -> list[Columns]:
        host = op.on_host(taken)
        bounds = segments.on_host(note, columns, offsets) if segments else np.array([0, len(columns[0])])
        return [host.finish(host.reduce(host.lift(columns), bounds))]

    return on_host


def _position(plan: Plan, values: Table, least: bool, asked: Any) -> HostVersion:
    column = values.single(ndim=(1, 2))
    segments = find_segments(plan, values, None, values.length)
    dtype = index_dtype(plan, asked, column.shape[-1] - 1)
    if dtype.kind != "i":
        raise ArgumentTypeError(f"out or dtype is {dtype}, and a position may be -1: use a signed integer type")
    result, sink = _result(plan, Form.of(dtype), segments)
    sign = 1 << 8 * column.dtype.itemsize - 1
    if is_float(column.dtype):
        keys, flip = values, sign * least
    else:
        keys, flip = values.flat.bits, sign * (column.dtype.kind == "i") ^ (2 * sign - 1) * least
    reducer = struct(f"position_reducer<{c_name(keys.dtypes[0])}>", flip=flip)
    _fold(plan, reducer, [dtype] * 2, values.with_columns(keys.columns), segments, result, sink)

    def on_host(note: Note, columns: Columns) -> list[Columns]:
        rows = np.atleast_2d(columns[0])
        if not rows.shape[1]:
            return [(np.full(len(rows), -1, dtype),)]
        if rows.dtype.kind not in "biuf":  # ml_dtypes has its own view of NaN.
            rows = rows.astype(np.float32)
        return [((np.argmin if least else np.argmax)(rows, axis=1).astype(dtype),)]

    return on_host


def _result(plan: Plan, form: Form, segments: Segments | None) -> tuple[Table, Argument]:
    if segments is None:
        return plan.result(form, Length(1), is_0d=True), plan.sink(1)
    if segments.length is not None:
        return plan.result(form, segments.length), plan.sink(segments.capacity)
    sink, (result,) = plan.dynamic_result(segments.capacity, form)
    return result, sink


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
    values = plan.readable(values, values.length, in_tiles=True, skips_rows=bool(segments and segments.offsets))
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
