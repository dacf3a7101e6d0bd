"""An array whose length lives on the device."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np

from poolalgo.arrays.checks import device_array, whole_number
from poolalgo.arrays.copying import copy_with, extend_with
from poolalgo.arrays.filling import append_with, clear
from poolalgo.arrays.transfers import read_count, to_host
from poolalgo.backends.dtypes import DType, as_dtype
from poolalgo.backends.interface import Array, Shape
from poolalgo.context import FrontEnd, captures, refuse_in_capture, stream_for
from poolalgo.dispatch.call import Call
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.memory.holdings import Holdings
from poolalgo.memory.pool import current_core
from poolalgo.storage import HEADER, HEADER_BYTES, Rows, VectorBase

_ROW_SHAPE = "poolalgo.row_shape"


class Vector(VectorBase):
    """Room for `capacity` items, of which the first `count` are valid; `count` stays on the device.

    A tuple of dtypes gives columns with one count, and such a Vector unpacks into them. On overflow the first items
    stay and `dropped` counts the rest; with on_overflow="raise" the next wait also raises CapacityError.
    """

    __slots__ = ()

    def __init__(self, capacity: int, dtype: Any, *, on_overflow: str = "raise", stream: Any = None) -> None:
        capacity, raises = whole_number("capacity", capacity), _raises(on_overflow)
        items = [_item(each) for each in (dtype if isinstance(dtype, tuple) else (dtype,))]
        if not items:
            raise ArgumentError("dtype is an empty tuple: a Vector needs at least one column")
        core = current_core()
        state = stream_for(core.backend, stream)
        columns = [core.empty((capacity, *shape), each, state) for each, shape in items]
        self._rows = Rows(core.backend, columns, _zero_header(stream), raises)
        self._indices, self._is_tuple = range(len(columns)), isinstance(dtype, tuple)

    @classmethod
    def wrap(cls, data: Any, count: Any, *, on_overflow: str = "raise", stream: Any = None) -> Self:
        """A Vector over your own array, or tuple of arrays, and your own one-item int64 array as its count."""
        raises, backend = _raises(on_overflow), current_core().backend
        columns = [device_array("data", x, stream) for x in (data if isinstance(data, tuple) else (data,))]
        count = device_array("count", count, stream)
        if count.dtype != np.int64 or count.size != 1 or backend.address_of(count) % 8:
            raise ArgumentTypeError(
                f"count has dtype {count.dtype} and shape {count.shape}; it must be one aligned int64"
            )
        if len({x.shape[:1] for x in columns}) != 1 or not columns[0].shape:
            raise ArgumentError(f"data has shapes {[x.shape for x in columns]}; its columns must be equally long")
        rows = Rows(backend, columns, _zero_header(stream), raises, count)
        return cls._over(rows, range(len(columns)), isinstance(data, tuple))

    @property
    def data(self) -> Any:
        """The whole array, or a tuple of them. What lies past `count` is unspecified."""
        return self._each()

    @property
    def count(self) -> Array:
        """The length, as a 0-d int64 array on the device."""
        return self._rows.backend.unread(self._rows.count) if captures else self._rows.count

    @property
    def dropped(self) -> Array:
        """How many items did not fit since the contents were last cleared or replaced; 0-d int64."""
        return self._rows.dropped

    @property
    def capacity(self) -> int:
        return self._rows.capacity

    @property
    def dtype(self) -> Any:
        """That of its items, or a tuple of them. If rows have a shape, it carries that along to `Vector`."""
        return self._each(lambda x: np.dtype(x.dtype, metadata={_ROW_SHAPE: x.shape[1:]}) if x.ndim > 1 else x.dtype)

    def clear(self, *, stream: Any = None) -> None:
        """Set `count` and `dropped` to 0."""
        rows, core = self._whole("clear"), current_core()
        backend = core.backend
        backend.check_device("the Vector", rows.backend.device)
        state = stream_for(backend, stream)
        clear(core, backend.address_of(rows.header), HEADER_BYTES, state)
        if rows.users_count is not None:
            clear(core, backend.address_of(rows.users_count), 8, state)
            core.wrote([rows.users_count], state)
        core.keep(rows.memory, state)

    def extend(self, x: Any, *, stream: Any = None) -> None:
        """Append the rows of an array, a Vector, host data, or a tuple of them with one for each column."""
        self._whole("extend")
        extend_with(ArrayCall("Vector.extend", stream), self, x)

    def append(self, row: Any, *, stream: Any = None) -> None:
        """Append one row: a number or a 0-d array, or a tuple of them with one for each column."""
        self._whole("append")
        append_with(ArrayCall("Vector.append", stream), self, row)

    def assign(self, x: Any, *, stream: Any = None) -> None:
        """Replace the contents with `x`, which is anything that `extend` takes."""
        copy_with(ArrayCall("Vector.assign", stream), x, self)

    def reserve(self, n: int, *, stream: Any = None) -> None:
        """Grow the capacity to at least `n`. The items move, so earlier views of `data` go stale."""
        refuse_in_capture("Vector.reserve")
        if whole_number("n", n) > self.capacity:
            self._check_movable()
            self._move(n, stream)

    def _check_movable(self, ignored: Holdings | None = None) -> None:
        rows = self._rows
        if rows.users_count is not None:
            raise StateError("this Vector wraps your own memory and cannot move: wrap a larger array")
        spans = [rows.backend.span_of(x) for x in (*rows.columns, rows.header)]
        if any(graph.uses(span) for graph in list(current_core().graphs) if graph is not ignored for span in spans):
            raise StateError("a graph uses this Vector's memory: close the graph, reserve, and capture again")

    def _move(self, n: int, stream: Any) -> None:
        rows, core = self._rows, current_core()
        state = stream_for(core.backend, stream)
        columns = [core.empty((n, *x.shape[1:]), x.dtype, state) for x in rows.columns]
        copy_with(ArrayCall("Vector.reserve", stream), tuple(rows.columns), tuple(x[: self.capacity] for x in columns))
        rows.move_to(columns)

    def trim(self, *, stream: Any = None) -> Any:
        """Wait for the count, and return the valid part as a view, or a tuple of views."""
        count = read_count(self, stream, "Vector.trim")
        return self._each(lambda column: column[:count])

    def _whole(self, what: str) -> Rows:
        if len(self._indices) < len(self._rows.columns):
            raise ArgumentError(f"this is one column of a Vector, which changes by whole rows: call {what} on that")
        return self._rows

    def __iter__(self) -> Iterator["Vector"]:
        if not self._is_tuple:
            self._refuse()
        return iter([self._over(self._rows, (index,), False) for index in self._indices])

    def __getitem__(self, column: int) -> "Vector":
        if not self._is_tuple or not isinstance(column, int):
            self._refuse()
        return self._over(self._rows, (self._indices[column],), False)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ArgumentTypeError(
            "a Vector's length is on the device, and reading it means a wait: use to_host(v) or v.trim() for that, "
            "or v.count, v.data and poolalgo.cond to stay on the device"
        )

    __len__ = __bool__ = __array__ = __dlpack__ = __dlpack_device__ = _refuse

    def __copy__(self) -> Self:
        """Another name for the same rows."""
        return self._over(self._rows, self._indices, self._is_tuple)

    def __reduce__(self) -> tuple[Any, ...]:
        """It waits. Pickles outlive releases, so they name only this class."""
        rows, dropped = to_host((self, self.dropped))
        dtype = self._each(lambda column: np.dtype((column.dtype, column.shape[1:])))
        return type(self), (self.capacity, dtype), (rows, int(dropped), self._rows.raises)

    def __setstate__(self, state: tuple[Any, int, bool]) -> None:
        rows, dropped, self._rows.raises = state
        self.extend(rows)
        copy_with(ArrayCall("copy", None), np.int64(dropped), self.dropped)

    def __repr__(self) -> str:
        dtypes = ", ".join(str(self._rows.columns[index].dtype) for index in self._indices)
        return f"<Vector of {f'({dtypes})' if self._is_tuple else dtypes}, capacity {self.capacity}>"


class ArrayCall(PoolCall):
    """A call whose results are the back end's arrays, and Vectors of them."""

    vector_type = Vector


def new_call(name: str, stream: Any) -> Call:
    """How an algorithm begins."""
    return stream.new_call(name) if type(stream) is FrontEnd else ArrayCall(name, stream)


def _raises(on_overflow: str) -> bool:
    if on_overflow not in ("raise", "drop"):
        raise ArgumentError(f"on_overflow={on_overflow!r} is neither 'raise' nor 'drop'")
    return on_overflow == "raise"


def _item(dtype: Any) -> tuple[DType, Shape]:
    """A subarray dtype, such as "(3,)f4", gives a column of rows."""
    if isinstance(dtype, str):
        with contextlib.suppress(TypeError, ValueError):  # `as_dtype` says what is wrong.
            dtype = np.dtype(dtype) if np.dtype(dtype).subdtype else dtype
    if isinstance(dtype, np.dtype) and dtype.metadata and _ROW_SHAPE in dtype.metadata:
        return as_dtype(dtype), dtype.metadata[_ROW_SHAPE]
    if isinstance(dtype, np.dtype) and dtype.subdtype:
        return as_dtype(dtype.subdtype[0]), dtype.subdtype[1]
    return as_dtype(dtype), ()


def _zero_header(stream: Any) -> Array:
    core = current_core()
    state = stream_for(core.backend, stream)
    header = core.empty(*HEADER, state)
    clear(core, core.backend.address_of(header), HEADER_BYTES, state)
    return header
