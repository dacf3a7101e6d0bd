"""The copies behind `copy` and the methods of Vector."""

from typing import Any

import numpy as np

from poolalgo.arrays.filling import fill
from poolalgo.arrays.uploads import host_data, upload
from poolalgo.backends.dtypes import DType, is_number
from poolalgo.context import captures
from poolalgo.dispatch.call import Call, is_scalar
from poolalgo.dispatch.lazy import Mapped
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.dispatch.signature import COMPUTED, STRIDED
from poolalgo.errors import ArgumentError
from poolalgo.planning import moves
from poolalgo.planning.operands import Column, Form, Length, Table, check_cast
from poolalgo.planning.plan import HostVersion, Plan
from poolalgo.storage import VectorBase


def copy_with(call: PoolCall, x: Any, out: Any) -> Any:
    return store(call, _on_device(call, x, out), out)


def store(call: Call, x: Any, out: Any) -> Any:
    """A copy of what is on the device already."""
    call.table("x", x, STRIDED | COMPUTED)
    return call.run(plan_copy, out)


def stored(call_type: type[PoolCall], x: Any, stream: Any) -> Any:
    """`x`, or a tuple of any depth, with a copy in place of each `mapped`."""
    if isinstance(x, Mapped):
        return copy_with(call_type("copy", stream), x, None)
    return tuple(stored(call_type, item, stream) for item in x) if isinstance(x, tuple) else x


def plan_copy(plan: Plan, x: Table) -> HostVersion:
    dtypes, rows = plan.dtypes(x.dtypes), x.length
    form, is_0d = x.form._replace(dtypes=dtypes), not x.columns[0].shape
    if _is_one_launch(x := plan.readable(x, rows)):
        moves.store(plan, rows, x, plan.result(form, rows, over_any=[x], is_0d=is_0d))
    else:
        for source, target in zip(x := plan.stored(x), plan.result(form, rows, over=x, is_0d=is_0d), strict=True):
            if source.dtype == target.dtype:
                moves.move(plan, rows, source, target)
            else:
                moves.convert(plan, rows, _contiguous(plan, rows, source), target)
    return lambda note, x: [tuple(column.astype(dtype) for column, dtype in zip(x, dtypes, strict=True))]


def extend_with(call: PoolCall, vector: VectorBase, x: Any) -> None:
    call.table("the Vector", vector)
    call.table("x", _on_device(call, x, vector), STRIDED | COMPUTED)
    call.run(_extend, vector)


def _extend(plan: Plan, old: Table, x: Table) -> HostVersion:
    if x.require_rows().form.row_shapes != old.form.row_shapes:
        raise ArgumentError(f"x has {_describe(x.form)}, and the Vector has {_describe(old.form)}")
    rows = x.length
    sink, (result,) = plan.dynamic_result(old.length.capacity, old.form, over=[old])
    moves.move_table(plan, old.length, old, result)
    for source, target in zip(x, result, strict=True):
        check_cast("x", source.dtype, target.dtype)
    if _is_one_launch(x := plan.readable(x, rows, skips_rows=True)):
        moves.store(plan, rows, x, result, after=old.length)
    else:
        for source, target in zip(plan.stored(x), result, strict=True):
            if source.dtype != target.dtype:
                source = moves.converted(plan, rows, _contiguous(plan, rows, source), target.dtype)
            moves.move(plan, rows, source, target, after=old.length)
    plan.kernel("move.cuh", "commit_sum", 1, 1)(a=old.length, b=rows, to=sink)

    def on_host(note: Any, old: Any, x: Any) -> Any:
        return [tuple(np.concatenate([a, b.astype(a.dtype)]) for a, b in zip(old, x, strict=True))]

    return on_host


def _is_one_launch(x: Table) -> bool:
    """Whether some columns are computed, and `moves.store` can take them all."""
    first = x.columns[0]
    are_alike = all(len(c.shape) == len(first.shape) and c.row_shape == first.row_shape for c in x)
    return any(c.is_computed for c in x) and are_alike and all(is_number(c.dtype) and not c.strides for c in x)


def _describe(form: Form) -> str:
    return f"{len(form.dtypes)} columns with rows of shape {', '.join(map(str, form.row_shapes))}"


def _contiguous(plan: Plan, rows: Length, column: Column) -> Column:
    if column.strides is None:
        return column
    moves.move(plan, rows, column, packed := plan.scratch(column.dtype, column.shape))
    return packed


def _on_device(call: PoolCall, x: Any, target: Any) -> Any:
    """`x` with its host data uploaded; Python numbers take the dtypes of `target`."""
    is_vector = isinstance(target, VectorBase)
    wanted = getattr(target, "dtype", None) if is_vector or isinstance(target, call.core.backend.array_type) else None

    def column(item: Any, dtype: DType | None) -> Any:
        if isinstance(item, VectorBase | Mapped) or call.core.adopt(f"{call.name}: x", item, call.state) is not None:
            return item
        data, dtype = [item] if is_vector and is_scalar(item) else item, None if hasattr(item, "dtype") else dtype
        if call.state not in captures or not is_scalar(item):
            return upload(call.core, data, dtype, call.state, exactly=True)
        number = host_data(data, dtype, exactly=True)
        fill(array := call.core.empty(number.shape, number.dtype, call.state), number.flat[0])
        return array

    if isinstance(wanted, tuple):
        if isinstance(x, tuple) and len(x) == len(wanted):
            return tuple(map(column, x, wanted))
        wanted = None
    if isinstance(x, tuple) and not all(map(is_scalar, x)):
        return tuple(column(item, None) for item in x)
    return column(x, wanted)
