"""One item of each row's sorted keys, found with no sort."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.algorithms.merge import key_bytes, limit_columns
from poolalgo.algorithms.ordering import host_order, row_order
from poolalgo.algorithms.radix_select import Selection
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.declarations import struct
from poolalgo.backends.dtypes import is_float
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.call import is_scalar
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentError
from poolalgo.planning import computed
from poolalgo.planning.operands import Column, Form, Length, Scalar, Table, number
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan


def kth_value(keys: Any, k: Any, *, out: Any = None, stream: Any = None) -> Any:
    """Item `k`, counted from 0, of the sorted keys, or of each sorted row. `k` may be a 0-d array."""
    call = new_call("kth_value", stream)
    call.table("keys", keys, COMPUTED)
    if is_scalar(k) or getattr(k, "ndim", None) != 0:
        call.length(whole_number("kth_value: k", k))
    else:
        call.scalar("k", k)
    return call.run(_kth_value, out)


def _kth_value(plan: Plan, keys: Table, k: Scalar | int) -> HostVersion:
    lines = Lines.along(plan, keys.require(ndim=None), keys.length, -1)
    limit_columns(keys)
    if isinstance(k, Scalar):
        assert isinstance(k.source, Column)
        Table("k", (k.source,), Length(1)).require(ndim=None, kinds="iu")
        rank = k.cast(np.dtype(np.int64)).argument
    elif k < lines.length.capacity or lines.length.counts:
        rank = number(np.dtype(np.int64), k)
    else:
        raise ArgumentError(f"k is {k}, and there are {lines.length.capacity} keys to choose from: count from 0")
    result = lines.totals(Form.of(*keys.dtypes, is_tuple=keys.is_tuple))
    selection = Selection(plan, lines, keys)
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
    selection.launch("kth_value", search, sum(passes), 1, key_bytes(keys), keeps=True)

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
