"""Prefix scans, whole or in segments, and offsets from counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms import leading_axis
from poolalgo.algorithms.axes import Lines, take_axis
from poolalgo.algorithms.host_operators import HostOperator
from poolalgo.algorithms.leading_axis import Chunks
from poolalgo.algorithms.operators import Operator, take_operator
from poolalgo.algorithms.segments import Segments
from poolalgo.algorithms.tiles import Tiling, single_pass
from poolalgo.arrays.checks import flag
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentTypeError
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
MIN_BLOCKS_PER_SM = 3
HELD_BYTES = 192  # For each thread, in registers.
MAX_INT32_ITEMS = 40  # More of these would spill, though as many floats do not.
MAX_ITEMS = 32  # Where there are heads: a thread's are the bits of one word.


def scan(
    values: Any,
    op: Any = "sum",
    *,
    axis: int | None = -1,
    exclusive: bool = False,
    init: Any = None,
    segments: Any = None,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Each item combined with `init` and those before it along `axis`; with `exclusive`, without the item itself.

    The scan starts anew in each of `segments`.
    """
    call = new_call("scan", stream)
    dtypes = call.table("values", values, COMPUTED)
    call.optional_table("segments", segments)
    choice = take_operator(call, values, dtypes, op, init, dtype, out)
    return call.run(_scan, out, choice, take_axis("scan", axis), flag("scan: exclusive", exclusive))


def offsets(counts: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """The running sums of `counts` from 0, so one longer: the `segments` of those lengths."""
    call = new_call("offsets", stream)
    call.table("counts", counts, COMPUTED)
    return call.run(_offsets, out, None if dtype is None else as_dtype(dtype, "offsets: dtype"))


def _scan(plan: Plan, values: Table, given: Table | None, *taken: Any) -> HostVersion:
    axis, exclusive = taken[-2:]
    lines, op = Lines.along(plan, values, values.length, axis, given), Operator(plan, values, taken)
    result = lines.result(Form.of(*op.dtypes, is_tuple=values.is_tuple), over_any=[values])
    plan_scan(plan, op, values, lines, result, exclusive)

    def on_host(note: Note, columns: Columns, given: Columns | None, *taken: Any) -> list[Columns]:
        bounds = lines.host_bounds(note, columns[0].shape, given)
        scanned = scan_on_host(op, op.on_host(taken), lines.host_items(columns), bounds, exclusive)
        return [lines.host_put_back(scanned, columns[0].shape)]

    return on_host


def plan_scan(plan: Plan, op: Operator, values: Table, lines: Lines, result: Table, exclusive: bool = False) -> None:
    values = plan.readable(values, lines.rows, in_tiles=True)
    if lines.inner != 1:
        return leading_axis.plan_scan(plan, Chunks.of(lines), op, values, result, exclusive)
    if segments := lines.segments():
        width = 1 if segments.width is None else segments.width
        return plan_from_heads(plan, segments.rows, width, op, values, result, _heads(plan, segments), exclusive)
    source, loaded = op.tile_input(values)
    tiling = _tiling(loaded, op.accumulators, op.dtypes)
    launch = single_pass(plan, "scan.cuh", "scan", tiling, lines.length, op.accumulators)
    launch(rows=lines.length, op=op, input=source, out=op.writing(result), exclusive=exclusive)


def _heads(plan: Plan, segments: Segments) -> Argument:
    if segments.width is not None:
        return struct("row_heads", width=segments.width)
    heads = struct("marked_heads", marks=plan.zeroed(np.uint32, -(-segments.items // 32)), parts=segments)
    plan.kernel("heads.cuh", "mark_heads", plan.grid(segments.capacity, THREADS, 16), THREADS)(heads=heads)
    return heads


def plan_from_heads(
    plan: Plan,
    rows: Length,
    width: int,
    op: Operator,
    values: Table,
    result: Table,
    heads: Argument,
    exclusive: bool,
    keys: Sequence[DType] = (),
) -> None:
    """Scan `width` items a row, starting anew where `heads` (see kernels/heads.cuh), which loads `keys`, says."""
    source, loaded = op.tile_input(values)
    tiling = _tiling((*loaded, *keys), op.accumulators, op.dtypes, has_heads=True)
    items, carried = Length(rows.capacity * width, rows.counts), [np.dtype(np.uint32), *op.accumulators]
    launch = single_pass(plan, "scan.cuh", "scan_segments", tiling, items, carried)
    launch(rows=rows, width=width, op=op, input=source, out=op.writing(result), source=heads, exclusive=exclusive)


def scan_on_host(op: Operator, host: HostOperator, columns: Columns, bounds: NDArray[Any], exclusive: bool) -> Columns:
    """The rows, scanned within each `bounds[i] : bounds[i + 1]` and only converted outside."""
    inside, sizes = slice(bounds[0], bounds[-1]), np.diff(bounds)
    heads = bounds[:-1][sizes > 0] - bounds[0]
    items = tuple(column[inside] for column in host.lift(columns))
    initial = host.initial(len(heads), *columns[0].shape[1:])
    if op.has_init:
        for column, first in zip(items, host.combine(initial, tuple(column[heads] for column in items)), strict=True):
            column[heads] = first
    items = host.scan(items, np.arange(len(items[0])) - heads.repeat(sizes[sizes > 0]) if len(heads) > 1 else None)
    if exclusive:
        items = tuple(np.roll(column, 1, axis=0) for column in items)
        for column, first in zip(items, initial, strict=True):
            column[heads] = first
    results = host.finish(columns)
    for result, column in zip(results, host.finish(items), strict=True):
        result[inside] = column
    return results


def _offsets(plan: Plan, counts: Table, asked: DType | None) -> HostVersion:
    counts.single(kinds="biu")
    rows = plan.rows(counts)
    (dtype,) = plan.dtypes([np.dtype(np.int64)], asked)
    if dtype.kind not in "iu":
        raise ArgumentTypeError(f"{'out' if asked is None else 'dtype'} is {dtype}: offsets need an integer type")
    sink, (result,) = plan.dynamic_result(
        rows.capacity + 1, Form.of(dtype), over_any=[counts], is_vector=bool(rows.counts)
    )
    plan_offsets(plan, counts, result.columns[0], sink)
    return lambda note, counts: [(offsets_on_host(note, counts[0]).astype(dtype),)]


def plan_offsets(plan: Plan, counts: Table, into: Column, sink: Argument | None = None) -> None:
    """Write 0 and the running sums of `counts` to `into`. A negative count is a fault, and counts as 0."""
    plan.faults()
    rows, wide = counts.length, [np.dtype(np.uint64)]
    counts = plan.readable(counts, rows, in_tiles=True)
    tiling = _tiling(computed.tiled_dtypes(counts, wide), wide, [into.dtype])
    launch = single_pass(plan, "scan.cuh", "offsets", tiling, Length(rows.capacity + 1, rows.counts), wide)
    out = Table("offsets", (into.bits,), rows)
    launch(rows=rows, counts=computed.reader(counts), out=out, end=sink or plan.sink(into.capacity))


def offsets_on_host(note: Note, counts: NDArray[Any]) -> NDArray[np.int64]:
    """What `plan_offsets` writes."""
    wide = counts.astype(np.int64)
    if (wide < 0).any():
        note(Fault.NEGATIVE_COUNT, int(wide[wide < 0][0]))
    return np.concatenate([[0], wide.clip(0).cumsum()])


def _tiling(loaded: Sequence[DType], held: Sequence[DType], stored: Sequence[DType], has_heads: bool = False) -> Tiling:
    """Packs as wide as the widest column allows, so that every load and store of a warp is contiguous."""
    loaded_bytes, held_bytes = (max(sum(dtype.itemsize for dtype in dtypes), 4) for dtypes in (loaded, held))
    items = HELD_BYTES // max(loaded_bytes, held_bytes)
    if [dtype.name for dtype in held] in (["int32"], ["uint32"]):
        items = min(items, MAX_INT32_ITEMS)
    if has_heads:  # They need registers too, so wider items are fewer still.
        items = min(items, MAX_ITEMS * 4 // held_bytes)
    widest = max(dtype.itemsize for dtype in (*loaded, *stored))
    return Tiling.fitting(THREADS, MIN_BLOCKS_PER_SM, items, 16 // widest)
