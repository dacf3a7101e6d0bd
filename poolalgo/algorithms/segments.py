"""Parts of a flat array: those between offsets, or of one width. `segments` in kernels/segments.cuh."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.faults import Fault
from poolalgo.errors import ArgumentError
from poolalgo.planning.operands import Length, Table
from poolalgo.planning.plan import Columns, Note, Plan


@dataclasses.dataclass(frozen=True)
class Segments:
    rows: Length  # Of the array that is split.
    offsets: Table | None
    width: int | None  # Every segment's size, if they are rows.
    faults: Argument

    @classmethod
    def of_rows(cls, plan: Plan, rows: Length, width: int) -> "Segments":
        return cls(rows, None, width, plan.faults(are_possible=False))

    @classmethod
    def between(cls, plan: Plan, rows: Length, offsets: Table) -> "Segments":
        if not (offsets.single(kinds="iu").capacity or offsets.length.counts):
            raise ArgumentError(
                f"{offsets.name} is empty, and must be one longer than the number of segments: pass [0]"
            )
        return cls(rows, offsets, None, plan.faults())

    @property
    def argument(self) -> Argument:
        members: dict[str, Any] = {"entries": Length(0), "offsets": None, "offset_bytes": 0, "width": self.width}
        if self.offsets is not None:
            (column,) = self.offsets
            size = column.dtype.itemsize * (-1 if column.dtype.kind == "i" else 1)
            members = {"entries": self.offsets.length, "offsets": column, "offset_bytes": size, "width": 1}
        return struct("segments", rows=self.rows, **members, faults=self.faults)

    @property
    def capacity(self) -> int:
        """The most segments that there can be."""
        return self.rows.capacity if self.offsets is None else max(self.offsets.length.capacity - 1, 0)

    @property
    def items(self) -> int:
        """The most items that there can be."""
        return self.rows.capacity * (1 if self.width is None else self.width)

    @staticmethod
    def on_host(note: Note, rows: int, offsets: Columns) -> NDArray[np.int64]:
        """One more offset than there are segments. They are in order and in range, even after a fault."""
        given = offsets[0].astype(np.int64) if len(offsets[0]) else np.zeros(1, np.int64)
        bad = (given[:-1] < 0) | (given[:-1] > given[1:]) | (given[1:] > rows)
        if bad.any():
            note(Fault.OFFSETS, int(bad.argmax()), rows)
        bounds: NDArray[np.int64] = np.maximum.accumulate(given.clip(0, rows))
        return bounds
