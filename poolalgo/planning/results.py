"""Matching a plan's results with `out`, or with new arrays."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolalgo.backends.declarations import Argument
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning import moves
from poolalgo.planning.launches import Counter, Launches
from poolalgo.planning.layouts import Counted, Layout
from poolalgo.planning.operands import Column, Form, Length, Table, contiguous_strides
from poolalgo.planning.values import Ref
from poolalgo.storage import HEADER_BYTES


class Fresh(NamedTuple):
    """A part of the result that each call allocates."""

    layouts: list[Layout]
    is_tuple: bool
    is_vector: bool  # If so, its counts are allocated right after its columns.


class Part(NamedTuple):
    """A part of the result, as the host back end writes it."""

    layouts: list[Layout]
    counters: list[Counter]
    rows: Length | None  # None if the algorithm finds its length.
    overwritable: Sequence[Sequence[Column]]  # For each column, the inputs that the same launches could write it over.


class Results:
    """Kernels write straight into `out` where they safely can. Otherwise they write to scratch, and it is copied."""

    def __init__(self, plan: Launches, given: Sequence[list[Layout] | None], inputs: dict[Column, Layout]) -> None:
        self.given = given
        self.fresh: list[Fresh | None] = []
        self.parts: list[Part] = []
        self._plan = plan
        self._inputs = inputs
        self._copies: list[tuple[Length, Column, Column]] = []
        self._commits: dict[Length, list[Counter]] = {}
        self._found: list[Length] = []  # In scratch, and perhaps only once the algorithm's last launch has ended.
        self._lengths: dict[Ref, object] = {}

    @property
    def _input_counts(self) -> set[Ref]:
        return {layout.counted.count for layout in self._inputs.values() if layout.counted}

    def _is_read(self, counter: Counter) -> bool:
        """Whether the call reads that count, or that number dropped as a plain array."""
        return counter.count in self._input_counts or self._is_an_array(counter)

    def _is_an_array(self, counter: Counter) -> bool:
        return any(layout.address in (counter.count, counter.dropped) for layout in self._inputs.values())

    def of_length(
        self, form: Form, rows: Length, reusable: Sequence[Sequence[Column]], anywhere: Sequence[Column], is_0d: bool
    ) -> Table:
        """`reusable[i]` are the inputs that the launches may overwrite with column i; `anywhere`, with any column."""
        layouts = self._next_part(form, rows.capacity, bool(rows.counts), is_0d)
        counters = self._counters(layouts, rows.capacity, rows)
        self.parts.append(Part(layouts, counters, rows, [anywhere] * len(layouts)))
        self._commit(rows, counters)
        columns = [
            self._target(layout, rows, not self._is_direct(layout, inputs) or layout.column.capacity < rows.capacity)
            for layout, inputs in zip(layouts, reusable, strict=True)
        ]
        return Table("out", tuple(columns), rows, form.is_tuple)

    def dynamic_result(
        self, forms: Sequence[Form], capacity: int, is_vector: bool, reusable: Sequence[Sequence[Sequence[Column]]]
    ) -> tuple[Argument, list[Table]]:
        parts = [self._next_part(form, capacity, is_vector, False) for form in forms]
        layouts = [layout for part in parts for layout in part]
        if is_vector and not any(layout.counted for layout in layouts):
            raise ArgumentTypeError("the result's length is found on the device, so out must be a Vector")
        counters = self._counters(layouts, capacity, object())
        if any(counter.must_match for counter in counters):
            raise ArgumentError("out has only some columns of a Vector, and its length would change: pass them all")
        self.parts += [Part(part, counters, None, over) for part, over in zip(parts, reusable, strict=True)]

        room, *rooms = (min(layout.column.capacity, capacity) for layout in layouts)
        inputs = [columns for part in reusable for columns in part]
        direct = [self._is_direct(layout, columns) for layout, columns in zip(layouts, inputs, strict=True)]
        # A kernel that may overwrite an input also promises to commit only when all its blocks have read the count.
        in_place = {c.count for columns in inputs for column in columns if (c := self._counted(column))}
        counts_are_safe = all(counter.count in in_place or not self._is_read(counter) for counter in counters)
        if all(other == room for other in rooms) and len(counters) <= 2 and all(direct) and counts_are_safe:
            rows = Length(room, tuple(counter.count for counter in counters[:1] if counter.count))
            sink = self._plan.sink(rows.capacity, counters)
            columns = iter([layout.column for layout in layouts])
        else:
            rows, sink = self._plan.scratch_length(capacity)
            self._found.append(Length(2**63 - 1, rows.counts))
            self._commit(self._found[-1], counters)
            staged = [
                not is_direct or layout.column.capacity < capacity
                for layout, is_direct in zip(layouts, direct, strict=True)
            ]
            columns = iter([self._target(layout, rows, stage) for layout, stage in zip(layouts, staged, strict=True)])
        return sink, [Table("out", tuple(next(columns) for _ in form.dtypes), rows, form.is_tuple) for form in forms]

    def deliver(self, checks: Sequence[tuple[Length, Ref | None]]) -> None:
        """Add the launches that follow the algorithm's own, and check the lengths in `checks`."""
        assert len(self.parts) == len(self.given), "the planner must declare every part of its result"
        own_launches = len(self._plan.steps)
        for rows, source, target in self._copies:
            moves.move(self._plan, rows, source, target)
        for rows, counters in self._commits.items():
            # The last launch may still be reading an input's count, and only the same number can be stored over it.
            rides = all(not self._is_read(x) or (x.count in rows.counts and not self._is_an_array(x)) for x in counters)
            rides &= rows not in self._found or len(self._plan.steps) > own_launches
            for start in range(0, len(counters), 2):
                self._plan.add_count_update(rows, counters[start : start + 2], on=-1 if rides else None)
        for rows, site in reversed(checks):
            if (site or rows not in self._commits) and not rows.folded:
                self._plan.add_count_update(rows, on=0, site=site)

    def _next_part(self, form: Form, capacity: int, is_vector: bool, is_0d: bool) -> list[Layout]:
        shapes = [() if is_0d else (capacity, *row) for row in form.row_shapes]
        layouts = self.given[len(self.fresh)]
        if layouts is None:
            self.fresh.append(self._allocate(form, shapes, is_vector))
            return self.fresh[-1].layouts  # type: ignore[union-attr]
        self.fresh.append(None)
        if len(layouts) != len(shapes):
            raise ArgumentError(f"{layouts[0].name} has {len(layouts)} columns, and the result has {len(shapes)}")
        for layout, dtype, shape in zip(layouts, form.dtypes, shapes, strict=True):
            if layout.dtype != dtype:
                raise ArgumentTypeError(f"{layout.name} has dtype {layout.dtype}, and the result has {dtype}")
            if is_0d:
                fits = not layout.counted and layout.shape in ((), (1,))
            else:
                enough = layout.counted or (layout.column.capacity >= capacity if is_vector else layout.shape == shape)
                fits = bool(enough and layout.shape and layout.shape[1:] == shape[1:])
            if not fits:
                what = "is a Vector of shape" if layout.counted else "has shape"
                raise ArgumentError(f"{layout.name} {what} {layout.shape}, and the result needs {shape}")
        return layouts

    def _allocate(self, form: Form, shapes: Sequence[Shape], is_vector: bool) -> Fresh:
        pairs = list(zip(form.dtypes, shapes, strict=True))
        addresses = [self._plan.allocate(math.prod(shape) * dtype.itemsize).address for dtype, shape in pairs]
        header = self._plan.allocate(HEADER_BYTES).address if is_vector else None
        layouts = []
        for index, (dtype, shape) in enumerate(pairs):
            counted = Counted(header, header.plus(8), index, len(shapes), True) if header else None
            strides = contiguous_strides(shape, dtype.itemsize)
            layouts.append(Layout("the result", dtype, shape, strides, addresses[index], 0, counted))
        return Fresh(layouts, form.is_tuple, is_vector)

    def _counters(self, layouts: Sequence[Layout], capacity: int, length: object) -> list[Counter]:
        everything = [*layouts, *(layout for part in self.given for layout in part or ())]
        counters = []
        for count, counted in {layout.counted.count: layout.counted for layout in layouts if layout.counted}.items():
            if count in self._lengths:
                if self._lengths[count] != length:
                    raise ArgumentError("results of different lengths cannot be columns of one Vector: give out two")
                continue
            self._lengths[count] = length
            sharing = [
                (c.index, layout.shape[0]) for layout in everything if (c := layout.counted) and c.count == count
            ]
            room = min(capacity, *(room for _, room in sharing))
            self._plan.faults(are_possible=any(layout in part for part in self.given if part for layout in layouts))
            is_partial = len({index for index, _ in sharing}) < counted.width
            keeps_dropped = count in self._input_counts if counted.keeps_dropped is None else counted.keeps_dropped
            counters.append(Counter(count, counted.dropped, room, counted.raises, keeps_dropped, is_partial))
        return counters

    def _commit(self, rows: Length, counters: list[Counter]) -> None:
        if counters:
            self._commits.setdefault(rows, []).extend(counters)

    def _counted(self, column: Column) -> Counted | None:
        return self._inputs[column].counted if column in self._inputs else None

    def _is_direct(self, layout: Layout, reusable: Sequence[Column]) -> bool:
        readers = [column for column in self._inputs if column.address == layout.address and column.size]
        return layout.is_plain and layout.address not in self._input_counts and all(c in reusable for c in readers)

    def _target(self, layout: Layout, rows: Length, staged: bool) -> Column:
        column = layout.column
        if not staged:
            return column
        stage = self._plan.scratch(column.dtype, (rows.capacity, *column.row_shape) if column.shape else ())
        self._copies.append((rows.at_most(column.capacity), stage, column))
        return stage
