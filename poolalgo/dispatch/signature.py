"""From a call's signature to a routine, on the first call with that signature.

A signature has one entry for each argument: (kind, name, detail, *leaves). A leaf describes one array as
(what `Backend.describe` gives, low bits of its address, a Vector's (index, width, raises) or None); it is None itself
for a number. Arrays take the call's first slots, three for a Vector's column, and numbers the ones after them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from poolalgo.backends.dtypes import as_dtype
from poolalgo.backends.interface import Backend
from poolalgo.dispatch.routine import Routine
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.layouts import Counted, Layout
from poolalgo.planning.operands import Function, Scalar
from poolalgo.planning.plan import HostVersion, Plan
from poolalgo.planning.values import Ref

TABLE, STRIDED, FUNCTION, SCALAR, OUT = range(5)
NOTHING = (None, "", None)


def layout_of(backend: Backend, name: str, leaf: Any, addresses: Iterator[Ref]) -> Layout:
    """The array that a leaf describes. It takes its slots from `addresses`."""
    (dtype, shape, strides, device), low_bits, vector = leaf
    if 0 not in shape or vector:
        backend.check_device(name, device)
    address = next(addresses)
    counted = vector and Counted(next(addresses), next(addresses), *vector)
    return Layout(name, as_dtype(dtype, f"{name}.dtype"), shape, strides, address, low_bits, counted)


def make_routine(
    core: PoolCore,
    name: str,
    signature: Sequence[Any],
    aliases: Sequence[int],
    numbers: int,
    planner: Callable[..., HostVersion],
    options: Sequence[Any],
    parts: int,
) -> Routine:
    addresses, number_slots = map(Ref, aliases), map(Ref, itertools.count(len(aliases)))

    def layout(name: str, leaf: Any) -> Any:
        return next(number_slots) if leaf is None else layout_of(core.backend, name, leaf, addresses)

    entries = [
        (kind, name, detail, [layout(name, leaf) for leaf in leaves]) for kind, name, detail, *leaves in signature
    ]
    outs = [layouts or None for kind, _, _, layouts in entries if kind == OUT] or [None] * parts
    plan = Plan(name, core, len(aliases) + numbers, outs)

    def operand(kind: int | None, name: str, detail: Any, layouts: list[Any]) -> Any:
        if kind in (TABLE, STRIDED):
            return plan.take_table(name, layouts, detail, kind == STRIDED)
        inputs = tuple(item if isinstance(item, Ref) else plan.take_column(item) for item in layouts)
        return (
            Function(name, detail, inputs) if kind == FUNCTION else Scalar(name, inputs[0]) if kind == SCALAR else None
        )

    operands = [operand(*entry) for entry in entries if entry[0] != OUT]
    return Routine(core, plan, operands, planner(plan, *operands, *options))
