"""What is known of an argument or a result without its data."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from poolalgo.errors import ArgumentTypeError
from poolalgo.torch.packing import tensors_in
from poolalgo.torch.vector import Vector, vector_over

Shape = tuple[Any, ...]  # Its extents may be symbols.


class Table(NamedTuple):
    shapes: Sequence[Shape]
    dtypes: Sequence[Any]
    is_tuple: bool
    is_vector: bool

    @property
    def shape(self) -> Shape:
        """That of its first column."""
        return self.shapes[0]

    def shaped(self, shape: Shape, is_vector: bool) -> "Table":
        return Table([shape for _ in self.dtypes], self.dtypes, self.is_tuple, is_vector)

    def with_rows(self, rows: Shape, is_vector: bool, axes: int = 1) -> "Table":
        """With `rows` in place of the first `axes` of each column."""
        return Table([(*rows, *shape[axes:]) for shape in self.shapes], self.dtypes, self.is_tuple, is_vector)

    def typed(self, dtypes: Sequence[Any]) -> "Table":
        return Table(self.shapes, dtypes, self.is_tuple, self.is_vector)

    def one(self, dtype: Any = None) -> "Table":
        """One column of its shape; of indices, if no `dtype` is given."""
        return Table([self.shape], [torch.int64 if dtype is None else dtype], False, self.is_vector)

    def flat(self) -> "Table":
        return self.with_rows((math.prod(self.shape),), self.is_vector, len(self.shape))

    def allocate(self, device: Any) -> Any:
        """A Vector starts as zeros, so that what lies past its count cannot spoil a gradient."""
        new = torch.zeros if self.is_vector else torch.empty
        tensors = [new(shape, dtype=self.dtypes[at], device=device) for at, shape in enumerate(self.shapes)]
        return self.assemble(tensors + ([new((), dtype=torch.int64, device=device)] if self.is_vector else []))

    def assemble(self, tensors: Sequence[Any]) -> Any:
        """From its columns and then, for a Vector, its count."""
        if self.is_vector:
            return vector_over(tuple(tensors[:-1]), tensors[-1], self.is_tuple)
        return tuple(tensors) if self.is_tuple else tensors[0]


def table(x: Any, *matched: Any) -> Table:
    """With the rows that it shares with `matched`."""
    columns = tensors_in(x)
    if not columns:
        raise ArgumentTypeError(f"poolalgo.torch takes a tensor, a Vector or a tuple of them, not a {type(x)}")
    is_tuple = isinstance(x, tuple) or (isinstance(x, Vector) and x._is_tuple)
    whole = Table([tuple(column.shape) for column in columns], [column.dtype for column in columns], is_tuple, False)
    if vector_in((x, *matched)) is None:
        return whole
    return whole.with_rows((least([column.shape[0] for column in tensors_in((x, *matched)) if column.ndim]),), True)


def vector_in(x: Any) -> Vector | None:
    """The first Vector in any nesting of tuples."""
    for item in x if isinstance(x, tuple) else ():
        if (vector := vector_in(item)) is not None:
            return vector
    return x if isinstance(x, Vector) else None


def counted_like(x: Any, data: Any, factor: int = 1) -> Any:
    """`data`, with the count of `x` times `factor` if that has a Vector."""
    if (vector := vector_in(x)) is None:
        return data
    count = vector._count if factor == 1 else vector.count * factor
    return vector_over(data if isinstance(data, tuple) else (data,), count, isinstance(data, tuple))


def each_column(function: Callable[[Any], Any], x: Any) -> tuple[Any, ...]:
    return tuple([function(column) for column in tensors_in(x)])


def least(numbers: Sequence[Any]) -> Any:
    """By comparisons, since the `min` of symbols would be one more expression for the compiler to carry."""
    found = numbers[0]
    for number in numbers[1:]:
        found = found if found <= number else number
    return found
