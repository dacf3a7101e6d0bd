"""An operator in NumPy. A function is applied to whole arrays, some log2(n) times, and never item by item."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType
from poolalgo.planning.plan import Columns


@dataclasses.dataclass(frozen=True)
class HostOperator:
    """`lift` makes accumulators, the other methods work along their first axis, and `finish` makes the result."""

    ufuncs: Sequence[np.ufunc]  # One for each column, or none with a function.
    function: Callable[..., Columns] | None
    init: Sequence[Any]
    accumulators: tuple[DType, ...]
    dtypes: tuple[DType, ...]

    def lift(self, columns: Columns) -> Columns:
        return _cast(columns, self.accumulators)

    def finish(self, columns: Columns) -> Columns:
        return _cast(columns, self.dtypes)

    def initial(self, *shape: int) -> Columns:
        """Filled with the result for no items."""
        return _cast([np.full(shape, value) for value in self.init], self.accumulators)

    def combine(self, earlier: Columns, later: Columns) -> Columns:
        if self.function:
            return _cast(self.function(*earlier, *later), self.accumulators)
        return tuple(ufunc(a, b) for ufunc, a, b in zip(self.ufuncs, earlier, later, strict=True))

    def scan(self, columns: Columns, ranks: NDArray[Any] | None = None) -> Columns:
        """The inclusive scan, without `init`. It starts anew wherever `ranks`, the places in their segments, are 0."""
        if ranks is None and not self.function:
            scans = [f.accumulate(x, dtype=_precise(f, x.dtype)) for f, x in zip(self.ufuncs, columns, strict=True)]
            return _cast(scans, self.accumulators)
        columns = _cast(columns, self.accumulators)
        ranks = np.arange(len(columns[0])) if ranks is None else ranks
        step = 1
        while len(later := np.flatnonzero(ranks >= step)):
            _put(columns, later, self.combine(_take(columns, later - step), _take(columns, later)))
            step *= 2
        return columns

    def reduce(self, columns: Columns, bounds: NDArray[Any], with_init: bool = True) -> Columns:
        """A total for each `bounds[i] : bounds[i + 1]`. The bounds must not decrease; an empty span gives `initial`."""
        totals = self.initial(len(bounds) - 1, *columns[0].shape[1:])
        filled = np.flatnonzero(np.diff(bounds))
        if len(filled):
            found = self._fold(_take(columns, slice(bounds[0], bounds[-1])), bounds[filled] - bounds[0])
            _put(totals, filled, self.combine(_take(totals, filled), found) if with_init else found)
        return totals

    def _fold(self, columns: Columns, starts: NDArray[Any]) -> Columns:
        if not self.function:
            return tuple(f.reduceat(x, starts, dtype=x.dtype) for f, x in zip(self.ufuncs, columns, strict=True))
        ranks = np.arange(len(columns[0])) - np.repeat(starts, np.diff(starts, append=len(columns[0])))
        columns = _cast(columns, self.accumulators)
        while len(later := np.flatnonzero(ranks & 1)):
            _put(columns, later - 1, self.combine(_take(columns, later - 1), _take(columns, later)))
            kept = ranks & 1 == 0
            columns, ranks = _take(columns, kept), ranks[kept] // 2
        return columns


class HostMean(HostOperator):
    def lift(self, columns: Columns) -> Columns:
        return super().lift((*columns, np.ones(columns[0].shape)))

    def finish(self, columns: Columns) -> Columns:
        return super().finish(tuple(sums / columns[-1] for sums in columns[:-1]))


def _precise(ufunc: np.ufunc, dtype: DType) -> DType:
    """NumPy adds a running sum up one by one, which in float32 loses far more than a GPU's tree does."""
    return np.dtype(np.float64) if ufunc is np.add and dtype.kind == "f" else dtype


def _cast(columns: Sequence[Any], dtypes: Sequence[DType]) -> Columns:
    return tuple(column.astype(dtype) for column, dtype in zip(columns, dtypes, strict=True))


def _take(columns: Columns, where: Any) -> Columns:
    return tuple(column[where] for column in columns)


def _put(columns: Columns, where: Any, values: Columns) -> None:
    for column, value in zip(columns, values, strict=True):
        column[where] = value
