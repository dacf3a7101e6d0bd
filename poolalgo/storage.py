"""What stands behind a Vector: its columns and their one count."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from poolalgo.backends.interface import Array, Backend, Lease

HEADER = (2,), np.dtype(np.int64)  # The count, unless the user brought one, and then the number dropped.
HEADER_BYTES = 16

Description = tuple[Any, tuple[int, int, int]]  # A column's leaf and addresses, as a Call wants them.


class Rows:
    """Shared by a Vector and the column Vectors that it unpacks into."""

    raises = True
    users_count: Array = None
    descriptions: Sequence[Description] = ()

    def __init__(
        self, backend: Backend, columns: Sequence[Array], header: Array, raises: bool, count: Array = None
    ) -> None:
        self.backend = backend
        self.columns = columns
        self.capacity = len(columns[0])
        self.header = header
        self.raises = raises
        self.users_count = count
        # What a call has to keep alive. The header's comes last.
        self.memory: Sequence[Any] = [*columns, header] if count is None else [*columns, count, header]

    def move_to(self, columns: Sequence[Array]) -> None:
        self.columns, self.memory, self.descriptions = columns, [*columns, self.header], ()
        self.capacity = len(columns[0])

    def describe(self) -> Sequence[Description]:
        """Fills `descriptions`, which seldom change."""
        address_of, width = self.backend.address_of, len(self.columns)
        header = address_of(self.header)
        count = header if self.users_count is None else address_of(self.users_count)
        described = []
        for index, x in enumerate(self.columns):
            address, dtype, shape, strides, device = self.backend.describe(x)
            leaf = dtype, shape[1:], strides, device, address & 15, (index, width, self.raises)
            described.append((leaf, (address, count, header + 8)))
        self.descriptions = described
        return described

    @functools.cached_property
    def count(self) -> Array:
        return (self.header[:1] if self.users_count is None else self.users_count).reshape(())

    @functools.cached_property
    def dropped(self) -> Array:
        return self.header[1:].reshape(())


class ResultRows(Rows):
    """The rows of a new result. Most go only into further calls, so their arrays are made when somebody asks."""

    def __init__(self, backend: Backend, leaves: Sequence[Any], capacity: int, leases: Sequence[Lease | None]) -> None:
        self.backend = backend
        self.leaves = leaves
        self.capacity = capacity
        self.memory = leases

    @functools.cached_property
    def columns(self) -> Sequence[Array]:  # type: ignore[override]
        pairs = zip(self.leaves, self.memory, strict=False)
        return [self.backend.array_over(lease, (self.capacity, *row), dtype) for (dtype, row, *_), lease in pairs]

    @functools.cached_property
    def header(self) -> Array:
        return self.backend.array_over(self.memory[-1], *HEADER)

    def describe(self) -> Sequence[Description]:
        if "columns" in self.__dict__:  # They may have moved.
            return super().describe()
        header, pairs = self.memory[-1].ptr, zip(self.leaves, self.memory, strict=False)
        self.descriptions = [(leaf, (lease.ptr if lease else 0, header, header + 8)) for leaf, lease in pairs]
        return self.descriptions


class VectorBase:
    """Some columns of some rows: all that a call needs of a Vector."""

    __slots__ = ("__weakref__", "_indices", "_is_tuple", "_rows")
    _rows: Rows
    _indices: Sequence[int]
    _is_tuple: bool

    @classmethod
    def _over(cls, rows: Rows, indices: Sequence[int], is_tuple: bool) -> Self:
        vector = cls.__new__(cls)
        vector._rows, vector._indices, vector._is_tuple = rows, indices, is_tuple
        return vector

    def _each(self, function: Callable[[Array], Any] = lambda column: column) -> Any:
        """`function` of its one column, or a tuple with that of each."""
        items = tuple([function(self._rows.columns[index]) for index in self._indices])
        return items if self._is_tuple else items[0]
