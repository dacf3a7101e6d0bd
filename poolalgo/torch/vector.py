"""Tensors whose length lives on the device."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.torch.devices import device_at


class Vector:
    """Room for `capacity` rows, of which the first `count` are valid. One of several columns unpacks into them."""

    _columns: Sequence[Any]
    _count: Any  # An int64 tensor whose first item is the count.
    _is_tuple: bool
    _first: int  # Its columns' place,
    _width: int  # among so many that share the count.

    def __init__(self, *args: Any, **options: Any) -> None:
        raise ArgumentTypeError("make a Vector of tensors with Vector.wrap(data, count)")

    @classmethod
    def wrap(cls, data: Any, count: Any) -> "Vector":
        """A Vector over a tensor, or a tuple of them, with a one-item int64 tensor as its count."""
        columns = data if isinstance(data, tuple) else (data,)
        if not columns or not all(isinstance(x, torch.Tensor) for x in (*columns, count)):
            raise ArgumentTypeError("Vector.wrap takes a tensor or a tuple of them, and a tensor as the count")
        if count.dtype != torch.int64 or count.numel() != 1:
            raise ArgumentTypeError(f"count has dtype {count.dtype} and shape {tuple(count.shape)}; give one int64")
        if not all(x.ndim and x.shape[0] == columns[0].shape[0] for x in columns):
            raise ArgumentError(f"data has shapes {[tuple(x.shape) for x in columns]}; give equally long columns")
        if any(x.device != count.device for x in columns):
            raise ArgumentError(f"data is on {[str(x.device) for x in columns]} and count on {count.device}: move one")
        return vector_over(columns, count.reshape(()) if count.ndim > 1 else count, isinstance(data, tuple))

    @property
    def data(self) -> Any:
        """The whole tensor, or a tuple of them. What lies past `count` is unspecified, and may be NaN."""
        return self._as_given(self._columns)

    @property
    def count(self) -> Any:
        """The length, as a 0-d int64 tensor."""
        return self._count[0] if self._count.ndim else self._count

    @property
    def capacity(self) -> int:
        return self._columns[0].shape[0]

    @property
    def dtype(self) -> Any:
        """That of its items, or a tuple of them."""
        return self._as_given([x.dtype for x in self._columns])

    def padded(self, fill: Any) -> Any:
        """A copy of `data` with `fill` past the count. For several columns it may be a tuple, with one for each."""
        fills = fill if isinstance(fill, tuple) else (fill,) * len(self._columns)
        if len(fills) != len(self._columns):
            raise ArgumentError(f"fill has {len(fills)} items, and there are {len(self._columns)} columns")
        is_past = torch.arange(self.capacity, device=self._count.device) >= self.count
        pairs = zip(self._columns, fills, strict=True)
        return self._as_given([x.masked_fill(is_past.reshape(-1, *[1] * (x.ndim - 1)), value) for x, value in pairs])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def trim(self) -> Any:
        """Wait for the count, and return the valid part as a view, or a tuple of views."""
        if self._count.is_cuda and torch.cuda.is_current_stream_capturing():
            raise StateError("Vector.trim waits, so a graph cannot record it: use padded, or data and count")
        count = max(int(self.count), 0)
        device_at(self._count.device).check_after_wait()
        return self._as_given([x[:count] for x in self._columns])

    def _as_given(self, items: Sequence[Any]) -> Any:
        return tuple(items) if self._is_tuple else items[0]

    def __iter__(self) -> Iterator["Vector"]:
        if not self._is_tuple:
            self._refuse()
        return iter([self[index] for index in range(len(self._columns))])

    def __getitem__(self, column: int) -> "Vector":
        if not self._is_tuple or not isinstance(column, int):
            self._refuse()
        return vector_over((self._columns[column],), self._count, False, column % self._width, self._width)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ArgumentTypeError(
            "a Vector's length is on the device, and reading it means a wait: use v.trim() for that, "
            "or v.padded(fill), v.data and v.count to stay on the device"
        )

    __len__ = __bool__ = __array__ = __dlpack__ = __dlpack_device__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles outlive releases, so they name only `wrap`."""
        return type(self).wrap, (self.data, self.count)

    def __repr__(self) -> str:
        return f"<Vector of {self.dtype} on {self._count.device}, capacity {self.capacity}>"


def vector_over(columns: Sequence[Any], count: Any, is_tuple: bool, first: int = 0, width: int = 0) -> Vector:
    vector = object.__new__(Vector)
    vector._columns, vector._count, vector._is_tuple = columns, count, is_tuple
    vector._first, vector._width = first, width or len(columns)
    return vector
