"""Drawing indices in proportion to weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.algorithms.axes import Lines
from poolalgo.algorithms.index_types import index_dtype
from poolalgo.algorithms.operators import Choice, Operator
from poolalgo.algorithms.random import Random
from poolalgo.algorithms.reduce import plan_totals
from poolalgo.algorithms.scan import plan_scan
from poolalgo.arrays.checks import whole_number
from poolalgo.arrays.vector import new_call
from poolalgo.backends.faults import Fault
from poolalgo.dispatch.signature import COMPUTED
from poolalgo.errors import ArgumentTypeError
from poolalgo.planning import computed
from poolalgo.planning.operands import Form, Function, Length, Table
from poolalgo.planning.plan import Columns, HostVersion, Note, Plan

THREADS = 256
MAX_BLOCKS_PER_SM = 32

_REAL, _WORD = np.dtype(np.float64), np.dtype(np.uint64)


def sample(weights: Any, random: Random, n: int = 1, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
    """`n` indices for each row, drawn with replacement in proportion to its weights, and never one of weight 0."""
    if not isinstance(random, Random):
        raise ArgumentTypeError(f"sample: random is a {type(random).__name__}; give a poolalgo.Random")
    call = new_call("sample", stream)
    call.table("weights", weights, COMPUTED)
    call.function("random", lambda _: random.integers(2**64, dtype=_WORD), (_WORD,))
    call.length(whole_number("sample: n", n))
    return call.run(_sample, out, dtype)


def _checked(weight: Any) -> Any:
    return np.where(weight >= 0, weight.astype(_REAL), np.nan)


def _as_integer(weight: Any, total: Any) -> Any:
    return (weight.astype(_REAL) / total * 2.0**62).astype(_WORD)


def _sample(plan: Plan, weights: Table, draw: Function, n: int, asked: Any) -> HostVersion:
    weights.single(ndim=None)
    lines, shape = Lines.along(plan, weights, weights.length, -1), weights.shape
    dtype = index_dtype(plan, asked, lines.length.capacity - 1)
    if lines.first:
        (result,) = plan.result(Form.of(dtype, row_shape=(*shape[1:-1], int(n))), lines.rows)
    else:
        (result,) = plan.result(Form.of(dtype), Length(n))
    weights = plan.stored(weights) if computed.is_costly(weights) else weights

    checked = plan.mapped(_checked, weights)
    totals = Table("totals", (plan.scratch(_REAL, (*shape[:-1], 1)),), lines.rows)
    plan_totals(plan, Operator(plan, checked, [Choice("sum", _REAL)]), checked, lines, totals)
    integers = plan.mapped(_as_integer, weights.with_columns([*weights, *plan.broadcast(totals, shape)]))
    sums = plan.scratch_table(integers.form, lines.rows)
    plan_scan(plan, Operator(plan, integers, [Choice("sum", _WORD)]), integers, lines, sums)
    launch = plan.kernel("sample.cuh", "sample", plan.grid(result.size, THREADS, MAX_BLOCKS_PER_SM), THREADS)
    tables = {"totals": totals.columns[0], "sums": sums.columns[0], "out": result.flat.bits}
    launch(rows=lines.outer, width=lines.length, per_row=n, **tables, draw=draw, faults=plan.faults())

    def on_host(note: Note, weights: Columns, draw: Any, n: int) -> Sequence[Columns]:
        rows = lines.host_rows(weights[0]).astype(_REAL)
        totals, found = _checked(rows).sum(1), np.zeros((len(rows), n), dtype)
        (bits,) = draw(np.empty(found.shape, _WORD))
        for row, total in enumerate(totals if n else ()):
            if 0 < total < np.inf:
                sums = _as_integer(rows[row], total).cumsum()
                points = (bits[row].astype(object) * int(sums[-1]) >> 64).astype(_WORD)
                found[row] = np.searchsorted(sums, points, "right")
            else:
                note(Fault.WEIGHTS if total else Fault.NO_WEIGHT, row)
        return [(found.reshape(*weights[0].shape[:-1], n),)]

    return on_host
