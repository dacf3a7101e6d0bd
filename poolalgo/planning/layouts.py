"""Arrays as the caller gave them, strides and all."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import span
from poolalgo.backends.interface import Shape, Values
from poolalgo.errors import ArgumentError
from poolalgo.expressions import Program
from poolalgo.planning.operands import WORD_SIZES, Column, broadcast_row_shape, contiguous_strides
from poolalgo.planning.values import Ref, value_of
from poolalgo.walks import reachable


@dataclasses.dataclass(frozen=True)
class Counted:
    """What a Vector adds to one of its columns."""

    count: Ref
    dropped: Ref
    index: int
    width: int  # How many columns share the count.
    raises: bool
    keeps_dropped: bool | None = None  # As `out`. None: if the call reads this Vector too.


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    address: Ref  # Arrays that start at the same address have equal ones.
    low_bits: int = 0
    counted: Counted | None = None

    @property
    def column(self) -> Column:
        return Column(self.dtype, self.shape, self.address, None if self.is_plain else self.strides)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_plain(self) -> bool:
        """Contiguous, and aligned for the widest type that kernels read its rows as."""
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        alignment = row if row in WORD_SIZES else math.gcd(self.dtype.itemsize, 8)
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape, self.dtype.itemsize), strict=True)
        return self.is_empty or (self.low_bits % alignment == 0 and all(a == b or n == 1 for n, a, b in steps))

    def has_same_items(self, other: "Layout") -> bool:
        def items(layout: Layout) -> Any:
            return layout.dtype.itemsize, [
                (n, step) for n, step in zip(layout.shape, layout.strides, strict=True) if n != 1
            ]

        return self.address == other.address and items(self) == items(other)

    def shape_in(self, values: Values) -> Shape:
        return tuple(value_of(extent, values) for extent in self.shape)

    def is_plain_in(self, values: Values) -> bool:
        return dataclasses.replace(self, shape=self.shape_in(values)).is_plain

    def memory(self, values: Values) -> list[range]:
        """The addresses that it spans in one call, a Vector's counts among them."""
        start = value_of(self.address, values)
        low, high = span(self.shape_in(values), self.strides, self.dtype.itemsize)
        words = [value_of(ref, values) for ref in (self.counted.count, self.counted.dropped)] if self.counted else []
        return [range(start + low, start + high), *(range(word, word + 8) for word in words)]


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A `mapped`. `site` holds its line, for the faults of its columns' counts."""

    program: Program
    columns: list["Given"]
    arguments: list["FunctionArgument"]
    site: Ref

    @functools.cached_property
    def row_columns(self) -> list["Given"]:
        return row_columns(self.columns)

    @functools.cached_property
    def shape(self) -> Shape:
        rows = min(column.shape[:1] for column in self.row_columns)
        return *rows, *broadcast_row_shape("mapped", [column.shape for column in self.columns])


class Mapping(NamedTuple):
    """One column of a `mapped`."""

    formula: Formula
    position: int

    @property
    def dtype(self) -> DType:
        return self.formula.program.dtypes[self.position]

    @property
    def shape(self) -> Shape:
        return self.formula.shape


class Drawn(NamedTuple):
    """One draw: its generator's state, and how many draws the call makes from that before it."""

    state: Layout
    offset: Ref


Given = Layout | Mapping
FunctionArgument = Ref | Given | Drawn  # A scalar's bits, a 0-d array or a table, or a draw.


def layouts_of(columns: Sequence[Given]) -> list[Layout]:
    """The arrays whose rows they are made from."""
    found = reachable(columns, lambda x: x.formula.row_columns if isinstance(x, Mapping) else ())
    return [column for column in found if isinstance(column, Layout)]


def row_columns(columns: Sequence[Given]) -> list[Given]:
    """Of columns that broadcast, those that match row by row. All rows get the same items of the others."""
    ndim = max(len(column.shape) for column in columns)
    vectors = [column for column in columns if any(layout.counted for layout in layouts_of([column]))]
    if short := [column for column in vectors if len(column.shape) < ndim]:
        raise ArgumentError(
            f"a Vector of shape {short[0].shape} cannot broadcast to {ndim} axes, since its rows must stay the first: "
            "give it the others, as in Vector.wrap(v.data[:, None], v.count)"
        )
    full = [column for column in columns if len(column.shape) == ndim]
    if all(column.shape[:1] == full[0].shape[:1] for column in full):
        return full
    return [column for column in full if column in vectors or column.shape[0] != 1]


class Arrays(NamedTuple):
    """An argument whose columns need not match, and that the planner gets just as they are."""

    name: str
    layouts: list[Layout]
    is_tuple: bool
