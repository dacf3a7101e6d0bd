"""Stable selections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.tiles import Tiling, count_dtype, single_pass
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import DType, as_dtype, is_float
from poolalgo.dispatch.call import Call
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed, moves
from poolalgo.planning.operands import Column, Form, Function, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
MIN_BLOCKS_PER_SM = 4
STAGED_BYTES = 128  # For each thread, in shared memory. Wider rows go through their positions.
LOADED_BYTES = 160  # For each thread, in registers.
MAX_ITEMS = 64
MIN_WIDTH = 4
COSTLY_ITEMS = 2  # For each thread, of a costly function.
COSTLY_WAVES = 4  # Its tiles are small, and start sooner in blocks of their own.

_DISCARD = Argument("discard")


def select(values: Any, where: Any, *, out: Any = None, stream: Any = None) -> Any:
    """A Vector of the rows for which `where` holds, in order. `where` is a mask, or a function of the columns."""
    return _take_selection("select", values, where, stream).run(_split, out, 1)


def partition(values: Any, where: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Vectors `(kept, rest)`: the rows for which `where` holds and the others, each in order."""
    return _take_selection("partition", values, where, stream).run(_split, out, 2, parts=2)


def nonzero(mask: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """A Vector of the positions of the items that are not zero, in order."""
    call = new_call("nonzero", stream)
    call.table("mask", mask, COMPUTED)
    return call.run(_nonzero, out, None if dtype is None else as_dtype(dtype, "nonzero: dtype"))


def _take_selection(name: str, values: Any, where: Any, stream: Any) -> Call:
    call = new_call(name, stream)
    dtypes = call.table("values", values, COMPUTED)
    if callable(where):
        call.function("where", where, dtypes)
    else:
        call.table("where", where, COMPUTED)
    return call


def _split(plan: Plan, values: Table, where: Table | Function, sides: int) -> HostVersion:
    rows = plan.rows(values.require_rows(), where)
    is_direct = values.is_narrow and values.row_bytes <= STAGED_BYTES
    values = plan.readable(values, rows) if is_direct and not any(values.form.row_shapes) else plan.stored(values)
    mask = plan.readable(where, rows) if isinstance(where, Table) else _applied(plan, where, values, rows)
    read = [values, mask] if is_direct else []
    found = [plan.dynamic_result(rows.capacity, values.form, over_any=read) for _ in range(sides)]
    if is_direct:
        _launch(plan, rows, mask, values.bits.columns, [(sink, result.bits) for sink, (result,) in found])
    else:
        lists = [plan.scratch_table(Form.of(count_dtype(rows.capacity)), rows) for _ in found]
        _launch(plan, rows, mask, (), [(sink, table) for (sink, _), table in zip(found, lists, strict=True)])
        for (_, (result,)), table in zip(found, lists, strict=True):
            moves.take(plan, result.length, values, table.columns[0], result)

    def on_host(note: Note, columns: Columns, where: Any) -> list[Columns]:
        if callable(where):
            where = where(*(column if column.ndim == 1 else np.empty(len(column)) for column in columns))
        chosen = where[0] != 0
        return [tuple(column[side] for column in columns) for side in (chosen, ~chosen)[:sides]]

    return on_host


def _nonzero(plan: Plan, mask: Table, asked: DType | None) -> HostVersion:
    mask.single()
    rows = plan.rows(mask)
    dtype = index_dtype(plan, asked, rows.capacity - 1)
    sink, (result,) = plan.dynamic_result(rows.capacity, Form.of(dtype))
    _launch(plan, rows, mask, (), [(sink, result.bits)])
    return lambda note, mask: [(np.flatnonzero(mask[0] != 0).astype(dtype),)]


def _applied(plan: Plan, where: Function, values: Table, rows: Length) -> Table:
    if len(where.dtypes) != 1:
        raise ArgumentError(f"where returns {len(where.dtypes)} values, and must return one: join them with & or |")
    for index in where.program.reads:
        if values.columns[index].row_shape:
            raise ArgumentError(
                f"where reads a column of shape {values.columns[index].shape}, and can read only 1-D ones: pass a mask"
            )
    first, *others = values  # The mask takes its shape from the first, which is not read unless it is 1-D.
    inputs = [Column(first.dtype, first.shape[:1], first.address), *others]
    return plan.applied(where, values.with_columns(inputs), rows)


def _launch(
    plan: Plan, rows: Length, mask: Table, moved: Sequence[Column], sides: list[tuple[Argument, Table]]
) -> None:
    """Send the rows of `moved`, or their positions if it is empty, to one side or to two."""
    flag = mask.single()
    source = mask.with_columns([flag if is_float(flag.dtype) else flag.bits, *moved])
    loaded = [dtype.itemsize for dtype in computed.loaded_dtypes(source)]
    staged = sum(column.row_bytes for column in moved) or 2
    items = min(STAGED_BYTES // staged, LOADED_BYTES // max(sum(loaded), 1), MAX_ITEMS)
    if is_costly := computed.is_costly(source):
        items = min(items, COSTLY_ITEMS if rows.capacity >= COSTLY_ITEMS * THREADS * plan.multiprocessors else 1)
    tiling = Tiling.fitting(THREADS, MIN_BLOCKS_PER_SM, items, max(16 // max(loaded, default=1), MIN_WIDTH))
    tiling = tiling._replace(waves=COSTLY_WAVES) if is_costly else tiling
    kept, *rest = (struct(to.argument.type.replace("columns", "side"), to=to, end=sink) for sink, to in sides)
    launch = single_pass(plan, "select.cuh", "select", tiling, rows, [count_dtype(rows.capacity)])
    launch(rows=rows, input=computed.reader(source, is_inlined=True), kept=kept, rest=rest[0] if rest else _DISCARD)
