"""Segments: `segments=` offsets, or the rows of a 2-D array.

call.table("values", values)
call.optional_table("segments", segments)

def planner(plan, values, offsets):
    segments = find_segments(plan, values, offsets, plan.rows(values))    # None for a plain 1-D call.
    launch(split=segments, input=values, ...)   # `segments` in kernels/segments.cuh; positions are flat.

    def on_host(note, values, offsets):
        bounds = segments.on_host(note, values, offsets)     # Segment i is ravel()[bounds[i] : bounds[i + 1]].
"""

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

    @property
    def length(self) -> Length | None:
        """The number of segments. None for a Vector of offsets, where a kernel must commit it."""
        if self.offsets is None:
            return self.rows
        return None if self.offsets.length.counts else Length(self.capacity)

    def on_host(self, note: Note, columns: Columns, offsets: Columns | None) -> NDArray[np.int64]:
        """One more offset than there are segments. They are in order and in range, even after a fault."""
        rows = len(columns[0])
        if offsets is None:
            return np.arange(rows + 1, dtype=np.int64) * (self.width or 0)
        given = offsets[0].astype(np.int64) if len(offsets[0]) else np.zeros(1, np.int64)
        bad = (given[:-1] < 0) | (given[:-1] > given[1:]) | (given[1:] > rows)
        if bad.any():
            note(Fault.OFFSETS, int(bad.argmax()), rows)
        bounds: NDArray[np.int64] = np.maximum.accumulate(given.clip(0, rows))
        return bounds


def find_segments(plan: Plan, first: Table, offsets: Table | None, rows: Length) -> Segments | None:
    """How `first`, a 1-D or 2-D table of `rows` rows, is split; None if it is not."""
    shapes: list[Any] = [column.shape for column in first.require(ndim=(1, 2), kinds=None)]
    if any(shape[1:] != shapes[0][1:] for shape in shapes):
        raise ArgumentError(f"the columns of {first.name} have shapes {shapes}, and must have one shape")
    if len(shapes[0]) == 2:
        if offsets is not None:
            raise ArgumentError(f"{first.name} is 2-D, so its rows are the segments: ravel it, or leave out segments")
        return Segments(rows, None, shapes[0][1], plan.faults(are_possible=False))
    if offsets is None:
        return None
    column = offsets.single(kinds="iu")
    if not (column.capacity or offsets.length.counts):
        raise ArgumentError(f"{offsets.name} is empty, and must be one longer than the number of segments: pass [0]")
    return Segments(rows, offsets, None, plan.faults())
