"""Running a plan's NumPy version, with the counts, overflow and faults that its kernels would give."""

import ctypes
import functools
from typing import Any

import numpy as np

from poolalgo.backends import faults
from poolalgo.backends.faults import Fault
from poolalgo.backends.host import backend as host
from poolalgo.planning.launches import Counter
from poolalgo.planning.layouts import Layout
from poolalgo.planning.operands import Function, Length, Scalar, Table
from poolalgo.planning.plan import Note, Plan, Truncated
from poolalgo.planning.values import Ref, Size, value_of


def view(layout: Layout, values: Any) -> Any:
    """The array in one call, for NumPy. Only the host back end may read through it."""
    return host.view(value_of(layout.address, values), layout.shape_in(values), layout.dtype, layout.strides)


def run_on_host(plan: Plan, values: Any) -> None:
    note = functools.partial(faults.note, *values[plan.fault_slots])
    for rows in plan.checks:
        _check(rows, values, note)
    with np.errstate(all="ignore"):
        results = plan.host_version(note, *(_on_host(plan, operand, values) for operand in plan.operands))
    # Copied first, since one part may be a view of an input that another part overwrites.
    parts = [result[:1] if isinstance(result, Truncated) else result for result in results]
    copies = [tuple(map(np.array, columns)) for columns in parts]
    for part in plan.results.parts:
        if part.rows is not None and part.counters:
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
    dropped.value = counter.keeps_dropped * dropped.value + lost
    if lost and counter.raises:
        note(Fault.OVERFLOW, total, capacity)


def _on_host(plan: Plan, operand: Any, values: Any) -> Any:
    if isinstance(operand, Table):
        rows = _length(plan.lengths[operand.name], values)
        views = [view(layout, values) for layout in plan.tables[operand.name]]
        return tuple(array[:rows] if array.ndim else array for array in views)
    if isinstance(operand, Function):
        inputs = [values[i.slot] if isinstance(i, Ref) else view(plan.inputs[i], values) for i in operand.inputs]
        return lambda *columns: operand.program.evaluate(columns, inputs)
    if isinstance(operand, Scalar) and operand.dtype is not None:
        if isinstance(operand.source, Ref):
            return np.frombuffer(values[operand.source.slot].to_bytes(8, "little"), operand.dtype)[0]
        return view(plan.inputs[operand.source], values).astype(operand.dtype)[()]
    return value_of(operand, values) if isinstance(operand, Size) else None
