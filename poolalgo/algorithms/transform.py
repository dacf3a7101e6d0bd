"""Element-wise functions: stored by `transform`, or left to their readers by `mapped`."""

from collections.abc import Callable, Sequence
from typing import Any

from poolalgo.arrays.vector import ArrayCall
from poolalgo.backends.faults import site
from poolalgo.dispatch.call import Call
from poolalgo.dispatch.lazy import Application, Mapped
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions import trace
from poolalgo.planning import moves
from poolalgo.planning.operands import Form, Function, Table
from poolalgo.planning.plan import HostVersion, Plan


def transform(fn: Callable[..., Any], *columns: Any, out: Any = None, stream: Any = None) -> Any:
    """`fn` of each row, in one kernel; a tuple if `fn` returns one. `fn` has a parameter for each column."""
    call = ArrayCall("transform", stream)
    call.function("fn", fn, _take_columns(call, columns))
    return call.run(plan_transform, out)


def mapped(fn: Callable[..., Any], *columns: Any) -> Any:
    """A `transform` that is not stored. Each call that reads it computes it, from the columns as they are then."""
    return mapped_with(Call("mapped", None), fn, columns)


def mapped_with(call: Call, fn: Callable[..., Any], columns: Sequence[Any]) -> Mapped:
    """The call only checks the columns, and never runs."""
    program, arguments = trace(fn, _take_columns(call, columns), f"{call.name}: fn")
    first = columns[0][0] if isinstance(columns[0], tuple) else columns[0]
    ndim = first.ndim if isinstance(first, Mapped) else len(call.signature[0][3][2])
    application = Application(program, arguments, columns, site(call.name), ndim)
    return Mapped(application, range(len(program.dtypes)), program.is_tuple)


def _take_columns(call: Call, columns: Sequence[Any]) -> tuple[Any, ...]:
    if not columns:
        raise ArgumentTypeError(f"{call.name} needs at least one column after fn")
    dtypes: tuple[Any, ...] = ()
    for index, column in enumerate(columns):
        dtypes += call.table(f"columns[{index}]", column, COMPUTED)
    return dtypes


def plan_transform(plan: Plan, *operands: Any) -> HostVersion:
    tables: tuple[Table, ...] = operands[:-1]
    fn: Function = operands[-1]
    rows = plan.rows(*tables)
    inputs = Table("columns", tuple(column for table in tables for column in table), rows).require_one_shape()
    shape, dtypes = inputs.columns[0].shape, plan.dtypes(fn.dtypes)
    form = Form.of(*dtypes, row_shape=shape[1:], is_tuple=fn.program.is_tuple)
    moves.store(plan, rows, plan.applied(fn, inputs, rows), plan.result(form, rows, over_any=tables, is_0d=not shape))

    def on_host(note: Any, *operands: Any) -> Any:
        values = operands[-1](*(column for table in operands[:-1] for column in table))
        return [tuple(column.astype(dtype) for column, dtype in zip(values, dtypes, strict=True))]

    return on_host
