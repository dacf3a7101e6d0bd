"""`Op`: one call, bound to its memory. A capture adds it to a Region."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from poolalgo.backends.interface import Values
from poolalgo.backends.loops import overlap
from poolalgo.planning.launches import RESULT
from poolalgo.planning.plan import Plan
from poolalgo.planning.values import value_of


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    plan: Plan  # It has the planner, the operands and the options.
    values: Values  # What the plan's slots hold in this call.
    numbers: Sequence[Any]  # The first of those, before the numbers among them became words.
    sites: tuple[int, ...]  # Those of the calls that were fused into it, and then its own.
    live: frozenset[int]  # The addresses of the capture's blocks that were in use just before it,
    made: frozenset[int]  # and of those that it allocated.

    @property
    def may_fault(self) -> bool:
        return self.plan.may_fault

    @property
    def is_opaque(self) -> bool:
        """Whether it may touch more than `reads`, `writes` and `scratch`."""
        return self.plan.is_opaque

    @property
    def launches(self) -> int:
        return len(self.plan.steps)

    @functools.cached_property
    def reads(self) -> list[range]:
        return [span for layout in self.plan.inputs.values() for span in layout.memory(self.values)]

    @functools.cached_property
    def writes(self) -> list[range]:
        return [span for layout in self.plan.outputs for span in layout.memory(self.values)]

    @functools.cached_property
    def scratch(self) -> list[range]:
        pieces = [(x.address, x.size) for x in self.plan.allocations if x.kind != RESULT]
        return [range(at := value_of(x, self.values), at + value_of(size, self.values)) for x, size in pieces]

    def touches(self, span: range) -> bool:
        """The user's kernel may also get an address as a number."""
        numbers = self.values[: self.plan.fault_slots.start] if self.is_opaque else ()
        spans = self.reads + self.writes + self.scratch
        return any(overlap(span, own) for own in spans) or any(int(n) in span for n in numbers)

    def values_in(self, loop: Any, turn: Any) -> Values:
        """With the `fault_log` of a loop."""
        values = list(self.values)
        values[self.plan.fault_slots] = 0, loop, self.sites[-1] * self.may_fault, turn
        return values
