"""`Op`: one call, bound to its memory. Eager mode launches it, and a capture adds it to a Region."""

from typing import Any, NamedTuple

from poolalgo.backends.interface import Values
from poolalgo.planning.plan import Plan


class Op(NamedTuple):
    plan: Plan  # It has the planner, the operands and the options.
    work: Any  # What the back end launches.
    values: Values  # What the plan's slots hold in this call.

    @property
    def is_opaque(self) -> bool:
        """Whether it may touch more than `reads`, `writes` and its own scratch."""
        return self.plan.is_opaque

    @property
    def reads(self) -> list[range]:
        return [span for layout in self.plan.inputs.values() for span in layout.memory(self.values)]

    @property
    def writes(self) -> list[range]:
        return [span for layout in self.plan.outputs for span in layout.memory(self.values)]
