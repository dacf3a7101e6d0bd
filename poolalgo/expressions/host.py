"""Runs instructions in NumPy, for all rows at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import is_mixed_64
from poolalgo.backends.faults import Fault
from poolalgo.expressions.host_ufuncs import compute
from poolalgo.expressions.instructions import CHECKS, DRAWS, SEARCHES, Instruction
from poolalgo.expressions.philox import Stream

Array = NDArray[Any]
Note = Callable[[int, Fault, int, int], None]  # Takes a site, the kind of fault, the bad value and its bound.
Code = list[tuple[int, Instruction]]


def evaluate(
    code: dict[int, Instruction],
    results: tuple[int, ...],
    columns: Sequence[Array],
    arguments: Sequence[Any],
    note: Note | None,
) -> tuple[Array, ...]:
    shape = columns[0].shape if len(columns) else ()
    size = math.prod(shape)
    # A value has one axis, with an item for each row or one for all. A NumPy scalar would have rules of its own.
    values: dict[int, Array] = {}
    shared: dict[int, Any] = {}
    for slot, (op, dtype, _, source) in code.items():
        if op in ("column", "array"):
            values[slot] = np.reshape((columns if op == "column" else arguments)[source], -1)
        elif op == "scalar":
            values[slot] = np.array([arguments[source]], f"u{dtype.itemsize}").view(dtype)
        elif op in ("table", "stream"):
            shared[slot] = arguments[source] if op == "table" else Stream(*arguments[source], size)  # type: ignore[call-arg]
    rest = [(slot, entry) for slot, entry in code.items() if entry.source < 0]
    with np.errstate(all="ignore"):
        _Rows(np.arange(size) if shared else np.broadcast_to(0, size), values, shared, note).run(rest, results)
    return tuple(np.broadcast_to(values[slot], size).copy().reshape(shape) for slot in results)


class _Rows:
    """The rows that reach some code, by their positions, and their values. `shared` has the tables and streams."""

    def __init__(self, rows: Array, values: dict[int, Array], shared: dict[int, Any], note: Note | None) -> None:
        self.rows, self.values, self.shared, self.note = rows, values, shared, note

    def run(self, code: Code, results: Sequence[int]) -> None:
        last_use = {operand: slot for slot, entry in code for operand in entry.operands if operand not in results}
        ends = {entry.operands[0]: at for at, (_, entry) in enumerate(code) if entry.op == "end"}
        at = 0
        while at < len(code):
            slot, entry = code[at]
            if entry.op == "loop":
                self._loop(slot, entry, code[at + 1 : ends[slot]], code[ends[slot]][1])
                at = ends[slot]
            else:
                self.values[slot] = self._value(entry)
                for operand in entry.operands:
                    if last_use.get(operand) == slot:
                        self.values.pop(operand, None)
            at += 1

    def _loop(self, slot: int, loop: Instruction, body: Code, end: Instruction) -> None:
        values, width = self.values, len(end.operands) // 2
        carried, following = end.operands[1 : 1 + width], end.operands[1 + width :]
        index, stop = (self._for_each_row(values[bound]).copy() for bound in loop.operands)
        values |= {old: self._for_each_row(values[old]).copy() for old in carried}
        outer = {operand for _, entry in (*body, (0, end)) for operand in entry.operands if operand in values}
        active = np.flatnonzero(index < stop)
        while len(active):
            own = {x: values[x][active] if len(values[x]) == len(index) else values[x] for x in outer}
            _Rows(self.rows[active], own := own | {slot: index[active]}, self.shared, self.note).run(body, following)
            for old, new in zip(carried, following, strict=True):
                values[old][active] = own[new]
            index[active] += 1
            active = active[index[active] < stop[active]]

    def _value(self, entry: Instruction) -> Array:
        op, dtype, slots, _ = entry
        operands = [self.shared[slot] if slot in self.shared else self.values[slot] for slot in slots]
        if op in DRAWS:
            return getattr(operands[0], op)(self.rows, dtype, *operands[1:])
        if op in CHECKS:
            return self._gather(*operands) if op == "gather" else self._check(*operands)
        if op in SEARCHES:
            return _search(op, *operands)
        if op == "size":
            return np.array([len(operands[0])], dtype)
        return operands[0] if op in ("carried", "final") else compute(op, dtype, operands)

    def _gather(self, table: Array, index: Array, tag: Array) -> Array:
        is_inside = self._check((index >= 0) & (index < len(table)), index, np.array([len(table)]), tag)
        items = np.zeros(len(index), table.dtype)
        items[is_inside] = table[index[is_inside]]
        return items

    def _check(self, holds: Array, value: Array, bound: Array, tag: Array) -> Array:
        for at in np.flatnonzero(~self._for_each_row(holds))[:1]:
            assert self.note is not None
            site, kind = divmod(int(tag[0]), 256)
            self.note(site, Fault(kind), *(int(self._for_each_row(x)[at]) for x in (value, bound)))
        return holds

    def _for_each_row(self, x: Array) -> Array:
        return np.broadcast_to(x, len(self.rows))


def _search(op: str, table: Array, x: Array) -> Array:
    common = object if is_mixed_64(table.dtype, x.dtype) else x.dtype if x.dtype.kind in "biuf" else "f4"
    table, x, is_right = table.astype(common, copy=False), x.astype(common), "right" in op
    if op.endswith("descending"):
        return len(table) - np.searchsorted(table[::-1], x, "left" if is_right else "right")
    return np.searchsorted(table, x, "right" if is_right else "left")
