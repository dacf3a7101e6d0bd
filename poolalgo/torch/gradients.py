"""Backward formulas: see `Gradient`. They are made of poolalgo's own calls, so they never wait."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from poolalgo.algorithms.merge import MAX_KEY_COLUMNS
from poolalgo.torch import algorithms as pt
from poolalgo.torch.autograd import Gradient, with_rows
from poolalgo.torch.packing import tensors_in
from poolalgo.torch.shapes import axes_of
from poolalgo.torch.tables import Shape, counted_like, each_column, table, vector_in
from poolalgo.torch.vector import Vector

Notes = Sequence[Any]  # One for each part of the result.


def _positions(x: Any, axes: int | None = None) -> Any:
    """The number of each item of `x`, or of each block past its first `axes`, in its shape and with its count."""
    shape, device = table(x).shape[:axes], tensors_in(x)[0].device
    dtype = torch.int32 if math.prod(shape) < 2**31 else torch.int64
    return counted_like(x, torch.arange(math.prod(shape), dtype=dtype, device=device).reshape(shape))


def _zero_padded(x: Any) -> Any:
    return x.padded(0) if isinstance(x, Vector) else x


def _data(x: Any) -> Any:
    return x.data if isinstance(x, Vector) else x


# What moves items. The note has, for each item of the result, the position that it came from.


def _sort(result: Any, keys: Any, axis: Any, descending: bool, segments: Any, bits: Any, **others: Any) -> Notes:
    matched = (keys, others["values"]) if "values" in others else keys
    positions = counted_like(matched, _data(_positions(keys))[: table(keys, matched).shape[0]])
    return [pt.sort_by_key(keys, positions, axis=axis, descending=descending, segments=segments, bits=bits)[1]] * 2


def _top_k(result: Any, keys: Any, axis: Any, **_: Any) -> Notes:
    return _take_along_axis(None, keys, result[1], axis)


def _kth_value(result: Any, keys: Any, **_: Any) -> Notes:
    """The first key that equals it."""
    rows, matches = table(keys).shape[0], []
    for column, found in zip(tensors_in(keys), tensors_in(result), strict=True):
        column, found = column[:rows], found.unsqueeze(-1)
        matches.append((column == found) | (column.isnan() & found.isnan()))
    first = pt.argmax(counted_like(keys, functools.reduce(torch.logical_and, matches)))
    lines = _data(first)
    return [counted_like(first, lines + _positions(lines).long() * table(keys).shape[-1])]


def _select(result: Any, values: Any, where: Any, **_: Any) -> Notes:
    return [pt.select(_positions(values, 1), where)]


def _partition(result: Any, values: Any, where: Any, **_: Any) -> Notes:
    return pt.partition(_positions(values, 1), where)


def _gather(result: Any, indices: Any, **_: Any) -> Notes:
    return [_one(indices)]


def _take_along_axis(result: Any, x: Any, indices: Any, axis: Any, **_: Any) -> Notes:
    return [pt.take_along_axis(_positions(x), indices, axis)]


def _one(x: Any) -> Any:
    return counted_like(x, tensors_in(x)[0])


def _scattered(positions: Any, gradient: Any, shape: Shape) -> Any:
    places = _data(positions)
    row = gradient.shape[places.ndim :]
    sums = gradient.new_zeros((math.prod(shape[: len(shape) - len(row)]), *row))
    flat = counted_like(positions, places.reshape(-1), math.prod(places.shape[1:]))
    return pt.scatter(gradient.reshape(places.numel(), *row), flat, out=sums, op="sum").reshape(shape)


# What adds items up. The note has, for each row, the total that it went to; and for a mean, the sizes of those.


def _scatter_sum(result: Any, values: Any, indices: Any, **_: Any) -> Notes:
    return [(counted_like((indices, values), tensors_in(indices)[0][: table(indices, values).shape[0]]), None)]


def _reduce_by_key(result: Any, keys: Any, values: Any, **_: Any) -> Notes:
    return [None, (_runs(keys, values), None)]


def _group_reduce(result: Any, keys: Any, values: Any, op: str, **_: Any) -> Notes:
    keys = _matched(keys, values)
    is_narrow = len(tensors_in(keys)) <= MAX_KEY_COLUMNS
    groups = pt.searchsorted(result[0], keys) if is_narrow else pt.unique(keys, return_inverse=True)[1]
    return [None, (groups, pt.bincount(groups, result[0].capacity) if op == "mean" else None)]


def _matched(keys: Any, values: Any) -> Any:
    rows = table(keys, values).shape[0]
    return counted_like((keys, values), each_column(lambda column: column[:rows], keys))


def _runs(keys: Any, values: Any) -> Any:
    """The number of each row's run."""
    lengths = pt.run_length_encode(_matched(keys, values))[1]
    return counted_like((keys, values), pt.expand(lengths, lengths.capacity)[0].data)


def _gathered(note: Any, gradient: Any, shape: Shape) -> Any:
    totals, sizes = note
    spread = _data(pt.gather(gradient, totals))
    if sizes is not None:
        spread = spread / _data(pt.gather(sizes, totals)).reshape(-1, *[1] * (spread.ndim - 1))
    spread = _zero_padded(counted_like(totals, spread))
    return spread if shape else spread.sum()


def _segments(segments: Any, values: Any) -> tuple[Any, Any]:
    """For each row, its segment, and whether it is in none."""
    after = pt.searchsorted(segments, _data(_positions(values, 1)), side="right")
    offsets = vector_in(segments)
    return after - 1, (after == 0) | (after == (table(segments).shape[0] if offsets is None else offsets.count))


def _reduce(result: Any, values: Any, axis: Any, segments: Any, **_: Any) -> Notes:
    if segments is not None:
        owners, is_outside = _segments(segments, values)
        return [(None, None, owners.masked_fill(is_outside, table(result).shape[0]))]
    return [(_extent(values), axis, None)]


def _spread(note: Any, gradient: Any, shape: Shape) -> Any:
    extent, axis, owners = note
    if owners is not None:  # Rows in no segment take one more total, of zeros.
        return pt.gather(with_rows(gradient, gradient.shape[0] + 1), owners)
    shape = (extent[0], *shape[1:])[: len(shape)]
    axes = axes_of(axis, len(shape))
    return _masked(extent, gradient.reshape([1 if at in axes else n for at, n in enumerate(shape)]).expand(shape))


def _extent(x: Any) -> tuple[Any, Any]:
    """Its rows, and its count if it has one."""
    vector = vector_in(x)
    return (*table(x).shape, 1)[0], None if vector is None else vector.count


def _masked(extent: Any, gradient: Any) -> Any:
    return gradient if extent[1] is None else Vector.wrap(gradient, extent[1]).padded(0)


# Scans. The gradient is a scan from the other end.


def _scan(result: Any, values: Any, axis: Any, exclusive: bool, segments: Any, **_: Any) -> Notes:
    return [(_extent(values), axis, exclusive, *((None, None) if segments is None else _segments(segments, values)))]


def _scan_by_key(result: Any, keys: Any, values: Any, exclusive: bool, **_: Any) -> Notes:
    return [(_extent(runs := _runs(keys, values)), 0, exclusive, _data(runs), None)]


def _scanned_back(note: Any, gradient: Any, shape: Shape) -> Any:
    extent, axis, exclusive, runs, is_outside = note
    gradient = _masked(extent, gradient.reshape((extent[0], *shape[1:])[: len(shape)]))
    if runs is not None:
        sums = pt.scan_by_key(runs.flip(0), gradient.flip(0), exclusive=exclusive).flip(0)
        return sums if is_outside is None else torch.where(is_outside, gradient, sums)
    axes = axes_of(axis, gradient.ndim)
    return pt.scan(gradient.flip(axes), axis=axis, exclusive=exclusive).reshape(gradient.shape).flip(axes)


Gradient("sort", ["keys"], _sort, _scattered)
Gradient("sort_by_key", ["keys", "values"], _sort, _scattered)
Gradient("top_k", ["keys", None], _top_k, _scattered)
Gradient("kth_value", ["keys"], _kth_value, _scattered)
Gradient("select", ["values"], _select, _scattered)
Gradient("partition", ["values", "values"], _partition, _scattered)
Gradient("gather", ["table"], _gather, _scattered)
Gradient("take_along_axis", ["x"], _take_along_axis, _scattered)
Gradient("scatter_sum", ["values"], _scatter_sum, _gathered)
Gradient("reduce_by_key", [None, "values"], _reduce_by_key, _gathered)
Gradient("group_reduce", [None, "values"], _group_reduce, _gathered)
Gradient("reduce", ["values"], _reduce, _spread)
Gradient("scan", ["values"], _scan, _scanned_back)
Gradient("scan_by_key", ["values"], _scan_by_key, _scanned_back)
