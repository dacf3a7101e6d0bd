"""Refusing an output that shares memory with another argument, unless it is that very input."""

import numpy as np

from poolalgo.backends.foreign import span
from poolalgo.backends.interface import Values
from poolalgo.dispatch.host_run import view
from poolalgo.errors import ArgumentError
from poolalgo.planning.layouts import Layout
from poolalgo.planning.plan import Plan

# Two layouts, whose ranges meet when the distance between their addresses lies strictly between two bounds.
Pair = tuple[int, int, int, int, Layout, Layout]  # The slots of the addresses, those of the bounds, and the layouts.


def pairs_to_check(plan: Plan) -> list[Pair]:
    pairs = []
    outputs = [layout for part in plan.results.given for layout in part or () if not layout.is_empty]
    for index, out in enumerate(outputs):
        if any(abs(step) < out.dtype.itemsize and n > 1 for n, step in zip(out.shape, out.strides, strict=True)):
            raise ArgumentError(f"{out.name} is a broadcast view, so its items overlap: give it memory of its own")
        others = [other for other in plan.inputs.values() if not other.is_empty and not out.has_same_items(other)]
        for other in others + outputs[:index]:
            (low, high), (other_low, other_high) = (span(x.shape, x.strides, x.dtype.itemsize) for x in (out, other))
            least, most = map(plan.sizes.slot_of, (other_low - high, other_high - low))
            pairs.append((out.address.slot, other.address.slot, least, most, out, other))
    return pairs


def check(pairs: list[Pair], values: Values) -> None:
    for slot, other_slot, least, most, out, other in pairs:
        is_near = values[least] < values[slot] - values[other_slot] < values[most]
        if is_near and np.shares_memory(view(out, values), view(other, values)):
            raise ArgumentError(
                f"{out.name} and {other.name} overlap: an output must be an input itself, or share nothing "
                "with the other arguments; copy one of them"
            )
