"""Totals and scans along an axis that is not the last: see kernels/leading_axis.cuh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.algorithms.operators import Operator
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
LOADED_BYTES = 64  # What a thread loads at once.
MIN_WHOLE_LINES = 384  # For each multiprocessor. With that many, a scan is quicker with one thread for each line.
MAX_SPLIT_ROWS = 2**31 - 1

Source = Table | Argument  # The input, or the `chunk_totals` of an earlier launch.


@dataclasses.dataclass(frozen=True)
class Chunks:
    """`line_chunks` in C++."""

    outer: Length
    rows: Length
    inner: int
    owners: Column | None = None
    shift: int = 0
    step: int = LOG_CHUNK
    log_ways: int = 0

    @classmethod
    def of(cls, lines: Lines) -> "Chunks":
        return cls(lines.outer, lines.length, lines.inner)

    @property
    def argument(self) -> Argument:
        numbers = {"inner": self.inner, "shift": self.shift, "step": self.step, "log_ways": self.log_ways}
        return struct("line_chunks", outer=self.outer, rows=self.rows, **numbers, owners=self.owners)

    @property
    def per_line(self) -> int:
        return max(-(-self.rows.capacity >> self.shift + self.step), 1)

    @property
    def count(self) -> int:
        return self.outer.capacity * self.per_line * self.inner

    @property
    def above(self) -> "Chunks":
        """Those of the lines that their totals form."""
        return dataclasses.replace(self, shift=self.shift + self.step)

    def scratch(self, plan: Plan, total: Sequence[DType]) -> Argument:
        """For a value with those members for each chunk, whatever its padding."""
        size = len(total) * max(dtype.itemsize for dtype in total)
        return struct("chunk_totals", words=plan.scratch(np.uint8, self.count * size).address)


def plan_totals(
    plan: Plan, chunks: Chunks, reducer: Argument, total: Sequence[DType], values: Table, out: Table
) -> None:
    """One for each line. `reducer` is as in kernels/reducers.cuh, and its value has the members `total`."""
    chunks = dataclasses.replace(chunks, log_ways=max(32 // max(chunks.inner, 1), 1).bit_length() - 1)
    source: Source = values
    while chunks.per_line > 1:
        fold(plan, chunks, reducer, total, source, source := chunks.scratch(plan, total))
        chunks = chunks.above
    fold(plan, chunks, reducer, total, source, out)


def fold(plan: Plan, chunks: Chunks, reducer: Argument, total: Sequence[DType], source: Source, out: Source) -> None:
    _kernel(plan, "fold_chunks", chunks, reducer, total, source)(out=out)


def plan_scan(plan: Plan, chunks: Chunks, op: Operator, values: Table, result: Table, exclusive: bool) -> None:
    if chunks.outer.capacity * chunks.inner >= MIN_WHOLE_LINES * plan.multiprocessors:
        chunks = dataclasses.replace(chunks, step=30)
    _scan(plan, chunks, op, op.reading(values), op.writing(result), exclusive)


def _scan(plan: Plan, chunks: Chunks, op: Operator, source: Source, out: Source, exclusive: bool) -> None:
    reducer, carries = struct("total_reducer<{op}>", op=op), struct("chunk_totals", words=None)
    if chunks.per_line > 1:
        fold(plan, chunks, reducer, op.accumulators, source, carries := chunks.scratch(plan, op.accumulators))
        _scan(plan, chunks.above, op, carries, carries, False)
    _kernel(plan, "scan_chunks", chunks, reducer, op.accumulators, source)(
        carries=carries, out=out, exclusive=exclusive
    )


def row_width(values: Table, rows: Length) -> int:
    """Of rows that are split into segments. Kernels number those rows in 32 bits."""
    if rows.capacity > MAX_SPLIT_ROWS:
        raise ArgumentError(f"{values.name} has {rows.capacity} rows of several items; give at most {MAX_SPLIT_ROWS}")
    return math.prod(values.shape[1:])


def loads_of(values: Table, room: int) -> int:
    """How many rows a thread loads at once, into registers of so many bytes."""
    return 1 if computed.is_costly(values) else _fitting(computed.loaded_dtypes(values), room)


def _fitting(dtypes: Sequence[DType], room: int) -> int:
    return max(room // max(sum(max(dtype.itemsize, 4) for dtype in dtypes), 4), 1)


def _kernel(
    plan: Plan, function: str, chunks: Chunks, reducer: Argument, total: Sequence[DType], source: Source
) -> Callable[..., None]:
    is_split = chunks.owners is not None
    room = LOADED_BYTES >> is_split  # The rest is for the owners.
    if isinstance(source, Table):
        loads, source = loads_of(source, room), computed.reader(source)
    else:
        loads = _fitting(total, room)
    grid = plan.grid(chunks.count, THREADS, MAX_BLOCKS_PER_SM)
    blocks_per_sm = MIN_BLOCKS_PER_SM if len(total) <= 2 else 1
    launch = plan.kernel(
        "leading_axis.cuh", function, grid, THREADS, [loads, is_split, chunks.log_ways > 0], blocks_per_sm
    )
    return functools.partial(launch, lines=chunks, reducer=reducer, input=source)
