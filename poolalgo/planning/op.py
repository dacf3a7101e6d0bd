"""`Op`: one call, bound to its memory. A capture adds it to a Region."""

from collections.abc import Callable
from typing import Any, NamedTuple

from poolalgo.backends.interface import Values
from poolalgo.backends.loops import overlap
from poolalgo.planning.plan import Plan


class Op(NamedTuple):
    plan: Plan  # It has the planner, the operands and the options.
    pack: Callable[[Values], Any]  # From the values to what the back end launches.
    values: Values  # What the plan's slots hold in this call.

    @property
    def may_fault(self) -> bool:
        return self.plan.may_fault

    @property
    def is_opaque(self) -> bool:
        """Whether it may touch more than `reads`, `writes` and its own scratch."""
        return self.plan.is_opaque

    @property
    def launches(self) -> int:
        return self.plan.launch_count

    @property
    def reads(self) -> list[range]:
        return [span for layout in self.plan.inputs.values() for span in layout.memory(self.values)]

    @property
    def writes(self) -> list[range]:
        return [span for layout in self.plan.outputs for span in layout.memory(self.values)]

    def touches(self, span: range) -> bool:
        """The user's kernel may also get an address as a number."""
        numbers = self.values[: self.plan.fault_slots.start] if self.is_opaque else ()
        return any(overlap(span, own) for own in self.reads + self.writes) or any(int(n) in span for n in numbers)

    def bound_to(self, loop: int, turn: int) -> Any:
        values = list(self.values)
        _, _, site, _ = values[self.plan.fault_slots]
        values[self.plan.fault_slots] = 0, loop, site, turn
        return self.pack(values)
