"""A Numba kernel's arguments: taking them in, and then their Numba types and kernel parameters."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.cuda import types

from poolalgo.backends.cuda import unofficial
from poolalgo.backends.declarations import Word
from poolalgo.backends.dtypes import DType, to_word
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.layouts import Arrays, Layout
from poolalgo.planning.operands import contiguous_strides
from poolalgo.planning.plan import Plan
from poolalgo.user_kernels.numba_kernels.vector import VectorType, vector_words


class _Number(NamedTuple):
    type: Any
    words: int


class _Memory(NamedTuple):
    is_written: bool
    records: DType | None  # Those of a Numba array, whose interface gives only their size.


class _Tuple(NamedTuple):
    type: type
    items: tuple[Any, ...]


Form = _Number | _Memory | _Tuple  # What an argument's type depends on, beyond the call's signature.


def take(call: PoolCall, name: str, x: Any) -> Form:
    if isinstance(x, tuple):
        return _Tuple(type(x), tuple([take(call, f"{name}[{index}]", item) for index, item in enumerate(x)]))
    if isinstance(x, int | float | complex | enum.Enum | np.number | np.bool_ | np.datetime64):
        return _take_number(call, name, x)
    records = x.dtype if hasattr(x, "__cuda_ndarray__") and x.dtype.names else None
    try:
        call.memory(name, x, True)
    except ArgumentError:  # It is read-only, and Numba will refuse an assignment to it. Any other error comes again.
        call.memory(name, x, False)
        return _Memory(False, records)
    return _Memory(True, records)


def _take_number(call: PoolCall, name: str, x: Any) -> _Number:
    value = np.asarray(x.value if isinstance(x, enum.Enum) else x)[()]
    if not isinstance(value, np.generic) or value.dtype.kind not in "biufcmM" or value.dtype.char in "gG":
        raise ArgumentTypeError(f"{call.name}: {name} does not fit any of Numba's types of number")
    parts = (value.real, value.imag) if isinstance(value, np.complexfloating) else (value,)
    call.numbers += map(to_word, parts)
    return _Number(numba.typeof(x) if isinstance(x, enum.Enum) else _item_type(name, value.dtype), len(parts))


def lower(plan: Plan, form: Form, memory: Iterator[Arrays]) -> tuple[Any, list[Word]]:
    """Its Numba type, and a word for each of the kernel parameters that Numba makes of it."""
    if isinstance(form, _Number):
        return form.type, [next(plan.numbers) for _ in range(form.words)]
    if isinstance(form, _Tuple):
        items = [lower(plan, item, memory) for item in form.items]
        kind = types.BaseTuple.from_types([item for item, _ in items], form.type)
        return kind, [word for _, words in items for word in words]
    layouts = next(memory).layouts
    plan.inputs |= {layout.column: layout for layout in layouts}
    plan.outputs += layouts * form.is_written
    columns = tuple(_array_type(layout, form) for layout in layouts)
    words = [word for x in layouts for word in unofficial.numba_array(x.address, x.dtype.itemsize, x.shape, x.strides)]
    if (counted := layouts[0].counted) is None:
        return columns[0], words
    is_whole = len(layouts) == counted.width
    vector = VectorType(columns, tuple(layout.shape[1:] for layout in layouts), is_whole)
    return vector, vector_words(words, counted, layouts[0].shape[0], plan.faults(are_possible=is_whole))


def _array_type(x: Layout, form: _Memory) -> Any:
    dtype = form.records or x.dtype
    has_odd_step = any(step % dtype.alignment and extent > 1 for extent, step in zip(x.shape, x.strides, strict=True))
    if (has_odd_step or x.low_bits % dtype.alignment) and not x.is_empty:
        raise ArgumentError(f"{x.name} is not aligned to {dtype.alignment} bytes, as {dtype} needs: pass a copy of it")

    def is_contiguous(order: slice) -> bool:
        shape = x.shape[order]
        steps = zip(shape, x.strides[order], contiguous_strides(shape, dtype.itemsize), strict=True)
        return all(step == plain or extent == 1 for extent, step, plain in steps)

    order = "C" if is_contiguous(np.s_[:]) or x.is_empty else "F" if is_contiguous(np.s_[::-1]) else "A"
    return types.Array(_item_type(x.name, dtype), len(x.shape), order, readonly=not form.is_written)


def _item_type(name: str, dtype: DType) -> Any:
    if dtype == np.float16:  # Only Numba's CUDA target has it.
        return types.float16
    try:
        return numba.from_dtype(dtype)
    except numba.NumbaError:
        raise ArgumentTypeError(f"{name} holds {dtype}, which Numba has no type for: pass a view of another") from None
