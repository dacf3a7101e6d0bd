"""Totals of segments of rows that have several items: see kernels/row_segments.cuh."""

import itertools
from collections.abc import Callable

from poolalgo.algorithms import leading_axis
from poolalgo.algorithms.leading_axis import Chunks
from poolalgo.algorithms.operators import Operator
from poolalgo.algorithms.segments import Segments
from poolalgo.backends.declarations import Argument, pointer, struct
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Length, Table
from poolalgo.planning.plan import Plan

THREADS = 256
BLOCKS_PER_SM = 6
MAX_BLOCKS_PER_SM = 64
LOG_CHUNK = 7
LOADED_BYTES = 32


def plan_row_totals(
    plan: Plan,
    segments: Segments,
    op: Operator,
    values: Table,
    result: Table,
    to: Argument,
    order: Column | None = None,
) -> None:
    """The number of segments goes `to` a sink. `order` has where each row of `values` is."""
    values, inner = op.reading(values), leading_axis.row_width(values, segments.rows)
    chunks = Chunks(Length(1), segments.rows, inner, step=LOG_CHUNK)
    levels: list[Chunks] = []
    while segments.items >> LOG_CHUNK * (len(levels) + 1):
        levels.append(levels[-1].above if levels else chunks)
    totals = [level.scratch(plan, op.accumulators) for level in levels]
    rows = struct(
        f"segment_rows<{{op}}, {{input}}, {int(order is not None)}, {LOG_CHUNK}>",
        split=segments,
        inner=inner,
        op=op,
        input=computed.reader(values),
        order=order,
        totals=[*(pointer(*each.words) for each in totals), *[None] * (31 // LOG_CHUNK - len(totals))],
    )
    loads = leading_axis.loads_of(values, LOADED_BYTES)
    blocks_per_sm = BLOCKS_PER_SM if len(op.accumulators) == 1 else 2

    def kernel(function: str, threads: int) -> Callable[..., None]:
        grid = plan.grid(threads, THREADS, MAX_BLOCKS_PER_SM)
        return plan.kernel("row_segments.cuh", function, grid, THREADS, [loads], blocks_per_sm)

    if levels:
        kernel("fold_inner_chunks", chunks.count)(rows=rows)
    for level, (below, above) in zip(levels[1:], itertools.pairwise(totals), strict=True):
        leading_axis.fold(plan, level, struct("total_reducer<{op}>", op=op), op.accumulators, below, above)
    kernel("total_segments", segments.capacity * inner)(rows=rows, out=op.writing(result), result=to)
