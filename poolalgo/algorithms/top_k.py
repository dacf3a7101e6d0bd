"""The best k keys of an array, or of each of its lines. kernels/top_k.cuh explains the method."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Axis, Lines, take_axis
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.ordering import host_order, key_order, last_key
from poolalgo.algorithms.segments import Segments
from poolalgo.algorithms.sort import plan_sort
from poolalgo.arrays.checks import flag, whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import Argument, struct
from poolalgo.planning import moves
from poolalgo.planning.operands import Column, Form, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
UNROLL = 4
MAX_BLOCKS_PER_SM = 64
BLOCK_SHAPES = {64: (32, 2), 256: (32, 8), 1024: (128, 8), 4096: (256, 16), 16384: (1024, 16)}  # Threads and items.
FEW_ROWS_SHAPES = BLOCK_SHAPES | {4096: (1024, 4)}  # With multiprocessors to spare, only a block's own time counts.
FEW = {2: 16, 8: 8}  # A lane's items in a short row, and the largest k that a warp picks from those one by one.
GROUP = 32
MAX_K_IN_A_BLOCK = 1024
MAX_ITEMS_FOR_ONE_LAUNCH = 2**19  # Below this a second launch costs more than a tree of minima saves.
SHORTLIST_GROUP = 16
MIN_SHORTLIST_GAIN = 4  # A shortlist must be this many times shorter than its row.
_MAX_LEVELS = 12  # As in `minima_tree`.


def top_k(
    keys: Any,
    k: int,
    *,
    axis: int | None = -1,
    largest: bool = True,
    dtype: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`(keys, indices)` of the `k` largest or smallest keys along `axis`: best first, ties by position.

    Fewer than `k` keys give what there is. `dtype` is that of the indices.
    """
    k, largest = whole_number("top_k: k", k), flag("top_k: largest", largest)
    call = new_call("top_k", stream)
    call.table("keys", keys)
    return call.run(_top_k, out, k, take_axis("top_k", axis), largest, dtype, parts=2)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """`key_rows` in C++."""

    rows: Length
    width: Length
    is_flat: bool

    @property
    def argument(self) -> Argument:
        return struct("key_rows", rows=self.rows, width=self.width)

    def scratch(self, plan: Plan, dtype: Any, width: int) -> Column:
        return plan.scratch(dtype, (self.rows.capacity, width))


def _top_k(plan: Plan, keys: Table, wanted: int, axis: Axis, largest: bool, asked: Any) -> HostVersion:
    lines = Lines.along(plan, keys.require(ndim=None), keys.length, axis)
    if segments := lines.segments():
        shape = _Rows(segments.rows, Length(lines.length.capacity), False)
    else:
        shape = _Rows(Length(1), lines.length, True)
    k = min(wanted, shape.width.capacity)
    dtype = index_dtype(plan, asked, shape.width.capacity - 1, 1)
    forms, sink, length = (lines.item_form(keys), Form.of(dtype)), plan.sink(shape.rows.capacity), Length(k)
    if lines.first:
        results = [plan.result(lines.form(form, k), keys.length) for form in forms]
    else:
        to, results = plan.dynamic_result(
            k, *(lines.form(form, k) for form in forms), is_vector=bool(keys.length.counts)
        )
        sink, length = to if shape.is_flat else sink, Length(k, results[0].length.counts)
        if not shape.is_flat:
            moves.commit(plan, lines.length.at_most(k), to)

    items = lines.as_items(keys, [last_key(each, largest) for each in keys.dtypes])
    best, positions = (lines.room_for(result, form, k) for result, form in zip(results, forms, strict=True))
    kind, indices = f"top_k_result<{{keys}}, u{8 * dtype.itemsize}>", positions.columns[0].bits
    result = struct(kind, keys=best.bits, indices=indices, k=k, is_flat=shape.is_flat, to=sink)
    if k > MAX_K_IN_A_BLOCK or len(keys.columns) > 1:
        _choose_by_sorting(plan, shape, items, k, largest, result)
    elif per_lane := _items_in_a_warp(shape, items, k):
        launch = plan.kernel("top_k.cuh", "top_few", plan.grid(shape.rows.capacity, 4, 16), 4 * 32, [per_lane])
        launch(shape=shape, keys=items.bits, order=key_order(items.dtypes[0], largest), result=result)
    else:
        _choose_in_blocks(plan, shape, items, k, largest, result)
    for chosen, into in zip((best, positions), results, strict=True):
        lines.put_back(chosen, into, length)

    def on_host(note: Note, keys: Columns) -> Sequence[Columns]:
        rows = list(map(lines.host_rows, keys))
        order = host_order(rows, largest)[:, :wanted]
        parts = [np.take_along_axis(column, order, 1) for column in rows], [order.astype(dtype)]
        return [lines.host_put_back(tuple(x.ravel() for x in part), keys[0].shape, order.shape[1]) for part in parts]

    return on_host


def _items_in_a_warp(shape: _Rows, keys: Table, k: int) -> int:
    """For each lane; 0 unless `top_few` is the quicker way."""
    fitting = (items for items, most in FEW.items() if shape.width.capacity <= 32 * items and k <= most)
    return next(fitting, 0) if keys.dtypes[0].itemsize <= 4 else 0


def _minima(
    plan: Plan, shape: _Rows, shift: int, group: int, level: Column, order: Argument, count: Argument | None = None
) -> Column:
    """The level above `level`, whose nodes each cover 2**shift keys."""
    minima = shape.scratch(plan, level.flat.bits.dtype, -(-shape.width.capacity // (group << shift)))
    grid = plan.grid(minima.size * group * level.dtype.itemsize, THREADS * UNROLL * 16, MAX_BLOCKS_PER_SM)
    launch = plan.kernel("top_k.cuh", "group_minima", grid, THREADS, [group, UNROLL])
    launch(shape=shape, shift=shift, keys=level.flat.bits, order=order, minima=minima, groups=count or plan.sink(0))
    return minima


def _choose_in_blocks(plan: Plan, shape: _Rows, keys: Table, k: int, largest: bool, result: Argument) -> None:
    (column,), width, most = keys.columns, shape.width.capacity, max(BLOCK_SHAPES)
    shift = min(GROUP, most // max(k, 1)).bit_length() - 1
    needed = max(k << shift, 256)
    if k == 0 or (width <= most and (width <= 2 * needed or column.size <= MAX_ITEMS_FOR_ONE_LAUNCH)):
        needed = width if k else 0
    elif column.size <= MAX_ITEMS_FOR_ONE_LAUNCH:
        needed = max(needed, min(-(-width >> shift), most))
    room = min(size for size in BLOCK_SHAPES if size >= needed)

    order, levels = key_order(column.dtype, largest), [column.bits]
    while k and width > room << shift * (len(levels) - 1):
        level_order = order if len(levels) == 1 else key_order(levels[0].dtype)
        levels.append(_minima(plan, shape, shift * (len(levels) - 1), 1 << shift, levels[-1], level_order))
    minima = [*levels[1:], *[None] * _MAX_LEVELS][:_MAX_LEVELS]
    tree = struct(f"minima_tree<u{8 * column.dtype.itemsize}>", levels=len(levels) - 1, shift=shift, minima=minima)
    shapes = FEW_ROWS_SHAPES if shape.rows.capacity <= plan.multiprocessors else BLOCK_SHAPES
    (threads, items), grid = shapes[room], plan.grid(shape.rows.capacity, 1, MAX_BLOCKS_PER_SM)
    min_blocks_per_sm = max(1, (1024 if column.dtype.itemsize < 8 else 512) // threads)
    shared = 24 * (k + k % 2)  # Whole 16-byte words, as the compiler reads them.
    launch = plan.kernel("top_k.cuh", "top_k", grid, threads, [threads, items], min_blocks_per_sm, shared)
    launch(shape=shape, keys=keys.bits, order=order, tree=tree, result=result)


def _choose_by_sorting(plan: Plan, shape: _Rows, keys: Table, k: int, largest: bool, result: Argument) -> None:
    width, shift = shape.width.capacity, SHORTLIST_GROUP.bit_length() - 1
    if k and len(keys.columns) == 1 and width >= MIN_SHORTLIST_GAIN * k * SHORTLIST_GROUP:
        (column,), width = keys.columns, k * SHORTLIST_GROUP
        order = key_order(column.dtype, largest)
        shortlist = struct("shortlist", groups=_best_groups(plan, shape, column, order, k), k=k, shift=shift)
        radix_keys = shape.scratch(plan, column.bits.dtype, width)
        launch = _kernel(plan, "shortlist_radix_keys", radix_keys.size)
        launch(shape=shape, keys=column.bits, order=order, list=shortlist, radix_keys=radix_keys)
        ranked = _argsort(plan, dataclasses.replace(shape, width=Length(width)), [radix_keys])
    else:
        shortlist = struct("shortlist", groups=None, k=k, shift=shift)
        ranked = _argsort(plan, shape, keys.columns, largest)
    launch = _kernel(plan, "first_k", shape.rows.capacity * k)
    launch(shape=shape, keys=keys.bits, list=shortlist, sorted=ranked, stride=width, result=result)


def _best_groups(plan: Plan, shape: _Rows, keys: Column, order: Argument, k: int) -> Column:
    """The numbers of each row's k groups with the least minima, ascending."""
    groups = shape.scratch(plan, "u4", k)
    with plan.scope():
        width, count = Length(-(-shape.width.capacity // SHORTLIST_GROUP)), None
        if shape.width.counts:
            width, count = plan.scratch_length(width.capacity)
        minima = _minima(plan, shape, 0, SHORTLIST_GROUP, keys, order, count)
        ranked = _argsort(plan, dataclasses.replace(shape, width=width), [minima])
        moves.move(plan, shape.rows, Column(ranked.dtype, groups.shape, ranked.address, (ranked.row_bytes, 4)), groups)
        _sort(plan, dataclasses.replace(shape, width=width.at_most(k)), [groups], None, False)
    return groups


def _argsort(plan: Plan, shape: _Rows, keys: Sequence[Column], descending: bool = False) -> Column:
    indices = shape.scratch(plan, "u4", shape.width.capacity)
    _sort(plan, shape, keys, indices, descending)
    return indices


def _sort(plan: Plan, shape: _Rows, keys: Sequence[Column], indices: Column | None, descending: bool) -> None:
    """Sort each row: into `indices` if given, and otherwise in place."""
    rows, items, segments = shape.width, shape.width, None
    if not shape.is_flat:
        rows = Length(shape.rows.capacity)  # Rows past a Vector's count are sorted too, and never read.
        segments = Segments.of_rows(plan, rows, shape.width.capacity)
        items = Length(segments.items)
    table = Table("keys", tuple(column.flat for column in keys), items)
    into = Table("indices", (indices.flat,), items) if indices else None
    plan_sort(plan, rows, table, None if into else table, None, into, descending=descending, segments=segments)


def _kernel(plan: Plan, function: str, items: int) -> Callable[..., None]:
    return plan.kernel("top_k.cuh", function, plan.grid(items, THREADS, MAX_BLOCKS_PER_SM), THREADS)
