"""The types of indices and counts, and the host's check of indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType
from poolalgo.backends.faults import Fault
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.plan import Note, Plan


def index_dtype(plan: Plan, asked: Any, largest: int, part: int = 0) -> DType:
    """int64, unless `asked` (the dtype= option) or that `part` of `out` gives another type that holds `largest`."""
    (dtype,) = plan.dtypes([np.dtype(np.int64)], asked, part)
    name = "out" if asked is None else "dtype"
    if dtype.kind not in "iu":
        raise ArgumentTypeError(f"{name} is {dtype}, and indices and counts are integers: use an integer type")
    if largest > np.iinfo(dtype).max:
        raise ArgumentError(f"{name} is {dtype}, too narrow for a result that could reach {largest}: use a wider type")
    return dtype


def sign_bit(dtype: DType) -> int:
    """Of a signed integer, and 0 for any other type. With it, a kernel for unsigned integers serves both kinds."""
    return 1 << 8 * dtype.itemsize - 1 if dtype.kind == "i" else 0


def valid_indices(note: Note, indices: NDArray[Any], limit: int) -> NDArray[np.bool_]:
    """Which lie in 0..limit-1. The first that does not is noted as a fault."""
    valid: NDArray[np.bool_] = (indices >= 0) & (indices < limit)
    if not valid.all():
        note(Fault.INDEX, indices[~valid][0], limit)
    return valid
