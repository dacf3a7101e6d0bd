"""Arrays as the caller gave them, strides and all."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import span
from poolalgo.backends.interface import Shape, Values
from poolalgo.expressions import Program
from poolalgo.planning.operands import WORD_SIZES, Column
from poolalgo.planning.values import Ref, value_of


@dataclasses.dataclass(frozen=True)
class Counted:
    """What a Vector adds to one of its columns."""

    count: Ref
    dropped: Ref
    index: int
    width: int  # How many columns share the count.
    raises: bool
    keeps_dropped: bool | None = None  # As `out`. None: if the call reads this Vector too.


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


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


class Mapping(NamedTuple):
    """One column of a `mapped`."""

    formula: Formula
    position: int


class Drawn(NamedTuple):
    """One draw: its generator's state, and how many draws the call makes from that before it."""

    state: Layout
    offset: Ref


Given = Layout | Mapping
FunctionArgument = Ref | Given | Drawn  # A scalar's bits, a 0-d array or a table, or a draw.


def layouts_of(columns: Sequence[Given]) -> list[Layout]:
    """The arrays whose rows they are made from."""
    found = list(columns)
    for column in found:  # It grows meanwhile.
        found += [x for x in column.formula.columns if x not in found] if isinstance(column, Mapping) else ()
    return [column for column in found if isinstance(column, Layout)]


class Arrays(NamedTuple):
    """An argument whose columns need not match, and that the planner gets just as they are."""

    name: str
    layouts: list[Layout]
    is_tuple: bool
