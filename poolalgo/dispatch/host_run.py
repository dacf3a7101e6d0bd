"""Running a plan's NumPy version, with the counts, overflow and faults that its kernels would give."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.backends import faults
from poolalgo.backends.faults import Fault
from poolalgo.backends.host import backend as host
from poolalgo.expressions import Program
from poolalgo.planning.launches import Counter
from poolalgo.planning.layouts import Drawn, Formula, FunctionArgument, Given, Layout
from poolalgo.planning.operands import Function, Length, Scalar, Table
from poolalgo.planning.plan import Note, Plan, Truncated
from poolalgo.planning.values import Ref, Size, value_of


def view(layout: Layout, values: Any) -> Any:
    """The array in one call, for NumPy. Only the host back end may read through it."""
    return host.view(value_of(layout.address, values), layout.shape_in(values), layout.dtype, layout.strides)


def run_on_host(plan: Plan, values: Any) -> None:
    reader = _Reader(plan, values)
    note = reader.note_for(None)
    for rows, site in plan.checks:
        _check(rows, values, reader.note_for(site))
    with np.errstate(all="ignore"):
        results = plan.host_version(note, *map(reader.operand, plan.operands))
    # Copied first, since one part may be a view of an input that another part overwrites.
    parts = [result[:1] if isinstance(result, Truncated) else result for result in results]
    copies = [tuple(map(np.array, columns)) for columns in parts]
    for part in plan.results.parts:
        if part.rows is not None and part.counters and not part.rows.folded:
            _check(part.rows, values, note)
    committed: set[int] = set()
    for part, columns, result in zip(plan.results.parts, copies, results, strict=True):
        for layout, column in zip(part.layouts, columns, strict=True):
            target, column = np.atleast_1d(view(layout, values), column)
            assert column.dtype == target.dtype, f"the host version gave {column.dtype} for {target.dtype}"
            target[: len(column)] = column[: len(target)]
        for counter in part.counters:
            if id(counter) not in committed:  # Parts may share one.
                _commit(counter, result.total if isinstance(result, Truncated) else len(columns[0]), values, note)
                committed.add(id(counter))
    for state, draws in plan.draws.items():
        _word(state.plus(8), values).value += len(draws)


def _word(address: Any, values: Any) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(value_of(address, values))


def _length(rows: Length, values: Any) -> int:
    return max(0, min([value_of(rows.capacity, values), *(_word(count, values).value for count in rows.counts)]))


def _check(rows: Length, values: Any, note: Note) -> None:
    counts = [_word(count, values).value for count in rows.counts]
    if counts and counts[0] < 0:
        note(Fault.NEGATIVE_COUNT, counts[0])
    elif counts and counts[0] > value_of(rows.capacity, values):
        note(Fault.UNEQUAL_COUNTS, counts[0], value_of(rows.capacity, values))
    elif others := [count for count in counts if count != counts[0]]:
        note(Fault.UNEQUAL_COUNTS, counts[0], others[0])


def _commit(counter: Counter, total: int, values: Any, note: Note) -> None:
    count, dropped = _word(counter.count, values), _word(counter.dropped, values)
    if counter.must_match:
        if count.value != total:
            note(Fault.UNEQUAL_COUNTS, total, count.value)
        return
    capacity = value_of(counter.capacity, values)
    lost = max(total - capacity, 0)
    count.value = total - lost
    if ctypes.addressof(dropped):
        dropped.value = counter.keeps_dropped * dropped.value + lost
    if lost and counter.raises:
        note(Fault.OVERFLOW, total, capacity)


class _Reader:
    """The operands of one call, for NumPy."""

    def __init__(self, plan: Plan, values: Any) -> None:
        self._plan, self._values = plan, values
        self._mapped: dict[Formula, Any] = {}

    def note_for(self, site: Ref | None) -> Note:
        record, loop, own_site, turn = self._values[self._plan.fault_slots]
        return functools.partial(faults.note, record, loop, self._values[site.slot] if site else own_site, turn)

    def operand(self, operand: Any) -> Any:
        plan, values = self._plan, self._values
        if isinstance(operand, Table):
            return self._columns(given := plan.tables[operand.name], given, _length(plan.lengths[operand.name], values))
        if isinstance(operand, Function):
            return self._function(operand.program, operand.given)
        if isinstance(operand, Scalar) and operand.dtype is not None:
            if isinstance(operand.source, Ref):
                return np.frombuffer(values[operand.source.slot].to_bytes(8, "little"), operand.dtype)[0]
            return self._column(plan.given[operand.source]).astype(operand.dtype)[()]
        return value_of(operand, values) if isinstance(operand, Size) else None

    def _columns(self, given: Sequence[Given], matched: Sequence[Given], rows: int | None = None) -> tuple[Any, ...]:
        """Those among `matched` are cut to `rows`, or else to the shortest."""
        rows = min(len(np.atleast_1d(self._column(x))) for x in matched) if rows is None else rows
        return tuple(self._column(x)[:rows] if x in matched and x.shape else self._column(x) for x in given)

    def _column(self, given: Given) -> Any:
        """Its valid rows."""
        if isinstance(given, Layout):
            array = view(given, self._values)
            return array[: max(_word(given.counted.count, self._values).value, 0)] if given.counted else array
        if (formula := given.formula) not in self._mapped:
            columns = self._columns(formula.columns, formula.row_columns)
            self._mapped[formula] = self._function(formula.program, formula.arguments)(*columns)
        return self._mapped[formula][given.position]

    def _function(self, program: Program, given: Sequence[FunctionArgument]) -> Any:
        record, loop, _, turn = self._values[self._plan.fault_slots]
        arguments = list(map(self._argument, given))

        def note(site: int, *fault: Any) -> None:
            faults.note(record, loop, site, turn, *fault)

        return lambda *columns: program.evaluate(np.broadcast_arrays(*columns), arguments, note)

    def _argument(self, given: FunctionArgument) -> Any:
        if isinstance(given, Drawn):
            return self._column(given.state), self._values[given.offset.slot]
        return self._values[given.slot] if isinstance(given, Ref) else self._column(given)
