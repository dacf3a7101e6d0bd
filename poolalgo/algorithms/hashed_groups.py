"""Grouping by a hash table, around a sort that runs only if the device gives the table up: see kernels/groups.cuh."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from poolalgo.algorithms.hashing import MAX_ROWS, KeyTable
from poolalgo.algorithms.operators import Operator
from poolalgo.algorithms.sort import plan_sort
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import is_float
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Length, Table, or_null
from poolalgo.planning.plan import Plan

MIN_ROWS = 1 << 20  # Fewer are sorted in one launch, which takes little longer than sorting their groups would.
LOG_MIN_GROUP = 3  # Smaller groups, on average, are sorted sooner than they are hashed,
MAX_GROUPS = 1 << 19  # and so are more than the GPU's cache holds.
MAX_PROBES = 64  # Some key needs more once about half of the slots are taken.
THREADS = 512
LOADS = 2
BLOCKS_PER_SM = 4
MAX_CHUNK = 1 << 16
MAX_ENTRY_BYTES = 64  # A key and its totals, in shared memory.

_NO_COLUMNS = Argument("columns<>")


class Totals(NamedTuple):
    op: Operator
    values: Table
    result: Table


@contextlib.contextmanager
def unless_hashed(
    plan: Plan,
    keys: Table,
    keys_out: Table,
    sink: Argument,
    totals: Totals | None = None,
    firsts: Table | None = None,
    numbers: Column | None = None,
) -> Iterator[Length]:
    """The block must group the rows that it is given by sorting them: they are all of them, or none.

    `firsts` gets each group's first row, and `numbers` each row's group.
    """
    rows, width = keys.length, len(totals.op.accumulators) if totals else 0
    is_named = not totals or (totals.op.name and not totals.values.shape[1:])
    entry_bytes = len(keys.columns) * max(dtype.itemsize for dtype in keys.dtypes) + 8 * width
    if not (MIN_ROWS <= rows.capacity <= MAX_ROWS and is_named and entry_bytes <= MAX_ENTRY_BYTES):
        yield rows
        return

    table, op = KeyTable(plan, keys, LOG_MIN_GROUP, MAX_GROUPS), totals.op.argument if totals else Argument("no_totals")
    size = table.slots.size
    slots, slot_of_row = plan.scratch(np.uint32, size), numbers and plan.scratch(np.uint32, rows.capacity)
    keeps_first = bool(firsts) or any(map(is_float, keys.dtypes))  # Equal floats may differ in their bits.
    hashes = plan.scratch(np.uint64, size) if len(keys.columns) == 1 and not keeps_first else None
    found = plan.scratch(np.uint64, 2)
    words = {"totals": plan.scratch(np.uint64, size * width), "hashes": hashes, "found": found}
    groups = struct(f"hashed_groups<{{table}}, {op.type}>", table=table, **words, slots=slots)
    _kernel(plan, "clear_groups", size // 4)(groups=groups, op=op, min_rows=MIN_ROWS)

    grid = plan.grid(rows.capacity, THREADS * LOADS, BLOCKS_PER_SM)
    blocks_per_sm = BLOCKS_PER_SM if entry_bytes <= 16 else 2
    fill = plan.kernel("groups.cuh", "fill_groups", grid, THREADS, [THREADS, LOADS, keeps_first], blocks_per_sm)
    values = computed.reader(totals.op.reading(totals.values)) if totals else _NO_COLUMNS
    limits = {"max_chunk": MAX_CHUNK, "max_probes": MAX_PROBES}
    fill(groups=groups, op=op, values=values, **limits, slot_of_row=or_null(slot_of_row))

    count = Length(size, (found.address,))
    listed, by_key = plan.scratch_table(keys.form, count), Table("slots", (slots,), count)
    _kernel(plan, "list_groups", size // 4)(groups=groups, keys=listed.bits)
    plan_sort(plan, count, listed, listed, by_key, by_key)
    with plan.scope():
        yield table.rows_to_sort
    results = {
        "keys_out": keys_out.bits,
        "totals": totals.op.writing(totals.result) if totals else _NO_COLUMNS,
        "firsts": or_null(firsts.columns[0].bits if firsts else None),
    }
    _kernel(plan, "write_groups", size // 2)(groups=groups, op=op, count=count, keys=listed.bits, **results, to=sink)
    if numbers:
        places = {"slot_of_row": slot_of_row, "slots": table.slots, "numbers": numbers.flat.bits}
        _kernel(plan, "number_rows", rows.capacity)(rows=rows, rows_to_sort=table.rows_to_sort, **places)


def _kernel(plan: Plan, function: str, threads: int) -> Callable[..., None]:
    return plan.kernel("groups.cuh", function, plan.grid(threads, 256, 8), 256)
