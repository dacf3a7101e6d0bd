"""Writing numbers that are no array's: `fill`, zeros, and a Vector's one new row."""

from typing import Any

import numpy as np

from poolalgo.backends.declarations import row
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.dispatch.signature import STRIDED
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.memory.pool import PoolCore
from poolalgo.planning import moves
from poolalgo.planning.operands import Form, Length, Scalar, Table
from poolalgo.planning.plan import HostVersion, Plan
from poolalgo.storage import VectorBase

_BYTE = np.dtype(np.uint8)


def fill(out: Any, value: Any, *, stream: Any = None) -> None:
    """Write a number or a 0-d array into every item. For several columns it may be a tuple, with one for each."""
    call = PoolCall("fill", stream)
    width = len(call.table("out", out, STRIDED))
    _take_numbers(call, "value", value if isinstance(value, tuple) else (value,) * width, width)
    call.run(plan_fill, out)


def plan_fill(plan: Plan, old: Table, *values: Scalar) -> HostVersion:
    rows = old.length
    result = plan.result(old.form, rows, over=old, is_0d=not old.columns[0].shape)
    for column, value in zip(result, values, strict=True):
        moves.fill(plan, rows, column, value.cast(column.dtype))
    return lambda note, old, *values: [tuple(map(np.full_like, old, values))]


def append_with(call: PoolCall, vector: VectorBase, items: Any) -> None:
    width = len(call.table("the Vector", vector, STRIDED))
    _take_numbers(call, "row", items if isinstance(items, tuple) else (items,), width)
    call.run(_append, vector)


def _append(plan: Plan, old: Table, *items: Scalar) -> HostVersion:
    if any(old.form.row_shapes):
        raise ArgumentError(f"the Vector's rows have shapes {old.form.row_shapes}, and are no numbers: use extend")
    sink, (result,) = plan.dynamic_result(old.length.capacity, old.form, over=[old])
    moves.move_table(plan, old.length, old, result)
    numbers = row(*(item.cast(dtype) for item, dtype in zip(items, old.dtypes, strict=True)))
    plan.kernel("move.cuh", "append_row", 1, 1)(rows=old.length, items=numbers, target=result, to=sink)
    return lambda note, old, *items: [tuple(map(np.append, old, items))]


def _take_numbers(call: PoolCall, name: str, numbers: tuple[Any, ...], width: int) -> None:
    if len(numbers) != width:
        raise ArgumentError(f"{call.name}: {name} has {len(numbers)} items, and there are {width} columns to write")
    for number in numbers:
        if number is None:
            raise ArgumentTypeError(f"{call.name}: {name} is None; give a number or a 0-d array")
        call.scalar(name, number)


def clear(core: PoolCore, address: int, size: int, stream: StreamState) -> None:
    """Set bytes to zero. In a graph that is a kernel, which unlike a memset can start early, and skip its turn."""
    if stream not in captures:
        core.backend.set_bytes(address, 0, size, stream)
    elif size:
        call = PoolCall("clear", None)
        call.length(size)
        call.run(_clear, core.backend.view(address, (size,), _BYTE))


def _clear(plan: Plan, size: int) -> HostVersion:
    moves.clear(plan, *plan.result(Form.of(_BYTE), Length(size)))
    return lambda note, size: [(np.zeros(size, _BYTE),)]
