"""A pass over the record: the call that makes a carried value writes it into the carry, and the copy goes."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import cast

from poolalgo.backends.loops import Entry, overlap, works_of
from poolalgo.graphs.carry import COPY
from poolalgo.planning.layouts import Layout
from poolalgo.planning.op import Op
from poolalgo.planning.results import Part
from poolalgo.planning.values import value_of
from poolalgo.storage import HEADER_BYTES

Moves = dict[range, int]  # Where each piece of memory goes.


def forward_copies(entries: Sequence[Entry], visible: Collection[int]) -> list[Entry]:
    """`visible` are the addresses of the capture's blocks that the user's program can still reach."""
    record, at = list(entries), 0
    copies = [entry for entry in record if isinstance(entry, Op) and entry.plan.name == COPY]
    visible = {*visible, *(span.start for copy in copies for span in copy.writes)}
    while at < len(record):
        copy = record[at]
        shorter = _without(record, at, copy, visible) if isinstance(copy, Op) and copy.plan.name == COPY else None
        record, at = (record, at + 1) if shorter is None else (shorter, at)
    return record


def _without(record: list[Entry], at: int, copy: Op, visible: Collection[int]) -> list[Entry] | None:
    """None if the copy has to stay."""
    sources, targets = cast(list[Layout], copy.plan.tables["x"]), copy.plan.results.parts[0].layouts
    moves = _moves(copy, sources, targets) if len(sources) == len(targets) else {}
    if not moves or any(span.start in visible for span in moves):
        return None
    for first in range(at - 1, -1, -1):
        maker = record[first]
        if isinstance(maker, Op) and (places := _places(maker, copy, sources)):
            break
    else:
        return None
    if not _may_write(maker, places, copy, targets):
        return None
    between = record[first + 1 : at]
    if any(work.is_opaque for work in works_of(between)):
        return None
    if any(entry.touches(span) for entry in between for span in copy.writes):
        return None
    later = [*between, *record[at + 1 :]]
    if not all(_can_follow(entry, moves) for entry in later):
        return None
    return [*record[:first], *(_moved(entry, moves) for entry in (maker, *later))]


def _moves(copy: Op, sources: Sequence[Layout], targets: Sequence[Layout]) -> Moves:
    """Empty unless the targets are laid out just as a new result is."""
    moves, values = {}, copy.values
    for source, target in zip(sources, targets, strict=True):
        is_plain = source.is_plain_in(values) and target.is_plain_in(values) and not target.low_bits
        if not is_plain or source.shape_in(values) != target.shape_in(values) or 0 in target.shape_in(values):
            return {}
        (old, *old_counts), (new, *new_counts) = source.memory(values), target.memory(values)
        moves[old] = new.start
        if new_counts:
            if new_counts[0].stop != new_counts[1].start:
                return {}
            moves[range(old_counts[0].start, old_counts[0].start + HEADER_BYTES)] = new_counts[0].start
    return moves


def _places(op: Op, copy: Op, sources: Sequence[Layout]) -> list[tuple[Part, int]]:
    """The part and the column of the op's new results that each source is; empty unless all are."""
    made = {
        tuple(layout.memory(op.values)): (part, index)
        for part, fresh in zip(op.plan.results.parts, op.plan.results.fresh, strict=True)
        for index, layout in enumerate(part.layouts if fresh else ())
    }
    keys = [tuple(source.memory(copy.values)) for source in sources]
    return [made[key] for key in keys] if all(key in made for key in keys) else []


def _may_write(op: Op, places: list[tuple[Part, int]], copy: Op, targets: Sequence[Layout]) -> bool:
    """Whether its launches are right with the targets as those columns: it ignores them, or could work in place."""
    in_place = {
        column
        for (part, index), target in zip(places, targets, strict=True)
        for column in part.overwritable[index]
        if (layout := op.plan.inputs.get(column))
        and layout.is_plain_in(op.values)
        and layout.dtype.itemsize == target.dtype.itemsize
        and layout.memory(op.values) == target.memory(copy.values)
    }
    others = [layout for column, layout in op.plan.inputs.items() if column not in in_place]
    spans = op.writes + [span for layout in others for span in layout.memory(op.values)]
    return not any(overlap(span, target) for span in spans for target in copy.writes)


def _can_follow(entry: Entry, moves: Moves) -> bool:
    """Whether all that it does with the memory can move along. The memory may have served something else since."""
    if not isinstance(entry, Op):
        return not any(map(entry.touches, moves))
    allocated = [value_of(each.address, entry.values) for each in entry.plan.allocations]
    touching = [(span, old) for span in entry.reads + entry.writes for old in moves if overlap(span, old)]
    is_inside = all(old.start <= span.start and span.stop <= old.stop for span, old in touching)
    return is_inside and not any(address in old for address in allocated for old in moves)


def _moved(entry: Entry, moves: Moves) -> Entry:
    if not isinstance(entry, Op):
        return entry
    values = list(entry.values)
    for layout in (*entry.plan.inputs.values(), *entry.plan.outputs):
        for ref in (layout.address, *((layout.counted.count, layout.counted.dropped) if layout.counted else ())):
            for old, new in moves.items():
                if entry.values[ref.slot] in old:
                    values[ref.slot] = entry.values[ref.slot] - old.start + new
    return dataclasses.replace(entry, values=values)
