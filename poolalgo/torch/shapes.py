"""The operators' shape functions: from an algorithm's arguments, a `Table` for each part of its result.

They check nothing. The planner does that when the operator runs.
"""

from collections.abc import Sequence
from typing import Any

import torch

from poolalgo.torch.packing import tensors_in
from poolalgo.torch.tables import Table, least, table

Parts = list[Table]
_UNSIGNED = torch.uint8, torch.uint16, torch.uint32, torch.uint64


def axes_of(axis: Any, ndim: int) -> list[int]:
    named = axis if isinstance(axis, tuple | list) else (axis,)
    return [at for at in range(ndim) if axis is None or any(each == at or each == at - ndim for each in named)]


def _lines(x: Table, axis: Any) -> Table:
    return x.flat() if axis is None else x


def _without(x: Table, axis: Any, instead: Sequence[int] = ()) -> Table:
    axes = axes_of(axis, len(x.shape))
    shape = [extent for at, n in enumerate(x.shape) for extent in (instead if at in axes else [n])]
    return x.shaped(tuple(shape), x.is_vector and 0 not in axes)


def _dynamic(x: Table) -> Table:
    return x.with_rows(x.shape[:1], True)


def _column(rows: Any, dtype: Any, is_vector: bool) -> Table:
    return Table([(rows,)], [dtype], False, is_vector).one(dtype)


def _totals(values: Table, op: str, dtype: Any) -> Table:
    if dtype is not None:
        return values.typed(dtype if isinstance(dtype, tuple) else [dtype for _ in values.dtypes])
    return values.typed([total_dtype(each, op) for each in values.dtypes])


def total_dtype(dtype: Any, op: str) -> Any:
    if dtype.is_floating_point or op not in ("sum", "prod", "mean"):
        return dtype
    return torch.float64 if op == "mean" else torch.uint64 if dtype in _UNSIGNED else torch.int64


def _broadcast(tables: list[Table], dtypes: Sequence[Any], is_tuple: bool) -> Table:
    """As in NumPy, but a Vector's rows are never repeated, and cut those of the others."""
    extents = []
    for back in range(-max([len(x.shape) for x in tables]), 0):
        having = [x for x in tables if len(x.shape) >= -back]
        fixed = [x.shape[back] for x in having if x.shape[back] != 1 or (x.is_vector and len(x.shape) == -back)]
        extents.append(least(fixed) if fixed else 1)
    return Table([tuple(extents) for _ in dtypes], dtypes, is_tuple, any(x.is_vector for x in tables))


# Ordering


def sort(keys: Any, axis: Any, **_: Any) -> Parts:
    return [_lines(table(keys), axis)]


def sort_by_key(keys: Any, values: Any, axis: Any, **_: Any) -> Parts:
    lines = _lines(ordered := table(keys, values), axis)
    return [lines, table(values, keys).with_rows(lines.shape, lines.is_vector, len(ordered.shape))]


def argsort(keys: Any, axis: Any, dtype: Any, **_: Any) -> Parts:
    return [_lines(table(keys), axis).one(dtype)]


def top_k(keys: Any, k: int, axis: Any, dtype: Any, **_: Any) -> Parts:
    lines = _lines(table(keys), axis)
    axes = axes_of(axis, len(lines.shape))
    shape = tuple([least([k, n]) if at in axes else n for at, n in enumerate(lines.shape)])
    best = lines.shaped(shape, lines.is_vector)
    return [best, best.one(dtype)]


def kth_value(keys: Any, **_: Any) -> Parts:
    return [_without(table(keys), -1)]


def top_p(weights: Any, p: Any, **_: Any) -> Parts:
    return [table(weights, p).one(torch.bool)]


def merge(a: Any, b: Any, **_: Any) -> Parts:
    return [_joined(table(a), table(b))]


def merge_by_key(a: Any, a_values: Any, b: Any, b_values: Any, **_: Any) -> Parts:
    return [_joined(table(a, a_values), table(b, b_values)), _joined(table(a_values, a), table(b_values, b))]


def _joined(a: Table, b: Table) -> Table:
    return a.with_rows((a.shape[0] + b.shape[0],), a.is_vector or b.is_vector)


def searchsorted(sorted: Any, queries: Any, dtype: Any, **_: Any) -> Parts:
    if not tensors_in(queries):
        return [table(sorted).shaped((), False).one(dtype)]
    return [(table(queries, sorted) if len(table(sorted).shape) > 1 else table(queries)).one(dtype)]


# Selections and groups


def select(values: Any, where: Any, **_: Any) -> Parts:
    return [_dynamic(table(values, where))]


def partition(values: Any, where: Any, **_: Any) -> Parts:
    return select(values, where) * 2


def nonzero(mask: Any, dtype: Any, **_: Any) -> Parts:
    return [_dynamic(table(mask)).one(dtype)]


def unique(values: Any, return_index: bool, return_inverse: bool, return_counts: bool, dtype: Any, **_: Any) -> Parts:
    distinct = _dynamic(table(values).flat())
    parts = [distinct, distinct.one(dtype), table(values).one(dtype), distinct.one(dtype)]
    return [parts[at] for at, is_wanted in enumerate([True, return_index, return_inverse, return_counts]) if is_wanted]


def run_length_encode(values: Any, dtype: Any, **_: Any) -> Parts:
    return [runs := _dynamic(table(values)), runs.one(dtype)]


def reduce_by_key(keys: Any, values: Any, op: str, dtype: Any, **_: Any) -> Parts:
    return [_dynamic(table(keys, values)), _totals(_dynamic(table(values, keys)), op, dtype)]


group_reduce = reduce_by_key


def isin(values: Any, **_: Any) -> Parts:
    return [table(values).one(torch.bool)]


def join(capacity: int, dtype: Any, **_: Any) -> Parts:
    return [_column(capacity, dtype, True)] * 2


expand = join


# Totals


def reduce(values: Any, op: str, axis: Any, segments: Any, dtype: Any, **_: Any) -> Parts:
    totals = _totals(table(values), op, dtype)
    return [_without(totals, axis) if segments is None else _between(totals, table(segments))]


def _between(x: Table, edges: Table) -> Table:
    return x.with_rows((edges.shape[0] - 1 if edges.shape[0] else 0,), edges.is_vector)


def argmin(values: Any, axis: Any, dtype: Any, **_: Any) -> Parts:
    return [_without(table(values), axis).one(dtype)]


argmax = argmin


def scan(values: Any, op: str, axis: Any, dtype: Any, **_: Any) -> Parts:
    return [_totals(_lines(table(values), axis), op, dtype)]


def scan_by_key(keys: Any, values: Any, op: str, dtype: Any, **_: Any) -> Parts:
    return [_totals(table(values, keys), op, dtype)]


def offsets(counts: Any, dtype: Any, **_: Any) -> Parts:
    given = table(counts)
    return [_column(given.shape[0] + 1, dtype, given.is_vector)]


def bincount(length: int, weights: Any, dtype: Any, **_: Any) -> Parts:
    bins = _column(length, dtype, False)
    return [bins if weights is None else _totals(bins.typed(table(weights).dtypes), "sum", dtype)]


def histogram(bins: Any, weights: Any, dtype: Any, **_: Any) -> Parts:
    if tensors_in(bins):
        return [_between(bincount(0, weights, dtype)[0], table(bins))]
    return bincount(bins, weights, dtype)


# Indexing


def gather(indices: Any, **arguments: Any) -> Parts:
    picks = table(indices)
    return [table(arguments["table"]).with_rows(picks.shape, picks.is_vector)]


def take_along_axis(x: Any, indices: Any, axis: Any, **_: Any) -> Parts:
    lines, picks = table(x), table(indices)
    if axis is None:
        return [lines.shaped(picks.shape, picks.is_vector)]
    return [_broadcast([_without(lines, axis, [1]), picks], lines.dtypes, lines.is_tuple)]


def scatter_sum(like: Any, **_: Any) -> Parts:
    columns = tensors_in(like)
    return [Table([tuple(x.shape) for x in columns], [x.dtype for x in columns], True, False)]


# Draws


def sample(weights: Any, n: int, dtype: Any, **_: Any) -> Parts:
    rows = _without(table(weights), -1)
    return [rows.shaped((*rows.shape, n), rows.is_vector).one(dtype)]


def uniform(size: Any, dtype: Any, usual: Any = torch.float64, **arguments: Any) -> Parts:
    parameters = [table(x) for name, x in arguments.items() if name != "self" and tensors_in(x)]
    shape = () if size is None else tuple(size) if isinstance(size, tuple | list) else (size,)
    return [_broadcast([Table([shape], [], False, False), *parameters], [usual if dtype is None else dtype], False)]


normal = exponential = uniform


def integers(**arguments: Any) -> Parts:
    return uniform(usual=torch.int64, **arguments)
