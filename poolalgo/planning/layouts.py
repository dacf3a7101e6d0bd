"""Arrays as the caller gave them, strides and all, and the test for overlap."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import span
from poolalgo.backends.host import backend as host
from poolalgo.backends.interface import Shape
from poolalgo.errors import ArgumentError
from poolalgo.planning.operands import WORD_SIZES, Column
from poolalgo.planning.values import Ref


@dataclasses.dataclass(frozen=True)
class Counted:
    """What a Vector adds to one of its columns."""

    count: Ref
    dropped: Ref
    index: int
    width: int  # How many columns share the count.
    raises: bool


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
        return self.is_empty or (self.low_bits % alignment == 0 and all(n == 1 or a == b for n, a, b in steps))

    def has_same_items(self, other: "Layout") -> bool:
        def items(layout: Layout) -> Any:
            return layout.dtype.itemsize, [
                (n, step) for n, step in zip(layout.shape, layout.strides, strict=True) if n != 1
            ]

        return self.address == other.address and items(self) == items(other)

    def view(self, values: Sequence[int]) -> Any:
        """A NumPy view of it. Only the host back end may read through it."""
        return host.view(values[self.address.slot] + self.address.offset, self.shape, self.dtype, self.strides)


class Overlaps:
    """Refuses an output that shares memory with another argument, unless it is that very input."""

    def __init__(self, outputs: Sequence[Layout], inputs: Sequence[Layout]) -> None:
        self._pairs = []
        outputs = [layout for layout in outputs if not layout.is_empty]
        for index, out in enumerate(outputs):
            if any(n > 1 and abs(step) < out.dtype.itemsize for n, step in zip(out.shape, out.strides, strict=True)):
                raise ArgumentError(f"{out.name} is a broadcast view, so its items overlap: give it memory of its own")
            others = [other for other in inputs if not other.is_empty and not out.has_same_items(other)]
            for other in others + outputs[:index]:
                reach = span(out.shape, out.strides, out.dtype.itemsize)
                other_reach = span(other.shape, other.strides, other.dtype.itemsize)
                # Their ranges meet when the distance between their addresses lies strictly between these two.
                least, most = other_reach[0] - reach[1], other_reach[1] - reach[0]
                self._pairs.append((out.address.slot, other.address.slot, least, most, out, other))

    def check(self, values: Sequence[int]) -> None:
        for slot, other_slot, least, most, out, other in self._pairs:
            if least < values[slot] - values[other_slot] < most and np.shares_memory(
                out.view(values), other.view(values)
            ):
                raise ArgumentError(
                    f"{out.name} and {other.name} overlap: an output must be an input itself, or share nothing "
                    "with the other arguments; copy one of them"
                )
