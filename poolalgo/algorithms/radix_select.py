"""A row's k-th key, and its largest weights up to a share of all: no sort, but see kernels/radix_select.cuh."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.algorithms.merge import key_bytes, limit_columns
from poolalgo.algorithms.ordering import host_order, row_order
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import ArrayCall
from poolalgo.backends.declarations import Argument, struct
from poolalgo.backends.dtypes import c_name, is_float
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.call import is_scalar
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning import computed
from poolalgo.planning.operands import Form, Scalar, Table, number
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

BLOCK_SHAPES = {1024: (32, 8), 16384: (256, 8), math.inf: (1024, 11)}  # By the most items in a row: threads, bits.
LOADED_BYTES = 64
MIN_BLOCK_ITEMS = 32768  # Of a row that several blocks share.
MAX_KEPT = 1 << 17  # Candidates that are copied for the later passes,
LOG_MIN_GAIN = 8  # if they are this much fewer than the row's keys.
MAX_WEIGHTS = 2**31 - 1

_SIGNIFICANT_BITS = {"bfloat16": 15, "float16": 18}  # Those of a float32 that can be set, from the exponent on.


def kth_value(keys: Any, k: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Item `k`, counted from 0, of the sorted keys, or of each sorted row. `k` may be a 0-d array."""
    call = ArrayCall("kth_value", stream)
    call.table("keys", keys, COMPUTED)
    if is_scalar(k) or getattr(k, "ndim", None) != 0:
        call.length(whole_number("kth_value: k", k))
    else:
        call.scalar("k", k)
    return call.run(_kth_value, out)


def top_p(weights: Any, p: Any, *, out: Any = None, stream: Any = None) -> Any:
    """A mask of each row's fewest largest weights whose sum reaches `p` times the row's; ties by position.

    `p` is a number, a 0-d array, or one for each row.
    """
    call = ArrayCall("top_p", stream)
    call.table("weights", weights, COMPUTED)
    if not is_scalar(p):
        call.table("p", p)
    elif 0 <= p <= 1:
        call.scalar("p", p)
    else:
        raise ArgumentError(f"top_p: p is {p}, and must lie between 0 and 1")
    return call.run(_top_p, out)


class _Selection:
    """The launches that search each of some lines, which are rows."""

    def __init__(self, plan: Plan, lines: Lines, source: Table) -> None:
        self._plan, self._lines = plan, lines
        self.input = plan.stored(source) if computed.is_costly(source) else plan.readable(source, lines.rows)
        self._threads, self._bits = next(
            shape for most, shape in BLOCK_SHAPES.items() if most == math.inf or lines.length.capacity <= most
        )

    def passes(self, bits: int) -> int:
        return -(-bits // self._bits)

    def launch(self, search: Argument, passes: int, limbs: int, key_size: int, keeps: bool) -> None:
        plan, rows, width = self._plan, self._lines.outer, self._lines.length
        blocks = max(min(plan.multiprocessors // max(rows.capacity, 1), width.capacity // MIN_BLOCK_ITEMS), 1)
        shared = struct("shared_rows", blocks=1, states=None, sums=None, arrived=None, kept=None, room=0)
        if blocks > 1:
            room = min(width.capacity >> LOG_MIN_GAIN, MAX_KEPT) * keeps
            shared = struct(
                "shared_rows",
                blocks=blocks,
                states=plan.scratch(np.uint8, rows.capacity * (key_size + 32)).address,
                sums=plan.zeroed(np.uint64, rows.capacity * limbs << self._bits),
                arrived=plan.zeroed(np.uint32, rows.capacity),
                kept=plan.scratch(np.uint8, rows.capacity * room * key_size).address,
                room=room,
            )
        loaded = sum(max(dtype.itemsize, 4) for dtype in computed.loaded_dtypes(self.input))
        tuning = [self._threads, self._bits, max(LOADED_BYTES // max(loaded, 4), 1)]
        grid, min_blocks_per_sm = plan.grid(rows.capacity * blocks, 1, 256), min(1024 // self._threads, 16)
        launch = plan.kernel("radix_select.cuh", "radix_select", grid, self._threads, tuning, min_blocks_per_sm)
        for first, end in [(at, at + 1) for at in range(passes + 1)] if blocks > 1 else [(0, passes + 1)]:
            launch(rows=rows, width=width, search=search, shared=shared, first_pass=first, end_pass=end)


def _kth_value(plan: Plan, keys: Table, k: Scalar | int) -> HostVersion:
    lines = Lines.along(plan, keys.require(ndim=None), keys.length, -1)
    limit_columns(keys)
    if isinstance(k, Scalar):
        if k.source.dtype.kind not in "iu":  # type: ignore[union-attr]
            raise ArgumentTypeError(f"k has dtype {k.source.dtype}, and must be an integer")  # type: ignore[union-attr]
        rank = k.cast(np.dtype(np.int64)).argument
    elif k < lines.length.capacity or lines.length.counts:
        rank = number(np.dtype(np.int64), k)
    else:
        raise ArgumentError(f"k is {k}, and there are {lines.length.capacity} keys to choose from: count from 0")
    result = lines.totals(Form.of(*keys.dtypes, is_tuple=keys.is_tuple))
    selection = _Selection(plan, lines, keys)
    passes = [selection.passes(8 * dtype.itemsize) for dtype in keys.dtypes]
    search = struct(
        "kth_search<{input}, {order}, {k}, {out}>",
        input=computed.reader(selection.input.flat.bits),
        order=row_order(keys.dtypes),
        passes=passes,
        k=rank,
        out=result.flat.bits,
        faults=plan.faults(are_possible=isinstance(k, Scalar) or bool(lines.length.counts)),
    )
    selection.launch(search, sum(passes), 1, key_bytes(keys), keeps=True)

    def on_host(note: Note, keys: Columns, k: int) -> Sequence[Columns]:
        *lead, width = keys[0].shape
        if 0 <= k < width:
            at = host_order(keys)[..., k : k + 1]
            return [tuple(_canonical(np.take_along_axis(column, at, -1)[..., 0]) for column in keys)]
        if math.prod(lead):
            note(Fault.INDEX, k, width)
        return [tuple(np.zeros(lead, column.dtype) for column in keys)]

    return on_host


def _canonical(x: Any) -> Any:
    """The kernel knows only the radix key, which has no room for the signs of zeros and NaNs."""
    return np.where(x == 0, np.zeros_like(x), np.where(x != x, np.full_like(x, np.nan), x)) if is_float(x.dtype) else x


def _top_p(plan: Plan, weights: Table, p: Table | Scalar) -> HostVersion:
    dtype, shape, rows = weights.single(ndim=None).dtype, weights.shape, weights.length
    if isinstance(p, Scalar):
        share = p.cast(np.dtype(np.float64)).argument
    elif not p.single(ndim=None).shape:
        share = Scalar("p", p.columns[0]).cast(np.dtype(np.float64)).argument
    elif len(p.shape) == len(shape) - 1 and p.shape[1:] == shape[1:-1]:
        share, rows = p.argument, plan.rows(weights, p)
    else:
        raise ArgumentError(f"weights has shape {shape} and p {p.shape}: give one p, or one for each row")
    lines = Lines.along(plan, weights, rows, -1)
    if (width := lines.length.capacity) > MAX_WEIGHTS:
        raise ArgumentError(f"weights has rows of {width} items; give at most {MAX_WEIGHTS}")
    mask, real = (
        lines.result(Form.of(bool)),
        np.dtype(np.float32 if is_float(dtype) and dtype.itemsize < 8 else np.float64),
    )
    selection, position_bits = _Selection(plan, lines, weights), max(width, 1).bit_length()
    passes = [selection.passes(_SIGNIFICANT_BITS.get(dtype.name, 8 * real.itemsize)), selection.passes(position_bits)]
    search = struct(
        f"top_p_search<{c_name(real)}, {{input}}, {{p}}>",
        input=computed.reader(selection.input),
        passes=passes,
        position_shift=32 - position_bits,
        p=share,
        mask=mask.columns[0],
        faults=plan.faults(),
    )
    selection.launch(search, sum(passes), 2 + (real.itemsize == 8), 2 * real.itemsize, keeps=False)

    def on_host(note: Note, weights: Columns, p: Any) -> Sequence[Columns]:
        rows = lines.host_rows(weights[0]).astype(np.float64)
        shares = np.broadcast_to(np.ravel(p[0] if isinstance(p, tuple) else p).astype(np.float64), len(rows))
        order = np.argsort(-rows, axis=1, kind="stable")[:, ::-1]
        sums = np.take_along_axis(rows, order, 1).cumsum(1)
        totals = sums[:, -1:].sum(1)
        is_bad, is_share = (rows < 0).any(1) | ~np.isfinite(totals), (shares >= 0) & (shares <= 1)
        for row in np.flatnonzero(is_bad | ~is_share)[:1]:
            note(Fault.WEIGHTS if is_bad[row] else Fault.SHARE, row)
        kept, mask = sums > (totals - shares * totals)[:, None], np.empty(rows.shape, bool)
        kept[:, -1:] = sums[:, -1:] > 0
        np.put_along_axis(mask, order, kept & (~is_bad & is_share & (shares > 0))[:, None], 1)
        return [(mask.reshape(weights[0].shape),)]

    return on_host
