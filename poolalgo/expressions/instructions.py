"""The form that both back ends read: a list in which each entry uses only earlier ones."""

from collections.abc import Sequence
from typing import NamedTuple

from poolalgo.backends.dtypes import DType

# Against a Python int these take a third operand: see `scalars.bind_compared`.
COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})

# The kinds of run-time argument, and what a functor holds for one of a given dtype.
ARGUMENT_TYPES = {
    "scalar": "u64",
    "array": "const {}*",
    "table": "ufunc::table_argument<{}>",
    "stream": "ufunc::stream_argument<{}>",
}
CHECKS = frozenset({"check", "gather"})
DRAWS = frozenset({"uniform", "normal", "exponential", "at_most"})
SEARCHES = frozenset(f"search_{side}{order}" for side in ("left", "right") for order in ("", "_descending"))


class Instruction(NamedTuple):
    """One value of a traced function. Its position in the list is its slot.

    `op` is "column" or a kind of run-time argument, which read the one at `source`; or the name of a function in
    kernels/traced.cuh or its headers, whose operands already have the types that it computes in; or part of a loop:

        carried(initial) ...   loop(start, stop)   the body   end(loop, *carried, *next)   final(carried) ...

    `discard(first)` takes the place of `end` where the loop was traced only to learn its types.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    source: int = -1


def needed(instructions: Sequence[Instruction], results: tuple[int, ...]) -> dict[int, Instruction]:
    """What the results and the checks depend on, by slot and in order."""
    slots, discarded_from = set(results), len(instructions)
    for slot in reversed(range(len(instructions))):
        op, _, operands, _ = instructions[slot]
        if slot < discarded_from:
            if op == "discard":
                discarded_from = operands[0]
            elif op == "end" or op in CHECKS:
                slots.add(slot)
        if slot in slots:
            slots.update(operands)
    return {slot: instructions[slot] for slot in sorted(slots)}
