"""The form that both back ends read: a list in which each entry uses only earlier ones."""

from collections.abc import Sequence
from typing import NamedTuple

from poolalgo.backends.dtypes import DType

# Against a Python int these take a third operand: see `scalars.bind_compared`.
COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})


class Instruction(NamedTuple):
    """One value of a traced function. Its position in the list is its slot.

    `op` is "column", "scalar" or "array", which read the column or run-time argument at `source`; or the name of a
    function in kernels/ufuncs.cuh, whose operands already have the types that it computes in.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    source: int = -1


def needed(instructions: Sequence[Instruction], results: tuple[int, ...]) -> dict[int, Instruction]:
    """What the results depend on, by slot and in order."""
    slots = set(results)
    for slot in reversed(range(len(instructions))):
        if slot in slots:
            slots.update(instructions[slot].operands)
    return {slot: instructions[slot] for slot in sorted(slots)}
