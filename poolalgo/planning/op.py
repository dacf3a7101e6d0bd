"""`Op`: one call, bound to its memory. Eager mode launches it, and a capture adds it to a Region."""

from typing import Any

from poolalgo.backends.interface import Values
from poolalgo.planning.plan import Plan


class Op:
    """Its planner, operands and options are those of `plan`; `values` fill the plan's slots."""

    __slots__ = ("plan", "values", "work")

    def __init__(self, plan: Plan, values: Values, work: Any) -> None:
        self.plan = plan
        self.values = values
        self.work = work  # What the back end launches.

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
