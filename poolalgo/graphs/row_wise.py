"""Recorded calls that a `mapped` can stand for, and the search for who reads what they write."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from poolalgo.algorithms.transform import plan_transform
from poolalgo.arrays.copying import plan_copy
from poolalgo.arrays.filling import plan_fill
from poolalgo.backends.dtypes import is_number
from poolalgo.backends.loops import Entry, overlap, works_of
from poolalgo.dispatch.lazy import Application, Mapped
from poolalgo.expressions import trace
from poolalgo.expressions.values import current
from poolalgo.graphs.replanning import Arguments, Placed, results_of
from poolalgo.planning.op import Op
from poolalgo.planning.values import Ref, value_of


class Piece(NamedTuple):
    """Memory that a call writes: a column, or a word of a Vector's header."""

    key: Any  # A column's, or for both words the span of the count.
    span: range
    block: int | None  # The address of the capture's block that it fills, if it is such.


@dataclasses.dataclass(frozen=True)
class RowWise:
    """A transform, a fill or a copy that writes `targets`, with all its rows and no others."""

    op: Op
    targets: list[Placed]
    counts: frozenset[int]  # The addresses of those that its rows have.

    @classmethod
    def of(cls, entry: Entry) -> "RowWise | None":
        if not isinstance(entry, Op) or entry.plan.planner not in (plan_transform, plan_fill, plan_copy):
            return None
        (part,), (targets,) = entry.plan.results.parts, results_of(entry)
        assert part.rows is not None
        capacity = value_of(part.rows.capacity, entry.values)
        counts = frozenset(value_of(count, entry.values) for count in part.rows.counts)
        if not all(is_number(x.dtype) and x.span for x in targets):
            return None
        fits = all(bool(x.header) == bool(counts) and x.lengths in ((), (capacity,)) for x in targets)
        may_differ = [x for x in part.counters if (x.keeps_dropped or x.must_match) and (x.count,) != part.rows.counts]
        return cls(entry, targets, counts) if fits and not may_differ and len(counts) <= 2 else None

    def pieces(self, targets: Sequence[Placed]) -> list[Piece]:
        """A Vector that it changes in place keeps its header."""
        places: list[tuple[Any, range, int]] = [(x.key, x.span, x.span.start) for x in targets]
        for count, dropped in {tuple(x.header) for x in targets if x.header and not x.keeps_dropped}:
            places += (count, count, count.start), (count, dropped, dropped.start - 8)
        return [Piece(key, span, at if at in self.op.live | self.op.made else None) for key, span, at in places]

    def sources(
        self, turn: int, replaced: Mapping[Any, Mapped], unwritten: Sequence[range]
    ) -> dict[Any, Mapped] | None:
        """A `mapped` for the key of each target. The arguments are those of `Arguments`."""
        op, plan, arguments = self.op, self.op.plan, Arguments(self.op, turn, replaced, unwritten)
        dtypes = tuple(x.dtype for x in self.targets)
        if plan.planner is plan_transform:
            *tables, (_, _, program, given) = plan.arguments
            application = arguments.application(
                program, given, [x for each in tables for x in each.items], op.sites[-1]
            )
        else:
            columns = [arguments.column(x) for x in plan.arguments[0].items]
            values = [each.items[0] for each in plan.arguments[1:]]

            def one_row(*items: Any) -> Any:
                return tuple(map(number, values, dtypes)) if values else items

            def number(x: Any, dtype: Any) -> Any:
                assert current.tracer is not None
                if isinstance(x, Ref):
                    return current.tracer.argument("scalar", dtype, op.values[x.slot])
                return current.tracer.convert(arguments.scalar(x), dtype)

            traced = trace(one_row, tuple(x.dtype for x in columns), plan.name)
            application = Application(*traced, columns, op.sites[-1], columns[0].ndim)
        if application.program.dtypes != dtypes or any(x.ndim != application.ndim for x in self.targets):
            return None
        return {x.key: Mapped(application, (index,), False) for index, x in enumerate(self.targets)}


def readers_of(
    pieces: Sequence[Piece], record: Sequence[Entry], start: int, visible: Collection[int]
) -> dict[int, Sequence[Piece]] | None:
    """The calls from `start` on that read the pieces, by position, each with those that still hold what was written.

    None unless each piece is freed or overwritten, and nothing but our own calls can see it until then. `visible` are
    the capture's blocks that outlast the record.
    """
    readers = {}
    for at in range(start, len(record)):
        if isinstance(entry := record[at], Op):
            pieces = [x for x in pieces if x.block is None or x.block in entry.live]
        if not pieces:
            break
        if any(work.is_opaque for work in works_of([entry])):
            return None
        if not any(entry.touches(x.span) for x in pieces):
            continue
        if not isinstance(entry, Op):
            return None
        if any(overlap(x.span, span) for x in pieces for span in entry.reads):
            readers[at] = pieces
        overwritten = _overwritten(entry)
        pieces = [x for x in pieces if x.key not in overwritten]
        if any(overlap(x.span, span) for x in pieces for span in entry.writes + entry.scratch):
            return None
    return None if any(x.block is None or x.block in visible for x in pieces) else readers


def _overwritten(op: Op) -> set[Any]:
    """The keys of what it replaces whole. What lies past a Vector's count is nobody's."""
    keys: set[Any] = set()
    for part, columns in zip(op.plan.results.parts, results_of(op), strict=True):
        keys |= {x.key for x in columns if x.header or (part.rows is not None and not part.rows.counts)}
        counts = {value_of(counter.count, op.values) for counter in part.counters if not counter.must_match}
        keys |= {x.header[0] for x in columns if x.header and x.header[0].start in counts}
    return keys
