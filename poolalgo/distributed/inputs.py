"""Checking Dask arrays on the client, which needs neither a pool nor a GPU."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import dask.array as da

from poolalgo.backends.dtypes import as_dtype, is_number
from poolalgo.dispatch.call import MAX_COLUMNS
from poolalgo.errors import ArgumentError, ArgumentTypeError


def take_columns(name: str, x: Any, *, numbers: bool = True, ndim: Collection[int] = (1,)) -> list[Any]:
    """A Dask array, or a tuple of them. Without `numbers` the items are only moved."""
    columns = list(x) if isinstance(x, tuple) else [x]
    if not 0 < len(columns) <= MAX_COLUMNS:
        raise ArgumentError(f"{name} has {len(columns)} columns; give 1 to {MAX_COLUMNS}")
    for column in columns:
        if not isinstance(column, da.Array):
            raise ArgumentTypeError(
                f"{name} is a {type(column).__name__}; give a Dask array, as dask.array.from_array makes"
            )
        if column.ndim not in ndim:
            raise ArgumentError(f"{name} has shape {column.shape}; give a {' or '.join(f'{n}-D' for n in ndim)} array")
        if not is_number(as_dtype(column.dtype, f"{name}.dtype")) and numbers:
            raise ArgumentTypeError(f"{name} has dtype {column.dtype}; give bools, integers or floats")
    return columns


def align(name: str, columns: Sequence[Any]) -> list[Any]:
    """The columns cut at the same rows as the first, and nowhere else."""
    cuts = [column.chunks[0] for column in columns]
    if any(math.isnan(sum(cut)) for cut in cuts):
        if len(set(map(len, cuts))) > 1:
            raise ArgumentError(
                f"{name}: the arrays have {list(map(len, cuts))} chunks, some of unknown size, and must match row by "
                "row: call compute_chunk_sizes() on each first"
            )
    elif len(set(map(sum, cuts))) > 1:
        raise ArgumentError(f"{name}: the arrays have {list(map(sum, cuts))} rows, and must have as many each")
    else:
        columns = [_cut_at(column, cuts[0]) for column in columns]
    return [column.rechunk({1: -1}) if math.prod(column.numblocks[1:]) > 1 else column for column in columns]


def _cut_at(column: Any, cut: tuple[int, ...]) -> Any:
    if column.chunks[0] == cut:
        return column
    if column.size:
        return column.rechunk({0: cut})
    return da.empty_like(column, chunks=(cut, *column.chunks[1:]))  # `rechunk` leaves an empty array as it is.


def shaped_like(x: Any, columns: Sequence[Any]) -> Any:
    """A tuple if `x` is one, else the one column."""
    return tuple(columns) if isinstance(x, tuple) else columns[0]
