"""A Vector inside a Numba kernel: `len(v)`, `v[i]` and `v.push_back(...)`.

Numba calls each overload with the types of the arguments, and compiles the function that it returns.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from numba import TypingError, cuda
from numba.cuda import extending, types

from poolalgo.backends.declarations import Argument, Word
from poolalgo.backends.interface import Shape
from poolalgo.planning.launches import fault_log
from poolalgo.planning.layouts import Counted
from poolalgo.planning.values import Ref
from poolalgo.user_kernels.pointers import row_source

_ANY_ROW_SOURCE = row_source(Counted(Ref(0), Ref(0), 0, 1, True), 0, fault_log(0, 0, 0, 0))
_WORDS = [f"word{index}" for index in range(len(_ANY_ROW_SOURCE.words))]

# A push gets its row from the code that a C++ kernel uses, so overflows and faults are the same.
TAKE_ROW = f"""
#include <poolalgo/vector.cuh>
using namespace poolalgo::detail;
extern "C" __device__ int poolalgo_take_row(i64* row, {", ".join(f"u64 {word}" for word in _WORDS)}) {{
  const u64 words[] = {{{", ".join(_WORDS)}}};
  *row = bit_cast<row_source>(words).take_for_thread();
  return 0;
}}
"""
_take_row = cuda.declare_device("poolalgo_take_row", types.int64(*[types.uint64] * len(_WORDS)))


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, columns: tuple[Any, ...], row_shapes: tuple[Shape, ...], is_whole: bool) -> None:
        self.columns, self.row_shapes, self.is_whole = columns, row_shapes, is_whole
        shown = ", ".join(f"{column.dtype}{shape or ''}" for column, shape in zip(columns, row_shapes, strict=True))
        super().__init__(f"{'Vector' if is_whole else 'PartOfVector'}({shown})")

    @property
    def key(self) -> Any:
        return self.columns, self.row_shapes, self.is_whole


@extending.register_model(VectorType)
class _VectorModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        members = {
            "columns": types.Tuple(vector.columns),
            "count": types.CPointer(types.int64),
            "row_source": types.UniTuple(types.uint64, len(_WORDS)),
        }
        super().__init__(manager, vector, list(members.items()))


for _member in ("columns", "count", "row_source"):
    extending.make_attribute_wrapper(VectorType, _member, f"_{_member}")


def vector_words(columns: Sequence[Word], counted: Counted, capacity: int, faults: Argument) -> list[Word]:
    """The kernel parameters of the members above."""
    return [*columns, counted.count, *row_source(counted, capacity, faults).words]


def _len(v: Any) -> Any:
    if isinstance(v, VectorType):
        return lambda v: max(min(v._count[0], len(v._columns[0])), 0)


def _getitem(v: Any, i: Any) -> Any:
    if isinstance(v, VectorType) and isinstance(i, types.Integer):
        if len(v.columns) == 1:
            return lambda v, i: v._columns[0][_row(v, i)]
        load = _loader(len(v.columns))
        return lambda v, i: load(v._columns, _row(v, i))


def _setitem(v: Any, i: Any, row: Any) -> Any:
    if isinstance(v, VectorType) and isinstance(i, types.Integer):
        if len(v.columns) == 1:
            store = _checked_storer(v, [row])
            return lambda v, i, row: store(v._columns, _row(v, i), (row,))
        store = _checked_storer(v, row if isinstance(row, types.BaseTuple) else [row])
        return lambda v, i, row: store(v._columns, _row(v, i), row)


def _push_back(v: Any, *items: Any) -> Any:
    if not v.is_whole:
        raise TypingError("this is part of a Vector, which grows by whole rows: pass all of it to push to it")
    is_packed = len(items) == 1 and isinstance(items[0], types.StarArgTuple | types.StarArgUniTuple)
    store = _checked_storer(v, items[0] if is_packed else items)  # Numba asks both ways.

    def push_back(v: Any, *items: Any) -> bool:
        row = _take_row(*v._row_source)
        if not 0 <= row < len(v._columns[0]):
            return False
        store(v._columns, row, items)
        return True

    return push_back


# A strict overload would want the annotations on its lambdas too. Only an inlined one may return a view of a row.
extending.overload(len, strict=False)(_len)
extending.overload(operator.getitem, strict=False, inline="always")(_getitem)
extending.overload(operator.setitem, strict=False)(_setitem)
extending.overload_method(VectorType, "push_back")(_push_back)


def _device(function: Any) -> Any:
    return cuda.jit(function, device=True, forceinline=True, debug=False, opt=True)


@_device
def _row(v: Any, i: Any) -> Any:
    """A negative index counts from the last row, where a column's own would count from the capacity."""
    row = types.int64(i)
    return row + len(v) if row < 0 else row


@functools.cache
def _loader(width: int) -> Any:
    """What gives a row of the first `width` columns. They differ in type, so no loop can run over them."""
    if width == 0:
        return _device(lambda columns, row: ())
    load_others, last = _loader(width - 1), width - 1
    return _device(lambda columns, row: load_others(columns, row) + (columns[last][row],))  # noqa: RUF005


def _checked_storer(v: VectorType, items: Any) -> Any:
    if len(items) != len(v.columns):
        raise TypingError(f"a row of this Vector has {len(v.columns)} columns, and {len(items)} items were given")
    for item, shape in zip(items, v.row_shapes, strict=True):
        if len(shape) > 1:
            raise TypingError(f"a row of shape {shape} cannot be assigned whole: make the column's rows 1-D")
        if shape and not (
            item.count == shape[0] if isinstance(item, types.UniTuple) else isinstance(item, types.Array)
        ):
            raise TypingError(f"a column takes an array or a tuple of {shape[0]} numbers of one type, and got {item}")
    return _storer(v.row_shapes)


@functools.cache
def _storer(row_shapes: tuple[Shape, ...]) -> Any:
    """The counterpart of `_loader`."""
    if not row_shapes:
        return _device(lambda columns, row, items: None)
    store_others, last, shape = _storer(row_shapes[:-1]), len(row_shapes) - 1, row_shapes[-1]

    def store_item(columns: Any, row: int, items: Any) -> None:
        store_others(columns, row, items)
        columns[last][row] = items[last]

    def store_items(columns: Any, row: int, items: Any) -> None:
        store_others(columns, row, items)
        for k in range(shape[0]):
            columns[last][row, k] = items[last][k]

    return _device(store_items if shape else store_item)
