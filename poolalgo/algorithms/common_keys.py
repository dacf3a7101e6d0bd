"""Comparing the keys of two tables whose dtypes differ."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms.ordering import host_keys
from poolalgo.backends.dtypes import DType, is_mixed_64
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.operands import Table
from poolalgo.planning.plan import Columns, Plan


def require_alike(a: Table, b: Table) -> None:
    if len(a.columns) != len(b.columns):
        raise ArgumentError(
            f"{a.name} has {len(a.columns)} columns and {b.name} {len(b.columns)}; give as many of each"
        )


class CommonKeys:
    """Types are promoted as in NumPy. But uint64 and a signed type are compared by their signs, and then their bits."""

    def __init__(self, a: Table, b: Table) -> None:
        require_alike(a.require(ndim=None).require_one_shape(), b.require(ndim=None).require_one_shape())
        self._has_signs = list(map(is_mixed_64, a.dtypes, b.dtypes))
        self._dtypes = tuple(_common(a.name, x, b.name, y) for x, y in zip(a.dtypes, b.dtypes, strict=True))

    def of(self, plan: Plan, table: Table) -> Table:
        """Computed, unless they are common as they are."""
        is_common = table.dtypes == self._dtypes and not any(self._has_signs)
        return table if is_common else plan.mapped(self._converted, table)

    def on_host(self, columns: Columns, descending: bool = False) -> NDArray[Any]:
        return host_keys(self._converted(*columns), descending)

    def _converted(self, *row: Any) -> Columns:
        pairs = zip(row, self._dtypes, self._has_signs, strict=True)
        return tuple(
            item for x, dtype, has_sign in pairs for item in (*([x >= 0] if has_sign else ()), x.astype(dtype))
        )


def _common(name: str, dtype: DType, other_name: str, other: DType) -> DType:
    try:
        return np.dtype(np.uint64) if is_mixed_64(dtype, other) else np.promote_types(dtype, other)
    except TypeError:
        raise ArgumentTypeError(
            f"{name} has dtype {dtype} and {other_name} {other}, with no common one: convert one"
        ) from None
