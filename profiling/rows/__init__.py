"""Every row, by name. To add one, write a function that returns its `Case` and list it in that module's `ROWS`."""

from profiling.model import Row
from profiling.rows import control, kernels, limits, loops, moves, overheads, segments, selections, solvers, sorts, sums

ROWS: dict[str, Row] = {
    row.name: row
    for module in (sums, sorts, segments, selections, moves, kernels, loops, solvers, control, overheads, limits)
    for row in module.ROWS
}
