"""Equal bins over a range, with exactly the edges that numpy.histogram has."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.declarations import struct
from poolalgo.backends.dtypes import DType, c_name, is_float, to_word
from poolalgo.dispatch.call import is_scalar
from poolalgo.errors import ArgumentError, ArgumentTypeError

_MAX_CHECKED_EDGES = 2**24


def take_range(given: Any) -> tuple[Any, ...]:
    """The two ends, and then their types, which NumPy's rounding depends on."""
    if given is None:
        raise ArgumentError("histogram: a number of bins needs range=(low, high), as the data's own would need a wait")
    if not (isinstance(given, tuple | list) and len(given) == 2 and all(map(is_scalar, given))):
        raise ArgumentTypeError(f"histogram: range is {given!r:.60}, and must be two Python or NumPy numbers")
    low, high = (end if isinstance(end, np.integer | np.float16 | np.float32 | float) else _plain(end) for end in given)
    if not (_is_finite(low) and _is_finite(high) and low <= high):
        raise ArgumentError(
            "histogram: range must be (low, high) with low <= high, both finite, and integers within 64 bits"
        )
    if low == high:
        low, high = low - 0.5, high + 0.5
    return low, high, type(low), type(high)


def _plain(end: Any) -> int | float:
    return int(end) if isinstance(end, int | np.bool_) else float(end)


def _is_finite(end: Any) -> bool:
    return -(2**63) <= end < 2**64 if isinstance(end, int) else math.isfinite(end)


def comparable(dtype: DType) -> DType:
    """The type that stands for `dtype` in NumPy's promotion."""
    return np.dtype({"bool": np.uint8, "bfloat16": np.float32}.get(dtype.name, dtype))


class EqualBins:
    """`equal_bins` in kernels/histogram.cuh."""

    def __init__(self, dtype: DType, bins: int, low: Any, high: Any) -> None:
        self._bins, self._range = bins, (low, high)
        dtype = comparable(dtype)
        edge = np.result_type(low, high, dtype)
        self._edge = edge = edge if is_float(edge) else np.dtype(np.float64)
        with np.errstate(all="ignore"):
            ends = np.linspace(low, high, 2)
            start, stop = ends.dtype.type(low), ends.dtype.type(high)
            step = (stop - start) / bins
            first, last = edge.type(start), edge.type(high)
            width, reach = float(stop) - float(start), max(abs(float(start)), abs(float(stop)))
            scale = bins / width if width else math.inf
            if not all(map(math.isfinite, (step, first, last, width))):
                raise ArgumentError(f"range is {self._range}, too wide for {edge} edges: narrow it, or convert values")
            # How far rounding can move an edge, or the kernel's estimate of a value's place, in bins.
            coarsest = np.finfo(min(edge, ends.dtype, key=lambda each: each.itemsize))
            slack = 4 * float(coarsest.eps) * (reach + width) + (bins + 2) * float(coarsest.smallest_subnormal)
            margin = slack * scale
            if not (margin < 0.5 or (math.isfinite(scale) and self._edges_increase())):
                raise ArgumentError(f"{bins} bins over {self._range} are too narrow for {edge} edges: use fewer bins")
        real = np.dtype(np.float32 if edge.itemsize < 8 and 1e-25 < width < 1e25 else np.float64)
        self._kept = (real.type(first), real.type(last)) if is_float(dtype) else _integers_within(dtype, low, high)
        kept, floats = map(to_word, self._kept), map(to_word, np.array([first, scale, min(margin, 1)], real))
        names = "bins", "low", "high", "start", "step", "first", "scale", "margin"
        members = dict(zip(names, (bins, *kept, float(start), float(step), *floats), strict=True))
        self.argument = struct(f"equal_bins<{c_name(real)}, {c_name(ends.dtype)}, {c_name(edge)}>", **members)

    def on_host(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Which values are in range, and the bin of each of those."""
        values = values.astype(comparable(values.dtype))
        is_inside = (values >= self._kept[0]) & (values <= self._kept[1])
        return is_inside, np.searchsorted(self._edges()[1:-1], values[is_inside].astype(self._edge), side="right")

    def _edges(self) -> NDArray[Any]:
        return np.linspace(*self._range, self._bins + 1, dtype=self._edge)

    def _edges_increase(self) -> bool:
        if self._bins > _MAX_CHECKED_EDGES:
            return False
        edges = self._edges()
        return bool((edges[:-1] < edges[1:]).all())


def _integers_within(dtype: DType, low: Any, high: Any) -> tuple[np.generic, np.generic]:
    """The least and the greatest integer in range. NumPy's comparison may round them, so it is asked."""

    def first_where(holds: Any) -> int:
        begin, end = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max) + 1
        while begin < end:
            middle = (begin + end) // 2
            begin, end = (begin, middle) if holds(np.array(middle, dtype)) else (middle + 1, end)
        return begin

    least, greatest = first_where(lambda x: x >= low), first_where(lambda x: x > high) - 1
    return (dtype.type(least), dtype.type(greatest)) if least <= greatest else (dtype.type(1), dtype.type(0))
