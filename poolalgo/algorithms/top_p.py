"""Each row's largest weights, up to a share of their sum, found with no sort."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.algorithms.radix_select import Selection
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import struct
from poolalgo.backends.dtypes import c_name, is_float
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.call import is_scalar
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed
from poolalgo.planning.operands import Form, Scalar, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

MAX_WEIGHTS = 2**31 - 1

_SIGNIFICANT_BITS = {"bfloat16": 15, "float16": 18}  # Those of a float32 that can be set, from the exponent on.


def top_p(weights: Any, p: Any, *, out: Any = None, stream: Any = None) -> Any:
    """A mask of each row's fewest largest weights whose sum reaches `p` times the row's; ties by position.

    `p` is a number, a 0-d array, or one for each row.
    """
    call = new_call("top_p", stream)
    call.table("weights", weights, COMPUTED)
    if not is_scalar(p):
        call.table("p", p)
    elif 0 <= p <= 1:
        call.scalar("p", p)
    else:
        raise ArgumentError(f"top_p: p is {p}, and must lie between 0 and 1")
    return call.run(_top_p, out)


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
    mask = lines.result(Form.of(bool))
    real = np.dtype(np.float32 if is_float(dtype) and dtype.itemsize < 8 else np.float64)
    selection, position_bits = Selection(plan, lines, weights), max(width, 1).bit_length()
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
    selection.launch("top_p", search, sum(passes), 2 + (real.itemsize == 8), 2 * real.itemsize, keeps=False)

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
