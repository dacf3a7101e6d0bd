"""The one order of keys: NumPy's, with NaN of either sign greatest and -0.0 equal to 0.0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType, is_float, to_word
from poolalgo.planning.arguments import Argument, aggregate


def key_order(dtype: DType, descending: bool = False) -> Argument:
    """`key_order` in kernels/common.cuh: maps a key's bits to an unsigned integer that sorts as the key does."""
    bits = 8 * dtype.itemsize
    flip = (dtype.kind == "i") << bits - 1 ^ ((1 << bits) - 1) * descending
    infinity = to_word(dtype.type(np.inf)) if is_float(dtype) else 0
    return Argument(f"key_order<u{bits}, {str(is_float(dtype)).lower()}>", (flip, infinity))


def row_order(dtypes: Sequence[DType], descending: bool = False) -> Argument:
    """`row_order` in kernels/sorted_keys.cuh: a `key_order` for each column."""
    orders = [key_order(dtype, descending) for dtype in dtypes]
    return aggregate(f"row_order<{', '.join(order.type for order in orders)}>", *orders)


def host_radix_keys(keys: NDArray[Any], descending: bool = False) -> NDArray[Any]:
    """What `key_order` gives for each key."""
    order = key_order(keys.dtype, descending)
    unsigned = np.dtype(f"u{keys.itemsize}").type
    flip, infinity = map(unsigned, order.words)
    radix_keys = keys.view(unsigned)
    if is_float(keys.dtype):
        sign = unsigned(1 << 8 * keys.itemsize - 1)
        magnitude = radix_keys & ~sign
        radix_keys = np.where(
            magnitude > infinity, ~unsigned(0), np.where(radix_keys & sign, infinity - magnitude, infinity + magnitude)
        )
    return radix_keys ^ flip
