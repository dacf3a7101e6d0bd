"""A pass over the record: transforms become `mapped`s in the calls that read them, or merge with their neighbours.

Each rule plans the calls again, and stands only if that saves a launch. So a planner's own checks, of overlaps for
one, decide what is safe within a call. The rules see to what happens between calls.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from poolalgo.algorithms.transform import transform
from poolalgo.backends.interrupts import Deferred
from poolalgo.backends.loops import Entry, overlap
from poolalgo.context import Capture
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import ArgumentError, OutOfMemory
from poolalgo.graphs.replanning import Arguments, Placed, results_of
from poolalgo.graphs.row_wise import RowWise, readers_of
from poolalgo.planning.op import Op

MAX_CALLS = 16  # In one.
MAX_MERGED_COLUMNS = 16
MAX_REPEATED_COST = 24  # Of a function that several readers would each compute.


def fuse(capture: Capture, entries: Sequence[Entry]) -> list[Entry]:
    """Call it when the entries have just been recorded. It does not look into branches and loops."""
    with Deferred(), capture.pool.cache.only_new_blocks(capture) as visible:
        fusion = _Fusion(capture, entries, visible)
        fusion.apply(fusion.fold)
        fusion.apply(fusion.merge, fusion.fold)
    return fusion.record


class _Fusion:
    def __init__(self, capture: Capture, entries: Sequence[Entry], visible: Collection[int]) -> None:
        self.record, self._region, self._visible = list(entries), capture.region, visible

    def apply(self, *rules: Callable[[int, RowWise], bool]) -> None:
        def holds(rule: Callable[[int, RowWise], bool]) -> bool:
            with contextlib.suppress(ArgumentError, OutOfMemory):
                return (maker := RowWise.of(self.record[at])) is not None and rule(at, maker)
            return False

        at = 0
        while at < len(self.record):
            at += not any(map(holds, rules))

    def fold(self, at: int, maker: RowWise) -> bool:
        """Have its readers compute its result, if nothing else can see that."""
        record, op = self.record, maker.op
        readers = readers_of(maker.pieces(maker.targets), record, at + 1, self._visible)
        if not readers or not (sources := maker.sources(0, {}, ())) or _is_wasteful(maker, sources, len(readers)):
            return False
        states = _states(op)
        if any(_changes(entry, op.reads, states) for entry in record[at + 1 : max(readers)]):
            return False
        new, saved = {}, op.launches
        for position, pieces in readers.items():
            reader = cast(Op, record[position])
            replaced = {x.key: sources[x.key] for x in pieces if x.key in sources}
            call = Arguments(reader, 1, replaced, [x.span for x in pieces] + states).same_call()
            new[position] = self._replanned(call, op, reader)
            saved += reader.launches - new[position].launches
        if saved <= 0:
            return False
        for position in range(at + 1, max(readers) + 1):  # Its inputs are now in use until then.
            if isinstance(entry := new.get(position, record[position]), Op):
                record[position] = dataclasses.replace(entry, live=entry.live | op.live)
        del record[at]
        return True

    def merge(self, at: int, first: RowWise) -> bool:
        """Make one transform of it and the next call, if that has the same rows."""
        second = RowWise.of(self.record[at + 1]) if at + 1 < len(self.record) else None
        if second is None or first.targets[0].key[1] != second.targets[0].key[1]:
            return False
        pieces, headers = first.pieces(first.targets), {x.header[0].start for x in first.targets if x.header}
        if (second.counts - headers) | (first.counts if second.counts & headers else set()) != first.counts:
            return False
        written = second.pieces(second.targets)
        if any(overlap(a.span, b.span) and a.key != b.key for a in pieces for b in written):
            return False
        unwritten = [x.span for x in pieces] + _states(first.op)
        if not (earlier := first.sources(0, {}, ())) or not (later := second.sources(1, earlier, unwritten)):
            return False

        resets = [x.span for x in pieces + written]
        targets = {x.key: x for x in results_of(first.op, resets)[0] if self._is_needed(x, first, second, at + 2)}
        targets |= {x.key: x for x in results_of(second.op, resets)[0]}
        # All of the first's sources go in, so that its draws are made and its faults noted.
        columns, places = [*earlier.values(), *later.values()], {key: at for at, key in enumerate([*earlier, *later])}
        if len(columns) > MAX_MERGED_COLUMNS:
            return False

        def both() -> None:
            transform(lambda *row: tuple(row[places[key]] for key in targets), *columns, out=(*targets.values(),))

        merged = self._replanned(both, first.op, second.op)
        if merged.launches >= first.op.launches + second.op.launches:
            return False
        live, made = first.op.live | second.op.live, first.op.made | second.op.made
        self.record[at : at + 2] = [dataclasses.replace(merged, live=live, made=made)]
        return True

    def _is_needed(self, target: Placed, first: RowWise, second: RowWise, start: int) -> bool:
        """Whether a target of the first still has to be written. A Vector is written whole, or not at all."""
        if target.keeps_dropped or (target.header and any(x.header == target.header for x in second.targets)):
            return True
        together = [x for x in first.targets if x.key == target.key or (x.header and x.header == target.header)]
        return readers_of(first.pieces(together), self.record, start, self._visible) != {}

    def _replanned(self, call: Callable[[], Any], earlier: Op, later: Op) -> Op:
        if len(sites := earlier.sites + later.sites) > MAX_CALLS:
            raise ArgumentError("the kernel would take too long to compile")
        (op,), _ = self._region.record(call)
        return dataclasses.replace(op, sites=sites, live=later.live, made=later.made)


def _states(op: Op) -> list[range]:
    """Those of the generators that it draws from."""
    return [state.memory(op.values)[0] for state, *_ in op.plan.draws.values()]


def _changes(entry: Entry, inputs: Sequence[range], states: Sequence[range]) -> bool:
    """Whether it matters that a call with those inputs and states comes before it."""
    if isinstance(entry, Op) and not any(map(entry.touches, states)):
        return any(overlap(a, b) for a in inputs for b in entry.writes + entry.scratch)
    return any(map(entry.touches, inputs))


def _is_wasteful(maker: RowWise, sources: dict[Any, Mapped], readers: int) -> bool:
    """Whether it is better stored than computed that many times."""
    cost = sum(each.program.cost for each in next(iter(sources.values()))._application.with_inner())
    read, written = sum(map(len, set(maker.op.reads))), sum(len(x.span) for x in maker.targets)
    is_heavy = cost > MAX_REPEATED_COST or (readers - 1) * read > (readers + 1) * written
    return readers > 1 and (is_heavy or bool(maker.op.plan.draws))
