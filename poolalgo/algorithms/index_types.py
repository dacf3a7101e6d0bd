"""The type of a result that holds indices or counts."""

from typing import Any

import numpy as np

from poolalgo.calls.plan import Plan
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.runtime.dtypes import DType


def index_dtype(plan: Plan, asked: Any, largest: int, part: int = 0) -> DType:
    """int64, unless `asked` (the dtype= option) or that `part` of `out` gives another type that holds `largest`."""
    (dtype,) = plan.dtypes([np.dtype(np.int64)], asked, part)
    name = "out" if asked is None else "dtype"
    if dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} is {dtype}, and indices and counts are integers: use an integer type")
    if largest > np.iinfo(dtype).max:
        raise ArgumentError(f"{name} is {dtype}, too narrow for a result that could reach {largest}: use a wider type")
    return dtype
