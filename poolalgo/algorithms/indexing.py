"""Reading and writing rows by index."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.algorithms.index_types import sign_bit, valid_indices
from poolalgo.algorithms.operators import UFUNCS, computed_in, take_combiner
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, Passable, struct
from poolalgo.backends.dtypes import DType, is_float, is_number
from poolalgo.dispatch.call import Call, is_scalar
from poolalgo.dispatch.signature import COMPUTED, STRIDED
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import lookups
from poolalgo.expressions.values import tracer_of
from poolalgo.planning import computed, moves
from poolalgo.planning.operands import WORD_SIZES, Column, Form, Function, Length, Scalar, Table, check_cast
from poolalgo.planning.plan import HostVersion, Note, Plan

THREADS = 256
ITEMS = 4
MIN_BLOCKS_PER_SM = 4
MAX_BLOCKS_PER_SM = 64  # For a Vector. Blocks that do not loop stay closer together, which suits the cache.
COMBINE_MAX_BLOCKS_PER_SM = 8
COMBINE_SLOTS = 1024
MAX_FUSED_COLUMNS = 4
WINDOW_SHARE = 0.65  # Of the L2 cache.
MIN_WINDOWS = 4  # With fewer, the cache copes alone.
MAX_WINDOWS = 12  # More would read the indices too often.
WINDOW_ITEMS = 8

_FIRST_AXIS = struct("first_axis", unused=0)

# An op's `atomic` in C++, and the kinds of 4- and 8-byte numbers that have that instruction.
_ATOMICS = {
    "sum": ("add", "iuf"),
    "min": ("min", "iu"),
    "max": ("max", "iu"),
    "and": ("bit_and", "iu"),
    "or": ("bit_or", "iu"),
    "xor": ("bit_xor", "iu"),
}


def gather(table: Any, indices: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`table[indices]`. An index that is negative or too large is a fault, and gives a row of zeros.

    In a traced function, the index is one value of the row.
    """
    if tracer := tracer_of("gather", indices, out, stream):
        return lookups.gather(tracer, table, indices)
    call = new_call("gather", stream)
    call.table("table", table)
    call.table("indices", indices, COMPUTED)
    return call.run(_gather, out)


def scatter(
    values: Any, indices: Any, *, out: Any, op: str | Callable[..., Any] | None = None, stream: Any = None
) -> Any:
    """`out[indices] = values`, where `values` may be a scalar. Returns `out`.

    Among equal indices any one row wins, unless `op` combines them all with what `out` holds: "sum", "prod", "min",
    "max", "and", "or", "xor", or an associative and commutative function. A bad index is a fault, and is skipped.
    """
    if out is None:
        raise ArgumentTypeError("scatter: out is None; give the array or Vector to write into")
    call = new_call("scatter", stream)
    dtypes = call.table("out", out, STRIDED)
    call.table("indices", indices, COMPUTED)
    take_values(call, values, len(dtypes))
    if op is None:
        return call.run(_scatter, out)
    name = op if isinstance(op, str) else None
    if name not in UFUNCS and not callable(op):
        raise ArgumentError(f"scatter: op={op!r} is unknown; give one of {', '.join(UFUNCS)}, or a function")
    if name is None and len(dtypes) > 1:
        raise ArgumentTypeError("scatter: a function as op combines one column; scatter each column on its own")
    for dtype in dtypes:
        if not is_number(dtype) or (is_float(dtype) and name in ("and", "or", "xor")):
            raise ArgumentTypeError(f"scatter: out has dtype {dtype}, which op={op!r} cannot combine: convert it")
        take_combiner(call, getattr(np, UFUNCS[name]) if name else op, (_working_dtype(dtype, name),) * 2)
    return call.run(_combine, out, name)


def take_values(call: Call, values: Any, columns: int) -> None:
    """One table, or a scalar for each column."""
    scalars = tuple(values) if isinstance(getattr(values, "dtype", values), tuple) else (values,) * columns
    if scalars and all(is_scalar(value) or getattr(value, "ndim", None) == 0 for value in scalars):
        for value in scalars:
            call.scalar("values", value)
    else:
        call.table("values", values, COMPUTED)


class Indices:
    """Checked indices below `limit`, and the launches that go through them. `lines` is as in `index_list` in C++."""

    def __init__(
        self,
        plan: Plan,
        rows: Length,
        column: Column,
        limit: Length,
        lines: Argument = _FIRST_AXIS,
        reader: Callable[[Table], Argument] = computed.reader,
    ) -> None:
        self._plan, self._is_counted = plan, bool(rows.counts)
        per_row = math.prod(column.row_shape)
        self._most = rows.capacity * per_row
        items = plan.readable(Table("indices", (column.flat.bits,), rows), rows)
        members: dict[str, Any] = {"items": reader(items), "sign_bit": sign_bit(column.dtype), "limit": limit}
        members |= {"lines": lines, "faults": plan.faults()}
        self.argument = struct("index_list<{items}, {lines}>", rows=rows, per_row=per_row, **members)

    def launch(self, function: str, items: int, **arguments: Passable) -> None:
        """A kernel that handles that many `items` for each index."""
        grid = self.grid(items, MAX_BLOCKS_PER_SM if self._is_counted else None)
        launch = self._plan.kernel("indexing.cuh", function, grid, THREADS, [ITEMS], MIN_BLOCKS_PER_SM)
        launch(indices=self, **arguments)

    def grid(self, width: int, max_blocks_per_sm: int | None) -> int:
        return self._plan.grid(self._most * width, THREADS * ITEMS, max_blocks_per_sm)

    def move(self, function: str, source: Table, target: Table, **options: Passable) -> None:
        """Narrow columns go several to a launch, and wide ones each in its own."""
        pairs = [(a, _with_rows_of(a, b)) for a, b in zip(source, target, strict=True)]
        narrow = [pair for pair in pairs if pair[0].row_bytes in WORD_SIZES]
        for start in range(0, len(narrow), MAX_FUSED_COLUMNS):
            sides = zip(*narrow[start : start + MAX_FUSED_COLUMNS], strict=True)
            values, out = (source.with_columns(side).bits for side in sides)
            self.launch(function, 1, width=_width(1), values=computed.reader(values), out=out, **options)
        for a, b in pairs:
            if (size := a.row_bytes) not in WORD_SIZES:
                words = size // math.gcd(size, 16)
                self.launch(f"{function}_wide", words, row_bytes=size, values=a.raw, out=b.raw, **options)


def _width(items: int) -> Passable:
    """The usual width is a compile-time constant, which rids the kernel of its divisions."""
    return Argument("constant<1>") if items == 1 else items


def _with_rows_of(model: Column, column: Column) -> Column:
    return Column(column.dtype, (column.capacity, *model.row_shape), column.address)


def _gather(plan: Plan, table: Table, indices: Table) -> HostVersion:
    table.require_rows()
    column = indices.single(ndim=(1, 2), kinds="iu")
    form = Form(table.dtypes, tuple(column.row_shape + c.row_shape for c in table), table.is_tuple)
    is_one_launch = table.is_narrow and len(table.columns) <= MAX_FUSED_COLUMNS
    result = plan.result(form, indices.length, over_any=[indices] if is_one_launch else [])
    Indices(plan, indices.length, column, table.length).move("gather", table, result)

    def on_host(note: Note, table: Any, indices: Any) -> Any:
        valid = valid_indices(note, indices[0], len(table[0]))
        taken = tuple(np.zeros(valid.shape + column.shape[1:], column.dtype) for column in table)
        for column, into in zip(table, taken, strict=True):
            into[valid] = column[indices[0][valid]]
        return [taken]

    return on_host


def check_values(values: tuple[Any, ...], out: Table) -> None:
    given = values[0].columns if isinstance(values[0], Table) else values
    if len(given) != len(out.columns):
        raise ArgumentError(
            f"values has {len(given)} columns and {out.name} has {len(out.columns)}; give as many of each"
        )
    for source, target in zip(given, out, strict=True):
        if isinstance(source, Column):
            check_cast(out.name, source.dtype, target.dtype)


def _begin_scatter(plan: Plan, out: Table, indices: Table, values: tuple[Any, ...]) -> tuple[Length, Table]:
    """Check the arguments. Returns the number of indices, and a result that starts as what `out` holds."""
    out.require_rows()
    indices.single(kinds="iu")
    check_values(values, out)
    for source, target in zip(values[0].require_rows(), out, strict=True) if isinstance(values[0], Table) else ():
        if source.row_shape != target.row_shape:
            raise ArgumentError(f"values has shape {source.shape} and out {target.shape}; their rows must be alike")
    rows = plan.rows(indices, *values)
    result = plan.result(out.form, out.length, over=out)
    moves.move_table(plan, out.length, out, result)
    return rows, result


def _sources(plan: Plan, rows: Length, values: tuple[Any, ...], dtypes: tuple[DType, ...]) -> list[Any]:
    """A Column or a Scalar of each dtype."""
    if isinstance(values[0], Scalar):
        return [scalar.cast(dtype) for scalar, dtype in zip(values, dtypes, strict=True)]
    table = plan.stored(values[0]) if any(values[0].form.row_shapes) else plan.readable(values[0], rows)
    return [moves.converted(plan, rows, column, dtype) for column, dtype in zip(table, dtypes, strict=True)]


def _host_columns(note: Note, out: Any, indices: Any, values: Any) -> Iterator[tuple[NDArray[Any], ...]]:
    """For each column: a copy of `out`, the valid indices, and their rows."""
    valid = valid_indices(note, indices[0], len(out[0]))
    for column, source in zip(out, values[0] if isinstance(values[0], tuple) else values, strict=True):
        yield column.copy(), indices[0][valid], np.broadcast_to(source, valid.shape + column.shape[1:])[valid]


def plan_scatter(plan: Plan, rows: Length, places: Indices, values: tuple[Any, ...], result: Table) -> None:
    sources = _sources(plan, rows, values, result.dtypes)
    if isinstance(values[0], Scalar):
        for scalar, column in zip(sources, result, strict=True):
            width = math.prod(column.row_shape)
            places.launch("scatter_scalar", width, width=_width(width), value=scalar, out=column)
        return
    winners: Passable = Argument("u32*", (0,))
    if len(sources) > 1 or not result.is_narrow:
        winners = plan.scratch("u4" if rows.capacity <= 2**32 else "u8", result.length.capacity)
        places.launch("scatter_claim", 1, winners=winners)
    places.move("scatter", result.with_columns(sources), result, winners=winners)


def _windows(plan: Plan, rows: Length, indices: Table, values: Any, result: Table) -> int:
    """How many a scatter may take, as in scatter_windows.cuh. 0 unless stored items fill at least half of an array."""
    if not isinstance(values, Table) or len(result.columns) > 1 or rows.counts or result.length.counts:
        return 0
    (source,), (target,), (at,) = values, result, indices
    if source.is_computed or at.is_computed or source.dtype != target.dtype or target.row_shape or not result.is_narrow:
        return 0
    windows = -(-target.capacity * target.row_bytes // int(WINDOW_SHARE * plan.cache_bytes))
    return int(windows) if MIN_WINDOWS <= windows <= MAX_WINDOWS and 2 * rows.capacity >= target.capacity else 0


def _streamed(table: Table) -> Argument:
    (column,) = table.bits
    return struct(f"streamed<u{8 * column.row_bytes}>", data=column)


def _scatter_in_windows(plan: Plan, windows: int, rows: Length, indices: Table, values: Table, result: Table) -> None:
    (at,), (out,), is_spread = indices, result.bits, plan.scratch("u4", 1)
    launch = plan.kernel("scatter_windows.cuh", "sample_spread", 1, 1024, [1024])
    sizes = {"item_bytes": out.row_bytes, "cache_bytes": plan.cache_bytes}
    launch(indices=at.bits, n=rows.capacity, **sizes, is_spread=is_spread)
    places, size = Indices(plan, rows, at, result.length, reader=_streamed), -(-out.capacity // windows)
    grid = plan.grid(rows.capacity, THREADS * WINDOW_ITEMS, MAX_BLOCKS_PER_SM)
    tuning = [THREADS, WINDOW_ITEMS]
    launch = plan.kernel("scatter_windows.cuh", "scatter_window", grid, THREADS, tuning, MIN_BLOCKS_PER_SM)
    for window in range(windows + 1):
        launch(indices=places, is_spread=is_spread, first=window * size, size=size, values=_streamed(values), out=out)


def _scatter(plan: Plan, out: Table, indices: Table, *values: Any) -> HostVersion:
    rows, result = _begin_scatter(plan, out, indices, values)
    if windows := _windows(plan, rows, indices, values[0], result):
        _scatter_in_windows(plan, windows, rows, indices, values[0], result)
    else:
        plan_scatter(plan, rows, Indices(plan, rows, indices.columns[0], out.length), values, result)

    def on_host(note: Note, out: Any, indices: Any, *values: Any) -> Any:
        columns = []
        for column, at, rows in _host_columns(note, out, indices, values):
            column[at] = rows
            columns.append(column)
        return [tuple(columns)]

    return on_host


def _working_dtype(dtype: DType, name: str | None) -> DType:
    return computed_in(dtype) if name in ("sum", "prod") else dtype


def _combine(plan: Plan, out: Table, indices: Table, *operands: Any) -> HostVersion:
    count, name = len(out.columns), operands[-1]
    values, functions = operands[: -1 - count], operands[-1 - count : -1]
    rows, result = _begin_scatter(plan, out, indices, values)
    places = Indices(plan, rows, indices.columns[0], out.length)
    dtypes = tuple(_working_dtype(dtype, name) for dtype in result.dtypes)
    sources = _sources(plan, rows, values, dtypes)
    for source, column, dtype, function in zip(sources, result, dtypes, functions, strict=True):
        totals = moves.converted(plan, out.length, column, dtype)
        _launch_combine(plan, places, source, totals, function, name)
        if totals is not column:
            moves.convert(plan, out.length, totals, column)

    def on_host(note: Note, out: Any, indices: Any, *operands: Any) -> Any:
        columns = zip(_host_columns(note, out, indices, operands[:-count]), dtypes, operands[-count:], strict=True)
        return [
            tuple(
                _combine_on_host(column.astype(dtype), at, rows.astype(dtype), function).astype(column.dtype)
                for (column, at, rows), dtype, function in columns
            )
        ]

    return on_host


def _launch_combine(
    plan: Plan, places: Indices, source: Passable, totals: Column, function: Function, name: str | None
) -> None:
    if len(function.dtypes) != 1:
        raise ArgumentTypeError(f"op returns {len(function.dtypes)} values, and must return one")
    check_cast("op", function.dtypes[0], totals.dtype)
    atomic, kinds = _ATOMICS.get(name or "", ("none", ""))
    is_native = totals.dtype.itemsize >= 4 and totals.dtype.kind in kinds
    tuning: list[int | str] = [ITEMS, COMBINE_SLOTS, f"atomic::{atomic if is_native else 'none'}"]
    width = math.prod(totals.row_shape)
    grid = places.grid(width, COMBINE_MAX_BLOCKS_PER_SM)
    launch = plan.kernel("scatter_combine.cuh", "scatter_combine", grid, THREADS, tuning, MIN_BLOCKS_PER_SM)
    values = computed.reader(Table("values", (source,), Length(0))) if isinstance(source, Column) else source
    launch(indices=places, width=_width(width), values=values, out=totals, function=function)


def _combine_on_host(totals: NDArray[Any], at: NDArray[Any], rows: NDArray[Any], function: Any) -> NDArray[Any]:
    """Halves the rows of each index until one is left, so that even one crowded index takes few rounds."""
    order = np.argsort(at, kind="stable")
    at, rows = at[order], rows[order]
    while True:
        is_second = (np.arange(len(at)) - np.searchsorted(at, at)) % 2 == 1
        seconds = np.flatnonzero(is_second)
        if not len(seconds):
            totals[at] = function(totals[at], rows)[0]
            return totals
        rows[seconds - 1] = function(rows[seconds - 1], rows[seconds])[0]
        at, rows = at[~is_second], rows[~is_second]
