"""The one order of keys: NumPy's, with NaN of either sign greatest and -0.0 equal to 0.0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.declarations import Argument, row, struct
from poolalgo.backends.dtypes import DType, is_float, to_word


def key_order(dtype: DType, descending: bool = False) -> Argument:
    """`key_order` in kernels/common.cuh: maps a key's bits to an unsigned integer that sorts as the key does."""
    flip, infinity = _constants(dtype, descending)
    return struct(f"key_order<u{8 * dtype.itemsize}, {str(is_float(dtype)).lower()}>", flip=flip, infinity=infinity)


def _constants(dtype: DType, descending: bool) -> tuple[int, int]:
    """The bits to flip, and those of infinity."""
    bits = 8 * dtype.itemsize
    flip = (dtype.kind == "i") << bits - 1 ^ ((1 << bits) - 1) * descending
    return flip, to_word(dtype.type(np.inf)) if is_float(dtype) else 0


def last_key(dtype: DType, descending: bool, bits: int | None = None) -> int:
    """The bits of a key that no other comes after, among those that keep a promise of `bits`."""
    if is_float(dtype):
        return to_word(dtype.type(-np.inf if descending else np.nan))
    if bits is not None and bits < 8 * dtype.itemsize:
        return 0 if descending else (1 << bits) - 1
    return _constants(dtype, not descending)[0]


def row_order(dtypes: Sequence[DType], descending: bool = False) -> Argument:
    """`row_order` in kernels/sorted_keys.cuh: a `key_order` for each column."""
    orders = row(*(key_order(dtype, descending) for dtype in dtypes))
    return struct(orders.type.replace("row", "row_order", 1), orders=orders)


def host_radix_keys(keys: NDArray[Any], descending: bool = False) -> NDArray[Any]:
    """What `key_order` gives for each key."""
    unsigned = np.dtype(f"u{keys.itemsize}").type
    flip, infinity = map(unsigned, _constants(keys.dtype, descending))
    radix_keys = keys.view(unsigned)
    if is_float(keys.dtype):
        sign = unsigned(1 << 8 * keys.itemsize - 1)
        magnitude = radix_keys & ~sign
        radix_keys = np.where(
            magnitude > infinity, ~unsigned(0), np.where(radix_keys & sign, infinity - magnitude, infinity + magnitude)
        )
    return radix_keys ^ flip


def host_keys(columns: Sequence[NDArray[Any]], descending: bool = False) -> NDArray[Any]:
    """One array that NumPy orders as kernels order the rows."""
    radix_keys = [np.asarray(host_radix_keys(np.asarray(column), descending)) for column in columns]
    return radix_keys[0] if len(radix_keys) == 1 else np.rec.fromarrays(radix_keys)


def host_order(columns: Sequence[NDArray[Any]], descending: bool = False) -> NDArray[np.int64]:
    """The stable order of the rows, along the last axis."""
    return np.lexsort([host_radix_keys(column, descending) for column in reversed(columns)])
