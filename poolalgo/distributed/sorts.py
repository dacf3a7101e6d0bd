"""Sample sorts: sort each chunk, cut all of them at common splitters, and sort what falls between two of those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms import groups
from poolalgo.algorithms import sort as local
from poolalgo.algorithms.operators import UFUNCS, computed_in, usual_result
from poolalgo.algorithms.runs import reduce_by_key
from poolalgo.arrays.checks import flag
from poolalgo.backends.dtypes import DType, is_float
from poolalgo.distributed.chunks import Chunk, back_beside, into_pool, on_gpu
from poolalgo.distributed.exchange import exchange, rows_of
from poolalgo.distributed.graph import TaskGraph, forms_of
from poolalgo.distributed.inputs import align, shaped_like, take_columns
from poolalgo.distributed.splitters import Order
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import trace

_COUNT = np.dtype(np.int64)


def sort(keys: Any, *, descending: bool = False) -> Any:
    """The keys in order, in as many chunks, of about equal size. A tuple sorts by the first, then the second.

    The sort is stable, a descending one too; NaN is greatest, and -0.0 equals 0.0.
    """
    return shaped_like(keys, _sort("sort", take_columns("sort: keys", keys), [], descending))


def sort_by_key(keys: Any, values: Any, *, descending: bool = False) -> tuple[Any, Any]:
    """`(keys, values)` in the order of the keys, as `sort` gives it. Compute or persist the two together."""
    key_columns = take_columns("sort_by_key: keys", keys)
    moved = take_columns("sort_by_key: values", values, numbers=False, ndim=(1, 2))
    results = _sort("sort_by_key", key_columns, moved, descending)
    return shaped_like(keys, results[: len(key_columns)]), shaped_like(values, results[len(key_columns) :])


def group_reduce(keys: Any, values: Any, op: Any = "sum") -> tuple[Any, Any]:
    """`(keys, totals)`, with a row for each distinct key, in ascending order.

    `op` is that of `reduce_by_key`: a name, or an associative function, which meets a key's values in their order.
    """
    key_columns, columns = take_columns("group_reduce: keys", keys), take_columns("group_reduce: values", values)
    is_tuple, order = isinstance(values, tuple), Order(len(key_columns), keeps_groups=True)
    dtypes = _result_dtypes(op, [column.dtype for column in columns], is_tuple)
    graph = TaskGraph("group_reduce", align("group_reduce", key_columns + columns), order, op, is_tuple)
    # Each chunk is reduced first, so a frequent key travels once from each. 16-bit floats are rounded only at the end.
    partial = tuple(map(computed_in, dtypes))
    runs = [graph.add(_chunk_totals, order, op, is_tuple, partial, block) for block in graph.blocks()]
    parts = [graph.add(_part_totals, order, op, is_tuple, dtypes, *bundles) for bundles in exchange(graph, order, runs)]
    results = graph.arrays(parts, forms_of(key_columns) + [(dtype, ()) for dtype in dtypes])
    return shaped_like(keys, results[: order.keys]), shaped_like(values, results[order.keys :])


def unique(values: Any, *, return_counts: bool = False) -> Any:
    """The distinct values, ascending; with `return_counts`, `(values, counts)`."""
    columns, counted = take_columns("unique: values", values), flag("unique: return_counts", return_counts)
    order = Order(len(columns), keeps_groups=True)
    graph = TaskGraph("unique", align("unique", columns), order, counted)
    runs = [graph.add(_chunk_distinct, counted, block) for block in graph.blocks()]
    parts = [graph.add(_part_distinct, order, counted, *bundles) for bundles in exchange(graph, order, runs)]
    results = graph.arrays(parts, forms_of(columns) + [(_COUNT, ())] * counted)
    distinct = shaped_like(values, results[: order.keys])
    return (distinct, results[-1]) if counted else distinct


def _sort(name: str, keys: list[Any], values: list[Any], descending: Any) -> list[Any]:
    order, columns = Order(len(keys), flag(f"{name}: descending", descending)), align(name, keys + values)
    graph = TaskGraph(name, columns, order)
    runs = [graph.add(_chunk, order, block) for block in graph.blocks()]
    parts = runs if len(runs) == 1 else [graph.add(_part, order, *bundles) for bundles in exchange(graph, order, runs)]
    return graph.arrays(parts, forms_of(columns))


def _result_dtypes(op: Any, dtypes: Sequence[DType], is_tuple: bool) -> tuple[DType, ...]:
    if callable(op):
        types = tuple(map(computed_in, dtypes))
        trace(op, (types, types) if is_tuple else types * 2, "group_reduce: op")
        return tuple(dtypes)
    if not (isinstance(op, str) and op in UFUNCS):
        error = ArgumentError if isinstance(op, str) else ArgumentTypeError
        raise error(f"group_reduce: op is {op!r:.40}; give one of {', '.join(UFUNCS)}, or a function of two values")
    if op in ("and", "or", "xor") and any(map(is_float, dtypes)):
        raise ArgumentTypeError(f"group_reduce: op={op!r} takes no floats: convert values to an integer type")
    return tuple(usual_result(op, dtype) for dtype in dtypes)


def _sorted_in_pool(order: Order, chunk: Chunk) -> Chunk:
    columns = into_pool(chunk)
    keys, values = columns[: order.keys], columns[order.keys :]
    is_ours = not any(map(on_gpu, chunk))  # Dask may need its own chunks again.
    if not values:
        return tuple(local.sort(keys, descending=order.descending, out=keys if is_ours else None))
    keys, values = local.sort_by_key(keys, values, descending=order.descending, out=(keys, values) if is_ours else None)
    return *keys, *values


def _chunk(order: Order, chunk: Chunk) -> Chunk:
    return back_beside(chunk[0], _sorted_in_pool(order, chunk))


def _part(order: Order, *bundles: Chunk) -> Chunk:
    return _chunk(order, rows_of(bundles))


def _chunk_totals(order: Order, op: Any, is_tuple: bool, dtypes: tuple[DType, ...], chunk: Chunk) -> Chunk:
    """A hash table adds in any order, so floats are sorted, and their totals are the same in every run."""
    has_floats = any(map(is_float, dtypes))
    columns = _sorted_in_pool(order, chunk) if has_floats else into_pool(chunk)
    values = columns[order.keys :] if is_tuple else columns[-1]
    total = reduce_by_key if has_floats else groups.group_reduce
    keys, totals = total(columns[: order.keys], values, op, dtype=dtypes if is_tuple else dtypes[0])
    return back_beside(chunk[0], [*keys, *(totals if is_tuple else [totals])])


def _part_totals(order: Order, op: Any, is_tuple: bool, dtypes: tuple[DType, ...], *bundles: Chunk) -> Chunk:
    return _chunk_totals(order, op, is_tuple, dtypes, rows_of(bundles))


def _chunk_distinct(counted: bool, chunk: Chunk) -> Chunk:
    found = groups.unique(into_pool(chunk), return_counts=counted)
    return back_beside(chunk[0], [*found[0], found[1]] if counted else found)


def _part_distinct(order: Order, counted: bool, *bundles: Chunk) -> Chunk:
    if counted:
        return _part_totals(order, "sum", False, (_COUNT,), *bundles)
    return _chunk_distinct(False, rows_of(bundles))
