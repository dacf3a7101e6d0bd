"""From a call's signature to a plan, on the first call that no plan serves.

A signature has one entry for each argument: (kind, name, detail, *leaves). A leaf describes one array but for its
length: (dtype, the shape of a row, strides, device, low bits of its address, a Vector's (index, width, raises) or
None). It is None itself for a number. Arrays take the call's first slots, three for a Vector's column, and numbers the
ones after them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from poolalgo.backends.dtypes import as_dtype
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.layouts import Arrays, Counted, Layout
from poolalgo.planning.operands import Function, Scalar
from poolalgo.planning.plan import Plan
from poolalgo.planning.values import Ref, Sizes

TABLE, STRIDED, ARRAYS, FUNCTION, SCALAR, LENGTH, OUT = range(7)
NOTHING = (None, "", None)


def new_plan(
    core: PoolCore, name: str, signature: Sequence[Any], aliases: Sequence[int], numbers: int, sizes: Sizes, parts: int
) -> tuple[Plan, list[Any]]:
    """An empty plan, and the operands for its planner."""
    addresses, number_slots, lengths = map(Ref, aliases), map(Ref, itertools.count(len(aliases))), iter(sizes.lengths)

    def layout(name: str, leaf: Any) -> Any:
        if leaf is None:
            return next(number_slots)
        dtype, row_shape, strides, device, low_bits, vector = leaf
        shape = (next(lengths), *row_shape) if strides else ()
        if device != core.backend.device and (vector or 0 not in shape):
            core.backend.check_device(name, device)
        address = next(addresses)
        counted = vector and Counted(next(addresses), next(addresses), *vector)
        return Layout(name, as_dtype(dtype, f"{name}.dtype"), shape, strides, address, low_bits, counted)

    entries = [
        (kind, name, next(lengths) if kind == LENGTH else detail, [layout(name, leaf) for leaf in leaves])
        for kind, name, detail, *leaves in signature
    ]
    outs = [layouts or None for kind, _, _, layouts in entries if kind == OUT] or [None] * parts
    plan = Plan(name, core.backend, len(aliases) + numbers, sizes, core.settings.debug, outs)
    plan.numbers = number_slots

    def operand(kind: int | None, name: str, detail: Any, layouts: list[Any]) -> Any:
        if kind in (TABLE, STRIDED):
            return plan.take_table(name, layouts, detail, kind == STRIDED)
        if kind == ARRAYS:
            return Arrays(name, layouts, detail)
        inputs = tuple(item if isinstance(item, Ref) else plan.take_column(item) for item in layouts)
        if kind == FUNCTION:
            return Function(name, detail, inputs)
        return Scalar(name, inputs[0]) if kind == SCALAR else detail

    return plan, [operand(*entry) for entry in entries if entry[0] != OUT]
