"""Element-wise functions: stored by `transform`, or left to their readers by `mapped`."""

from collections.abc import Callable, Sequence
from typing import Any

from poolalgo.arrays.vector import new_call
from poolalgo.backends.dtypes import DType
from poolalgo.backends.faults import site
from poolalgo.dispatch.call import Call
from poolalgo.dispatch.lazy import Application, Mapped
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions import trace
from poolalgo.planning import moves
from poolalgo.planning.operands import Form, Function, Table, broadcast_row_shape
from poolalgo.planning.plan import HostVersion, Plan


def transform(fn: Callable[..., Any], *columns: Any, out: Any = None, stream: Any = None) -> Any:
    """`fn` of each row, in one kernel; a tuple if `fn` returns one. `fn` has a parameter for each column.

    The columns broadcast, as in NumPy.
    """
    call = new_call("transform", stream)
    dtypes: tuple[DType, ...] = ()
    for index, column in enumerate(_unpacked(call, columns)):
        dtypes += call.table(f"columns[{index}]", column, COMPUTED)
    call.function("fn", fn, dtypes)
    return call.run(plan_transform, out)


def mapped(fn: Callable[..., Any], *columns: Any) -> Any:
    """A `transform` that is not stored. Each call that reads it computes it, from the columns as they are then."""
    return mapped_with(new_call("mapped", None), fn, columns)


def mapped_with(call: Call, fn: Callable[..., Any], columns: Sequence[Any], kind: type[Mapped] = Mapped) -> Mapped:
    """The call only checks the columns, and never runs."""
    taken: list[tuple[DType, int]] = []
    for index, column in enumerate(_unpacked(call, columns)):
        call.table(f"columns[{index}]", column, COMPUTED)
        taken += call.last_columns()
    dtypes, ndims = zip(*taken, strict=True)
    program, arguments = trace(fn, dtypes, f"{call.name}: fn")
    application = Application(program, arguments, columns, site(call.name), max(ndims))
    return kind(application, range(len(program.dtypes)), program.is_tuple)


def _unpacked(call: Call, columns: Sequence[Any]) -> Sequence[Any]:
    """Each member of a tuple as a table of its own, since they need not be equally long."""
    if not columns:
        raise ArgumentTypeError(f"{call.name} needs at least one column after fn")
    if tuple not in map(type, columns):
        return columns
    return [x for column in columns for x in (zip(column) if type(column) is tuple and column else [column])]


def plan_transform(plan: Plan, *operands: Any) -> HostVersion:
    tables: tuple[Table, ...] = operands[:-1]
    fn: Function = operands[-1]
    matched, columns = plan.row_tables(*tables), tuple(column for table in tables for column in table)
    rows, row_shape = plan.rows(*matched), broadcast_row_shape("columns", [column.shape for column in columns])
    shape, dtypes = (rows.capacity, *row_shape) if matched[0].shape else (), plan.dtypes(fn.dtypes)
    inputs = plan.broadcast(Table("columns", columns, rows), shape)
    form = Form.of(*dtypes, row_shape=shape[1:], is_tuple=fn.program.is_tuple)
    moves.store(plan, rows, plan.applied(fn, inputs, rows), plan.result(form, rows, over_any=[inputs], is_0d=not shape))

    def on_host(note: Any, *operands: Any) -> Any:
        values = operands[-1](*(column for table in operands[:-1] for column in table))
        return [tuple(column.astype(dtype) for column, dtype in zip(values, dtypes, strict=True))]

    return on_host
