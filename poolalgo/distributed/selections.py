"""The algorithms that move no chunk: each is worked on where it is, and small results meet in a tree."""

import functools
import math
import operator
from typing import Any

import dask
import numpy as np

from poolalgo.algorithms.equal_bins import EqualBins, take_range
from poolalgo.algorithms.histogram import MAX_BINS
from poolalgo.algorithms.histogram import histogram as local_histogram
from poolalgo.algorithms.indexing import gather
from poolalgo.algorithms.select import select as local_select
from poolalgo.algorithms.top_k import top_k as local_top_k
from poolalgo.arrays.checks import flag, whole_number
from poolalgo.backends.dtypes import is_number
from poolalgo.dispatch.call import is_scalar
from poolalgo.distributed.chunks import Chunk, back_beside, concatenate, into_pool, on_gpu
from poolalgo.distributed.graph import TaskGraph, forms_of
from poolalgo.distributed.inputs import align, shaped_like, take_columns
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import trace

_INT64 = np.dtype(np.int64)


def select(values: Any, where: Any) -> Any:
    """The rows for which `where` holds, in order. `where` is a Dask array as a mask, or a function of the columns."""
    columns = take_columns("select: values", values, numbers=False, ndim=(1, 2))
    if callable(where):
        if "stream" in trace(where, tuple(column.dtype for column in columns), "select: where")[0].kinds:
            raise ArgumentTypeError("select: where draws from a Random, and all chunks would get the same numbers")
        masks, test = [], where
    else:
        masks, test = [_single("select: where", where)], None
    graph = TaskGraph("select", align("select", columns + masks), test)
    parts = [graph.add(_kept, test, block) for block in graph.blocks()]
    return shaped_like(values, graph.arrays(parts, forms_of(columns)))


def top_k(keys: Any, k: int, *, largest: bool = True) -> tuple[Any, Any]:
    """`(keys, indices)` of the `k` largest or smallest keys, in one chunk: best first, ties by position."""
    k, largest = whole_number("top_k: k", k), flag("top_k: largest", largest)
    columns = align("top_k", take_columns("top_k: keys", keys))
    graph = TaskGraph("top_k", columns, k, largest)
    best = graph.fold(_best_of_all, [graph.add(_best, k, largest, block) for block in graph.blocks()], k, largest)
    rows = columns[0].shape[0]
    *found, indices = graph.arrays(
        [best], [*forms_of(columns), (_INT64, ())], rows if math.isnan(rows) else min(k, rows)
    )
    return shaped_like(keys, found), indices


def histogram(values: Any, bins: Any, range: Any = None) -> Any:
    """The counts of numpy.histogram, in one chunk. `bins` is a number of equal bins over `range`, or the edges."""
    column = _single("histogram: values", values, [getattr(values, "ndim", 1)])
    if is_scalar(bins) or isinstance(bins, str):
        bins = count = whole_number("histogram: bins", bins, 1, MAX_BINS)
        EqualBins(column.dtype, count, *take_range(range)[:2])  # Refuses bins that it cannot tell apart.
    elif range is not None:
        raise ArgumentError("histogram: bins is not a number, and edges set their own range: leave out range")
    else:
        bins = _edges(bins)
        count = len(bins) - 1
    graph = TaskGraph("histogram", [column], bins, range)
    total = graph.fold(_sum, [graph.add(_counts, bins, range, block) for block in graph.blocks()])
    return graph.arrays([total], [(_INT64, ())], count)[0]


def _single(name: str, x: Any, ndim: Any = (1,)) -> Any:
    if isinstance(x, tuple):
        raise ArgumentTypeError(f"{name} is a tuple; give one Dask array")
    return take_columns(name, x, ndim=ndim)[0]


def _edges(bins: Any) -> Any:
    if dask.is_dask_collection(bins):
        raise ArgumentTypeError("histogram: bins is lazy, and every task needs the edges: pass bins.compute()")
    try:
        edges = bins.get() if on_gpu(bins) else np.array(bins)
    except (TypeError, ValueError):
        edges = np.zeros(0)
    if edges.ndim != 1 or len(edges) < 2 or not is_number(edges.dtype) or not (edges[:-1] <= edges[1:]).all():
        raise ArgumentError("histogram: bins must be a number, or two or more edges that do not decrease, with no NaN")
    return edges


def _kept(test: Any, chunk: Chunk) -> Chunk:
    columns = into_pool(chunk)
    return back_beside(chunk[0], local_select(columns, test) if test else local_select(columns[:-1], columns[-1]))


def _best(k: int, largest: bool, chunk: Chunk) -> Chunk:
    """The keys, their indices, and how many rows they were chosen from: chunk sizes may be unknown until now."""
    keys, indices = local_top_k(into_pool(chunk), k, largest=largest)
    return *back_beside(chunk[0], [*keys, indices]), len(chunk[0])


def _best_of_all(k: int, largest: bool, *parts: Chunk) -> Chunk:
    rows, shifted = 0, []
    for *keys, indices, count in parts:
        shifted.append((*keys, indices + rows))
        rows += count
    *keys, indices = into_pool(concatenate(shifted))
    best, places = local_top_k(tuple(keys), k, largest=largest)
    return *back_beside(parts[0][0], [*best, gather(indices, places)]), rows


def _counts(bins: Any, range: Any, chunk: Chunk) -> Chunk:
    (values,) = into_pool([chunk[0].ravel()])
    return back_beside(chunk[0], [local_histogram(values, bins if is_scalar(bins) else into_pool([bins])[0], range)])


def _sum(*parts: Chunk) -> Chunk:
    return (functools.reduce(operator.add, (counts for (counts,) in parts)),)
