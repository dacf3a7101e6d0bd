"""A hash table of some rows, by their keys: see kernels/hashing.cuh."""

import numpy as np

from poolalgo.algorithms.ordering import row_order
from poolalgo.backends.declarations import struct
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed
from poolalgo.planning.operands import Length, Table
from poolalgo.planning.plan import Plan

MAX_ROWS = 2**31 - 2


class KeyTable:
    """It has room for an entry for each `2**log_rows_per_entry` rows. A kernel must clear it first."""

    def __init__(self, plan: Plan, keys: Table, log_rows_per_entry: int = 0, max_entries: int = MAX_ROWS + 1) -> None:
        rows = keys.length
        if rows.capacity > MAX_ROWS:
            raise ArgumentError(f"{keys.name} has {rows.capacity} rows, and a hash table takes at most {MAX_ROWS}")
        self.entries = min((rows.capacity >> log_rows_per_entry) + 1, max_entries)
        self.slots, state = plan.scratch(np.uint32, 2 * self.entries), plan.scratch(np.uint64, 2).address
        self.rows_to_sort = Length(rows.capacity, (state,))
        self.argument = struct(
            "key_table<{keys}, {order}>",
            rows=rows,
            keys=computed.reader(keys.bits),
            order=row_order(keys.dtypes),
            log_rows_per_entry=log_rows_per_entry,
            max_entries=self.entries,
            slots=self.slots,
            state=state,
        )
