"""Totals and scans along an axis that is not the last, whole or in segments: see kernels/leading_axis.cuh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.algorithms.operators import Operator
from poolalgo.algorithms.segments import Segments
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Length, Table
from poolalgo.planning.plan import Plan

THREADS = 256
MIN_BLOCKS_PER_SM = 4
MAX_BLOCKS_PER_SM = 64
LOG_CHUNK = 6
LOADED_BYTES = 64  # What a thread loads at once,
MAX_LOADS = 16  # in at most so many items.
MIN_WHOLE_LINES = 384  # For each multiprocessor. With that many, a scan is quicker with one thread for each line.
MAX_SPLIT_ROWS = 2**31 - 1

_NO_TOTALS = struct("chunk_totals", words=None)


@dataclasses.dataclass(frozen=True)
class Chunks:
    """`line_chunks` in C++."""

    outer: Length
    rows: Length
    inner: int
    owners: Column | None = None
    order: Column | None = None
    shift: int = 0
    step: int = dataclasses.field(default_factory=lambda: LOG_CHUNK)

    @classmethod
    def of(cls, lines: Lines) -> "Chunks":
        return cls(lines.outer, lines.length, lines.inner)

    @classmethod
    def split(cls, plan: Plan, values: Table, rows: Length, order: Column | None = None) -> "Chunks":
        """Along the first axis. The caller must have `owners` filled."""
        if rows.capacity > MAX_SPLIT_ROWS:
            raise ArgumentError(
                f"{values.name} has {rows.capacity} rows of several items; give at most {MAX_SPLIT_ROWS}"
            )
        inner = math.prod(values.require_one_shape().shape[1:])
        return cls(Length(1), rows, inner, plan.scratch(np.int32, rows.capacity), order)

    @property
    def argument(self) -> Argument:
        numbers = {"inner": self.inner, "shift": self.shift, "step": self.step}
        return struct("line_chunks", outer=self.outer, rows=self.rows, **numbers, owners=self.owners, order=self.order)

    @property
    def per_line(self) -> int:
        return max(-(-self.rows.capacity >> self.shift + self.step), 1)

    @property
    def count(self) -> int:
        return self.outer.capacity * self.per_line * self.inner

    @property
    def above(self) -> "Chunks":
        """Those of the lines that their totals form."""
        return dataclasses.replace(self, shift=self.shift + self.step, order=None)


def plan_totals(
    plan: Plan, chunks: Chunks, reducer: Argument, total: Sequence[DType], values: Table, out: Table
) -> None:
    """One for each line. `reducer` is as in kernels/reducers.cuh, and its value has the members `total`."""
    source: Table | Argument = values
    while chunks.per_line > 1:
        source, chunks = _folded(plan, chunks, reducer, total, source), chunks.above
    _kernel(plan, "fold_chunks", chunks, reducer, total, source)(out=out)


def plan_scan(plan: Plan, chunks: Chunks, op: Operator, values: Table, result: Table, exclusive: bool) -> None:
    if chunks.outer.capacity * chunks.inner >= MIN_WHOLE_LINES * plan.multiprocessors:
        chunks = dataclasses.replace(chunks, step=30)
    _with_carries(plan, "scan_chunks", chunks, op, op.reading(values))(out=op.writing(result), exclusive=exclusive)


def plan_split_totals(plan: Plan, chunks: Chunks, op: Operator, values: Table, result: Table) -> None:
    """A row for each segment that has rows, as far as the result's capacity allows."""
    launch = _with_carries(plan, "total_segments", chunks, op, op.reading(values))
    launch(out=op.writing(result), segments=result.length)


def plan_segment_totals(
    plan: Plan, segments: Segments, op: Operator, values: Table, result: Table, to: Argument
) -> None:
    """The same between offsets. The number of segments goes `to` a sink."""
    if segments.capacity > MAX_SPLIT_ROWS:
        raise ArgumentError(f"there are {segments.capacity} segments of rows; give at most {MAX_SPLIT_ROWS}")
    chunks = Chunks.split(plan, values, segments.rows)
    grid = plan.grid(max(segments.items, segments.capacity), THREADS, MAX_BLOCKS_PER_SM)
    launch = plan.kernel("leading_axis.cuh", "own_rows", grid, THREADS)
    launch(split=segments, inner=chunks.inner, owners=chunks.owners, op=op, out=op.writing(result), result=to)
    plan_split_totals(plan, chunks, op, values, result)


def _with_carries(
    plan: Plan, function: str, chunks: Chunks, op: Operator, source: Table | Argument
) -> Callable[..., None]:
    """Launch what gives each chunk the total of those before it, and return what launches the function."""
    reducer, carries = struct("total_reducer<{op}>", op=op), _NO_TOTALS
    if chunks.per_line > 1:
        carries = _folded(plan, chunks, reducer, op.accumulators, source)
        _with_carries(plan, "scan_chunks", chunks.above, op, carries)(out=carries, exclusive=False)
    return _kernel(plan, function, chunks, reducer, op.accumulators, source, carries=carries)


def _folded(
    plan: Plan, chunks: Chunks, reducer: Argument, total: Sequence[DType], source: Table | Argument
) -> Argument:
    size = len(total) * max(dtype.itemsize for dtype in total)  # Whatever the padding.
    totals = struct("chunk_totals", words=plan.scratch(np.uint8, chunks.count * size).address)
    _kernel(plan, "fold_chunks", chunks, reducer, total, source)(out=totals)
    return totals


def _kernel(
    plan: Plan,
    function: str,
    chunks: Chunks,
    reducer: Argument,
    total: Sequence[DType],
    source: Table | Argument,
    **arguments: Argument,
) -> Callable[..., None]:
    is_split, dtypes = chunks.owners is not None, computed.loaded_dtypes(source) if isinstance(source, Table) else total
    size = sum(max(dtype.itemsize, 4) for dtype in dtypes) + 4 * is_split
    is_costly = isinstance(source, Table) and computed.is_costly(source)
    tuning = [1 if is_costly else max(1, min(LOADED_BYTES // max(size, 1), MAX_LOADS)), is_split]
    grid, min_blocks_per_sm = (
        plan.grid(chunks.count, THREADS, MAX_BLOCKS_PER_SM),
        MIN_BLOCKS_PER_SM if len(total) <= 2 else 1,
    )
    launch = plan.kernel("leading_axis.cuh", function, grid, THREADS, tuning, min_blocks_per_sm)
    reader = computed.reader(source) if isinstance(source, Table) else source
    return functools.partial(launch, lines=chunks, reducer=reducer, input=reader, **arguments)
