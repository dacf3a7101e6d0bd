"""Turning counts into items."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.scan import offsets_on_host, plan_offsets
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.planning.operands import Form, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan, Truncated

THREADS = 256
ITEMS = 8
MIN_BLOCKS_PER_SM = 4
MAX_BLOCKS_PER_SM = 32


def expand(counts: Any, capacity: int, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """Vectors `(owner, rank)` with `counts[i]` items for each `i`: their owner is `i`, and their ranks count from 0."""
    capacity = whole_number("expand: capacity", capacity)
    call = new_call("expand", stream)
    call.table("counts", counts, COMPUTED)
    call.length(capacity)
    return call.run(_expand, out, dtype, parts=2)


def _expand(plan: Plan, counts: Table, capacity: int, asked: Any) -> HostVersion:
    counts.single(kinds="biu")
    rows = counts.length
    dtypes = index_dtype(plan, asked, rows.capacity - 1, 0), index_dtype(plan, asked, capacity - 1, 1)
    sink, (owners, ranks) = plan.dynamic_result(capacity, *map(Form.of, dtypes))
    plan_expand(plan, counts, owners, ranks, sink, Argument("plain_ranks"))

    def on_host(note: Note, counts: Columns, capacity: int) -> Sequence[Columns]:
        *columns, total = expand_on_host(note, counts[0], capacity)
        return [Truncated(column.astype(dtype), total) for column, dtype in zip(columns, dtypes, strict=True)]

    return on_host


def plan_expand(plan: Plan, counts: Table, owners: Table, ranks: Table, sink: Argument, ranked: Argument) -> None:
    offsets = plan.scratch("i8", counts.length.capacity + 1)
    plan_offsets(plan, counts, offsets)
    grid = plan.grid(owners.length.capacity, THREADS * ITEMS, MAX_BLOCKS_PER_SM)
    launch = plan.kernel("expand.cuh", "expand", grid, THREADS, [ITEMS], MIN_BLOCKS_PER_SM)
    targets = {"owners": owners.columns[0].bits, "ranks": ranks.columns[0].bits}
    launch(rows=counts.length, offsets=offsets, **targets, ranked=ranked, to=sink)


def expand_on_host(note: Note, counts: NDArray[Any], capacity: int) -> tuple[Any, Any, int]:
    """The owners and the ranks that fit, and the number of all."""
    starts = offsets_on_host(note, counts)
    total = min(int(starts[-1]) % 2**64, 2**63 - 1)  # A sum that wraps around is an overflow like any other.
    items = np.arange(min(total, capacity))
    owners = np.searchsorted(starts[1:-1], items, "right")
    return owners, items - starts[owners], total
