"""Every row, by name. To add one, write a function that returns its `Case` and list it in that module's `ROWS`."""

from profiling.model import Row
from profiling.rows import (
    axes,
    choices,
    control,
    functions,
    groups,
    kernels,
    limits,
    loops,
    moves,
    overheads,
    segments,
    selections,
    solvers,
    sorts,
    sums,
    tensors,
    transport,
)

_ALGORITHMS = sums, sorts, segments, axes, groups, choices, selections, moves, functions, kernels
_PROGRAMS = loops, solvers, transport, control, overheads, tensors, limits

ROWS: dict[str, Row] = {row.name: row for module in (*_ALGORITHMS, *_PROGRAMS) for row in module.ROWS}
