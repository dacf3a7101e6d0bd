"""Stable selections."""

from typing import Any

import numpy as np

from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.tiles import Tiling, count_dtype, single_pass
from poolalgo.arrays.vector import ArrayCall
from poolalgo.backends.declarations import Argument, Passable, struct
from poolalgo.backends.dtypes import DType, as_dtype, is_float
from poolalgo.errors import ArgumentError
from poolalgo.planning import moves
from poolalgo.planning.operands import Form, Function, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
MIN_BLOCKS_PER_SM = 4
STAGED_BYTES = 128  # For each thread, in shared memory. Wider rows go through their positions.
LOADED_BYTES = 160  # For each thread, in registers.
MAX_ITEMS = 64
MIN_WIDTH = 4

_TESTED_ROWS, _POSITIONS, _DISCARD = Argument("tested_rows"), Argument("positions"), Argument("discard")


def select(values: Any, where: Any, *, out: Any = None, stream: Any = None) -> Any:
    """A Vector of the rows for which `where` holds, in order. `where` is a mask, or a function of the columns."""
    return _take_selection("select", values, where, stream).run(_split, out, 1)


def partition(values: Any, where: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Vectors `(kept, rest)`: the rows for which `where` holds and the others, each in order."""
    return _take_selection("partition", values, where, stream).run(_split, out, 2, parts=2)


def nonzero(mask: Any, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """A Vector of the positions of the items that are not zero, in order."""
    call = ArrayCall("nonzero", stream)
    call.table("mask", mask)
    return call.run(_nonzero, out, None if dtype is None else as_dtype(dtype, "nonzero: dtype"))


def _take_selection(name: str, values: Any, where: Any, stream: Any) -> ArrayCall:
    call = ArrayCall(name, stream)
    dtypes = call.table("values", values)
    if callable(where):
        call.function("where", where, dtypes)
    else:
        call.table("where", where)
    return call


def _split(plan: Plan, values: Table, where: Table | Function, sides: int) -> HostVersion:
    rows = plan.rows(values.require_rows(), where)
    test, tested = _mask_test(where) if isinstance(where, Table) else _function_test(where, values)
    is_direct = values.is_narrow and values.row_bytes <= STAGED_BYTES
    found = [
        plan.dynamic_result(rows.capacity, values.form, over=[values if is_direct else None]) for _ in range(sides)
    ]
    if not is_direct:
        lists = [plan.scratch_table(Form.of(count_dtype(rows.capacity)), rows) for _ in found]
        _launch(plan, rows, test, tested, None, [(sink, table) for (sink, _), table in zip(found, lists, strict=True)])
        for (_, (result,)), table in zip(found, lists, strict=True):
            moves.take(plan, result.length, values, table.columns[0], result)
    elif tested.columns == values.columns and not any(values.form.row_shapes):
        _launch(plan, rows, test, tested, tested, [(sink, result) for sink, (result,) in found])
    else:
        _launch(plan, rows, test, tested, values.bits, [(sink, result.bits) for sink, (result,) in found])

    def on_host(note: Note, columns: Columns, where: Any) -> list[Columns]:
        if callable(where):
            where = where(*(column if column.ndim == 1 else np.empty(len(column)) for column in columns))
        chosen = where[0] != 0
        return [tuple(column[side] for column in columns) for side in (chosen, ~chosen)[:sides]]

    return on_host


def _nonzero(plan: Plan, mask: Table, asked: DType | None) -> HostVersion:
    test, tested = _mask_test(mask)
    rows = plan.rows(mask)
    dtype = index_dtype(plan, asked, rows.capacity - 1)
    sink, (result,) = plan.dynamic_result(rows.capacity, Form.of(dtype))
    _launch(plan, rows, test, tested, None, [(sink, result.bits)])
    return lambda note, mask: [(np.flatnonzero(mask[0] != 0).astype(dtype),)]


def _mask_test(mask: Table) -> tuple[Passable, Table]:
    dtype = mask.single().dtype
    return struct("is_set", significant=(1 << 8 * dtype.itemsize - is_float(dtype)) - 1), mask.bits


def _function_test(where: Function, values: Table) -> tuple[Passable, Table]:
    if len(where.dtypes) != 1:
        raise ArgumentError(f"where returns {len(where.dtypes)} values, and must return one: join them with & or |")
    for index in where.program.reads:
        if values.columns[index].row_shape:
            raise ArgumentError(
                f"where reads a column of shape {values.columns[index].shape}, and can read only 1-D ones: pass a mask"
            )
    # The compiler drops the loads of the columns that the function ignores, so 2-D ones can stand in their places.
    return where, values.numbers


def _launch(
    plan: Plan, rows: Length, test: Passable, tested: Table, moved: Table | None, sides: list[tuple[Argument, Table]]
) -> None:
    """Send the rows of `moved`, or their positions for None, to one side or to two."""
    loaded = [dtype.itemsize for dtype in tested.dtypes + (() if moved is None or moved is tested else moved.dtypes)]
    items = min(STAGED_BYTES // (moved.row_bytes if moved else 2), LOADED_BYTES // max(sum(loaded), 1), MAX_ITEMS)
    tiling = Tiling.fitting(THREADS, MIN_BLOCKS_PER_SM, items, max(16 // max(loaded, default=1), MIN_WIDTH))
    kept, *rest = (struct(to.argument.type.replace("columns", "side"), to=to, end=sink) for sink, to in sides)
    source = _POSITIONS if moved is None else _TESTED_ROWS if moved is tested else moved
    launch = single_pass(plan, "select.cuh", "select", tiling, rows, [count_dtype(rows.capacity)])
    launch(rows=rows, test=test, tested=tested, moved=source, kept=kept, rest=rest[0] if rest else _DISCARD)
