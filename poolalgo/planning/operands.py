"""The stand-ins that a planner gets for a call's arguments: all that the signature fixes, and no data."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolalgo.backends.declarations import Argument, Word, struct
from poolalgo.backends.dtypes import DType, c_name, is_float, is_number
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import Program
from poolalgo.planning.values import Ref

WORD_SIZES = (1, 2, 4, 8)


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def broadcast_row_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    """Their common shape, by NumPy's rules, without its first axis."""
    ndim = max(map(len, shapes))
    try:
        return np.broadcast_shapes(*(tuple(map(int, shape[len(shape) == ndim :])) for shape in shapes))
    except ValueError:
        raise ArgumentError(f"{name} has shapes {list(shapes)}, which do not broadcast to one") from None


@dataclasses.dataclass(frozen=True)
class Length:
    """A number of rows: `capacity`, or the least of that and some counts on the device. `length` in C++."""

    capacity: int = dataclasses.field(hash=False)  # It may be a Size.
    counts: tuple[Ref, ...] = ()
    folded: tuple[Ref, ...] = ()  # At most two counts that kernels read instead: the least of more, or a multiple.

    @property
    def argument(self) -> Argument:
        count, other_count, *_ = *(self.folded or self.counts), None, None
        return struct("length", capacity=self.capacity, count=count, other_count=other_count)

    def at_most(self, capacity: int) -> "Length":
        return dataclasses.replace(self, capacity=min(self.capacity, capacity))


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """An array whose first axis is its rows. A pointer to its dtype in C++.

    A planner's columns are contiguous and aligned, unless it asked for `strided` ones. If it asked for
    `computed` ones, an address may be a `computed.Output`.
    """

    dtype: DType
    shape: Shape
    address: Any
    strides: Shape | None = None

    @property
    def is_computed(self) -> bool:
        return type(self.address) is not Ref

    @property
    def capacity(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_shape(self) -> Shape:
        return self.shape[1:]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_strides(self) -> Shape:
        return self.strides or contiguous_strides(self.shape, self.dtype.itemsize)

    @property
    def argument(self) -> Argument:
        return Argument(f"{c_name(self.dtype)}*", (self.address,))

    @property
    def raw(self) -> Argument:
        return Argument("u8*", (self.address,))

    @property
    def bits(self) -> "Column":
        """Each row as one unsigned integer, so that all types of a size share a kernel. The row must be narrow."""
        assert self.row_bytes in WORD_SIZES
        return Column(np.dtype(f"u{self.row_bytes}"), (self.capacity,), self.address)

    @property
    def flat(self) -> "Column":
        return self.reshaped(self.size)

    def reshaped(self, *shape: int) -> "Column":
        return Column(self.dtype, shape, self.address)

    def rows_from(self, start: int) -> "Column":
        shape = (self.capacity - start, *self.row_shape)
        return Column(self.dtype, shape, self.address.plus(start * self.row_bytes))


def or_null(column: Column | None) -> Argument:
    return column.argument if column else Argument("u32*", (0,))


class Form(NamedTuple):
    """What a result's rows are made of, and whether it is a tuple."""

    dtypes: tuple[DType, ...]
    row_shapes: tuple[Shape, ...]
    is_tuple: bool

    @classmethod
    def of(cls, *dtypes: Any, row_shape: Shape = (), is_tuple: bool = False) -> "Form":
        return cls(tuple(map(np.dtype, dtypes)), (row_shape,) * len(dtypes), is_tuple or len(dtypes) != 1)


@dataclasses.dataclass(frozen=True)
class Table:
    """An array, a Vector or a tuple of them, as columns of one length. `columns<T...>` in C++."""

    name: str
    columns: tuple[Column, ...]
    length: Length
    is_tuple: bool = False

    def __iter__(self) -> Iterator[Column]:
        return iter(self.columns)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(column.dtype for column in self)

    @property
    def shape(self) -> Shape:
        """That of its first column."""
        return self.columns[0].shape

    @property
    def form(self) -> Form:
        return Form(self.dtypes, tuple(column.row_shape for column in self), self.is_tuple)

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self)

    @property
    def is_narrow(self) -> bool:
        """Whether each column's row fits one register, so that `bits` works."""
        return all(column.row_bytes in WORD_SIZES for column in self)

    @property
    def argument(self) -> Argument:
        return Argument(f"columns<{', '.join(map(c_name, self.dtypes))}>", tuple(column.address for column in self))

    @property
    def bits(self) -> "Table":
        return self.with_columns([column.bits for column in self])

    @property
    def flat(self) -> "Table":
        """All items of plain arrays of one shape, as rows."""
        return Table(self.name, tuple(column.flat for column in self), Length(self.columns[0].size), self.is_tuple)

    def with_columns(self, columns: Sequence[Column]) -> "Table":
        return dataclasses.replace(self, columns=tuple(columns))

    def require(self, *, ndim: Sequence[int] | None = (1,), kinds: str | None = "biuf") -> "Table":
        """Refuse other ranks, and dtypes outside `kinds` ("f" takes in bfloat16). None allows any."""
        for column in self:
            if ndim is not None and len(column.shape) not in ndim:
                ranks = " or ".join(f"{rank}-D" for rank in ndim)
                raise ArgumentError(f"{self.name} has shape {column.shape}, and must be {ranks}: reshape or ravel it")
            kind = "f" if is_float(column.dtype) else column.dtype.kind
            if kinds is not None and (kind not in kinds or not is_number(column.dtype)):
                words = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "float"}
                wanted = " or ".join(words[kind] for kind in kinds)
                raise ArgumentTypeError(f"{self.name} has dtype {column.dtype}, and must be {wanted}: convert it")
        return self

    def require_one_shape(self) -> "Table":
        shape = self.columns[0].shape
        if any(column.row_shape != shape[1:] or len(column.shape) != len(shape) for column in self):
            raise ArgumentError(f"{self.name} has shapes {[column.shape for column in self]}, and must have one shape")
        return self

    def require_rows(self) -> "Table":
        """For what is only moved: any dtype and any rank but 0."""
        if any(not column.shape for column in self):
            raise ArgumentError(f"{self.name} is 0-d, so it has no rows: reshape it to (1,)")
        return self

    def single(self, *, ndim: Sequence[int] | None = (1,), kinds: str | None = "biuf") -> Column:
        """The one column of an argument that cannot be a tuple."""
        if len(self.columns) != 1:
            raise ArgumentTypeError(f"{self.name} has {len(self.columns)} columns, and must be one array or Vector")
        return self.require(ndim=ndim, kinds=kinds).columns[0]


class Function(NamedTuple):
    """A traced function. In C++, a struct that maps a `row` of arguments to a `row` of results."""

    name: str
    program: Program
    words: tuple[Word, ...]
    given: Sequence[Any]  # The `layouts.FunctionArgument`s that those stand for.

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.program.dtypes

    @property
    def argument(self) -> Argument:
        return Argument(self.program.name, self.words or (0,), (self.program.source,))


@dataclasses.dataclass(eq=False)
class Scalar:
    """A number or a 0-d array whose value is no part of the signature. `scalar<T>` in C++, once `cast`."""

    name: str
    source: Ref | Column
    dtype: DType | None = None

    def cast(self, dtype: DType) -> "Scalar":
        """Settle the type that the kernel and the host version get it in."""
        if not is_number(dtype):
            raise ArgumentTypeError(f"{self.name} is a scalar, and those cannot be {dtype}: pass an array")
        if isinstance(self.source, Column):
            check_cast(self.name, self.source.dtype, dtype)
        self.dtype = dtype
        return self

    def convert(self, value: Any) -> np.generic:
        assert self.dtype is not None
        try:
            with np.errstate(over="ignore"):
                converted: np.generic = self.dtype.type(value.item() if isinstance(value, np.generic) else value)
            if is_float(self.dtype) or converted.item() == value:
                return converted
        except (OverflowError, ValueError):
            pass
        raise ArgumentError(f"{self.name}={value!r} is no value of {self.dtype}: change it, or the dtype")

    @property
    def argument(self) -> Argument:
        assert self.dtype is not None
        return self.as_type(self.dtype)

    def as_type(self, dtype: DType) -> Argument:
        """For a kernel that takes the same bits as another type."""
        if isinstance(self.source, Ref):
            return number(dtype, self.source)
        source = dtype if self.source.dtype == self.dtype else self.source.dtype
        return struct(f"scalar<{c_name(dtype)}, {c_name(source)}>", bits=0, array=self.source.address)


def number(dtype: DType, bits: Word) -> Argument:
    """A `scalar` that is passed by value."""
    return struct(f"scalar<{c_name(dtype)}>", bits=Argument("u64", (bits,)), array=None)


def check_cast(name: str, source: DType, target: DType) -> None:
    """Allow what keeps the kind of number, or widens it from bool to integer to float."""

    def rank(dtype: DType) -> int:
        return 2 if is_float(dtype) else int(dtype.kind != "b")

    if source != target and not (is_number(source) and is_number(target) and rank(source) <= rank(target)):
        raise ArgumentTypeError(
            f"{name} would turn {source} into {target}: convert it first, with transform and astype"
        )
