"""Running a plan's NumPy version, with the counts, overflow and faults that its kernels would give."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.backends.faults import Fault, FaultRecord
from poolalgo.planning.launches import Counter
from poolalgo.planning.operands import Function, Length, Scalar, Table
from poolalgo.planning.plan import HostVersion, Note, Plan, Truncated
from poolalgo.planning.values import Ref


def run_on_host(plan: Plan, operands: Sequence[Any], version: HostVersion, record: FaultRecord, values: Any) -> None:
    note = functools.partial(record.note, plan.site, values[plan.stop.slot])
    for rows in plan.lengths_to_check():
        _check(rows, values, note)
    with np.errstate(all="ignore"):
        results = version(note, *(_on_host(plan, operand, values) for operand in operands))
    # Copied first, since one part may be a view of an input that another part overwrites.
    copies = [tuple(np.array(column) for column in columns) for columns in results]
    for part in plan.results.parts:
        if part.rows is not None and part.counters:
            _check(part.rows, values, note)
    committed: set[Counter] = set()
    for part, columns, result in zip(plan.results.parts, copies, results, strict=True):
        for layout, column in zip(part.layouts, columns, strict=True):
            target, column = np.atleast_1d(layout.view(values), column)
            assert column.dtype == target.dtype, f"the host version gave {column.dtype} for {target.dtype}"
            target[: len(column)] = column[: len(target)]
        for counter in set(part.counters) - committed:
            _commit(counter, result.total if isinstance(result, Truncated) else len(columns[0]), values, note)
            committed.add(counter)


def _word(address: Any, values: Any) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(values[address.slot] + address.offset)


def _length(rows: Length, values: Any) -> int:
    return max(0, min([rows.capacity, *(_word(count, values).value for count in rows.counts)]))


def _check(rows: Length, values: Any, note: Note) -> None:
    counts = [_word(count, values).value for count in rows.counts]
    if counts and counts[0] < 0:
        note(Fault.NEGATIVE_COUNT, counts[0])
    elif counts and (counts[0] > rows.capacity or len(set(counts)) > 1):
        note(Fault.UNEQUAL_COUNTS, counts[0])


def _commit(counter: Counter, total: int, values: Any, note: Note) -> None:
    count, dropped = _word(counter.count, values), _word(counter.dropped, values)
    if counter.must_match:
        if count.value != total:
            note(Fault.UNEQUAL_COUNTS, total)
        return
    lost = max(total - counter.capacity, 0)
    count.value = total - lost
    dropped.value = counter.keeps_dropped * dropped.value + lost
    if lost and counter.raises:
        note(Fault.OVERFLOW, counter.capacity)


def _on_host(plan: Plan, operand: Any, values: Any) -> Any:
    if isinstance(operand, Table):
        rows = _length(plan.lengths[operand.name], values)
        views = [layout.view(values) for layout in plan.tables[operand.name]]
        return tuple(view[:rows] if view.ndim else view for view in views)
    if isinstance(operand, Function):
        inputs = [values[i.slot] if isinstance(i, Ref) else plan.inputs[i].view(values) for i in operand.inputs]
        return lambda *columns: operand.program.evaluate(columns, inputs)
    if isinstance(operand, Scalar) and operand.dtype is not None:
        if isinstance(operand.source, Ref):
            return np.frombuffer(values[operand.source.slot].to_bytes(8, "little"), operand.dtype)[0]
        return plan.inputs[operand.source].view(values).astype(operand.dtype)[()]
    return None
