"""Element-wise functions."""

import math
from collections.abc import Callable
from typing import Any

from poolalgo.arrays.vector import ArrayCall
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.operands import Form, Function, Table
from poolalgo.planning.plan import HostVersion, Plan

THREADS = 256


def transform(fn: Callable[..., Any], *columns: Any, out: Any = None, stream: Any = None) -> Any:
    """`fn` of each row, in one kernel; a tuple if `fn` returns one. `fn` has a parameter for each column."""
    if not columns:
        raise ArgumentTypeError("transform needs at least one column after fn")
    call = ArrayCall("transform", stream)
    dtypes: tuple[Any, ...] = ()
    for index, column in enumerate(columns):
        dtypes += call.table(f"columns[{index}]", column)
    call.function("fn", fn, dtypes)
    return call.run(_transform, out)


def _transform(plan: Plan, *operands: Any) -> HostVersion:
    tables: tuple[Table, ...] = operands[:-1]
    fn: Function = operands[-1]
    rows = plan.rows(*tables)
    inputs = tables[0].with_columns([column for table in tables for column in table])
    shape = inputs.columns[0].shape
    if any(column.row_shape != shape[1:] or len(column.shape) != len(shape) for column in inputs):
        raise ArgumentError(f"the columns have shapes {[column.shape for column in inputs]}, and must have one shape")
    dtypes = plan.dtypes(fn.dtypes)
    form = Form.of(*dtypes, row_shape=shape[1:], is_tuple=fn.program.is_tuple)
    result = plan.result(form, rows, over_any=tables, is_0d=not shape)
    width, widest = math.prod(shape[1:]), max(dtype.itemsize for dtype in inputs.numbers.dtypes + dtypes)
    items = 16 // widest if widest < 8 else 4
    grid = plan.grid(rows.capacity * width, THREADS * items, 16 if rows.counts else None)
    launch = plan.kernel("transform.cuh", "transform", grid, THREADS, [items])
    launch(rows=rows, width=width, function=fn, input=inputs.numbers, out=result)

    def on_host(note: Any, *operands: Any) -> Any:
        values = operands[-1](*(column for table in operands[:-1] for column in table))
        return [tuple(column.astype(dtype) for column, dtype in zip(values, dtypes, strict=True))]

    return on_host
