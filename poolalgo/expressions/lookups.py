"""Tables in a traced function: `gather`, `searchsorted` and `numpy.interp` for one row."""

from typing import Any

import numpy as np

from poolalgo.backends.dtypes import is_mixed_64
from poolalgo.backends.faults import Fault, site
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions.operands import Lookup, number_dtype
from poolalgo.expressions.promotion import BOOL
from poolalgo.expressions.values import FUNCTIONS, Tracer, Value

_INDEX, _REAL = np.dtype(np.int64), np.dtype(np.float64)


def gather(tracer: Tracer, table: Any, index: Any) -> Any:
    index, tag = tracer.convert(index), fault_tag(tracer, "gather", Fault.INDEX)
    if index.dtype.kind not in "iu":
        raise ArgumentTypeError(f"gather has an index of {index.dtype}: convert it, as in x.astype('i8')")
    if _is_tuple(table):
        return tuple(_item(tracer, _table(tracer, column), index, tag) for column in table)
    return _item(tracer, _table(tracer, table), index, tag)


def searchsorted(tracer: Tracer, table: Any, x: Any, side: str, descending: bool) -> Value:
    keys, x = _table(tracer, table), tracer.convert(x)
    common = x.dtype if is_mixed_64(keys.dtype, x.dtype) else np.promote_types(keys.dtype, x.dtype)
    return tracer.emit(f"search_{side}{'_descending' * descending}", _INDEX, keys, tracer.convert(x, common))


def interp(tracer: Tracer, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    """NumPy's own steps, so that infinite and repeated points give what they give there."""
    if period is not None:
        raise ArgumentTypeError("numpy.interp cannot be traced with period=: pass x % period, and one period's table")
    points, heights = _table(tracer, xp), _table(tracer, fp)
    if hasattr(xp, "shape") and hasattr(fp, "shape") and not 0 < xp.shape[0] == fp.shape[0]:
        raise ArgumentError(f"numpy.interp has {xp.shape[0]} points and {fp.shape[0]} values: give as many, and some")
    size, other_size = tracer.emit("size", _INDEX, points), tracer.emit("size", _INDEX, heights)
    check(tracer, size == other_size, size, other_size, fault_tag(tracer, "interp", Fault.UNEQUAL_COUNTS))
    x, tag = tracer.convert(x, _REAL), fault_tag(tracer, "interp", Fault.INDEX)
    after = tracer.emit("search_right", _INDEX, points, x)
    ends: list[Any] = [np.maximum(after - 1, 0), np.minimum(after, size - 1)]
    x0, x1, y0, y1 = (_item(tracer, table, at, tag).astype(_REAL) for table in (points, heights) for at in ends)
    slope = (y1 - y0) / (x1 - x0)
    forward, backward = slope * (x - x0) + y0, slope * (x - x1) + y1
    y: Any = np.where(np.isnan(forward), np.where(np.isnan(backward) & (y0 == y1), y0, backward), forward)
    y = np.where((x == x0) | (ends[0] == ends[1]), y0, y)
    y = np.where(np.isnan(x) & (size > 1), x, y)
    y = y if left is None else np.where(x < x0, tracer.convert(left, _REAL), y)
    return y if right is None else np.where(x > x1, tracer.convert(right, _REAL), y)


FUNCTIONS[np.interp] = interp


def fault_tag(tracer: Tracer, name: str, kind: Fault) -> Value:
    """Names the user's line. It is a scalar like any other, so it stays with the function wherever that is inlined."""
    return tracer.convert(site(name) << 8 | kind)


def check(tracer: Tracer, holds: Any, value: Value, bound: Value, tag: Value) -> None:
    tracer.emit("check", BOOL, holds, value, bound, tag)


def _item(tracer: Tracer, table: Value, index: Value, tag: Value) -> Any:
    return tracer.emit("gather", table.dtype, table, index, tag)


def _is_tuple(table: Any) -> bool:
    return isinstance(table, tuple) or isinstance(getattr(table, "dtype", None), tuple)


def _table(tracer: Tracer, table: Any) -> Value:
    if _is_tuple(table) or type(table) is Value or not hasattr(table, "dtype"):
        kind = "has several columns" if _is_tuple(table) else f"is {table!r:.40}"
        raise ArgumentTypeError(f"a table {kind}, and must be one device array or Vector: make it with asarray")
    if id(table) not in tracer.tables:
        value = tracer.argument("table", number_dtype(table, "a table"), Lookup(table))
        tracer.tables = tracer.tables | {id(table): value}
    return tracer.tables[id(table)]
