"""Making a recorded call again, with some of its columns replaced."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from poolalgo.backends.loops import overlap
from poolalgo.dispatch.lazy import Application, Described, Mapped
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.dispatch.signature import ARRAYS, COMPUTED, FUNCTION, LENGTH, NOTHING, SCALAR
from poolalgo.errors import ArgumentError
from poolalgo.expressions import Program
from poolalgo.expressions.operands import Draw, Lookup
from poolalgo.memory.pool import current_core
from poolalgo.planning.layouts import Drawn, Formula, FunctionArgument, Given, Layout
from poolalgo.planning.op import Op
from poolalgo.planning.values import Ref, value_of


class Placed(Described):
    """One column of a recorded call. Those with one `key` are the same items, under the same count."""

    def __init__(self, layout: Layout, op: Op, keeps_dropped: bool | None = None) -> None:
        shape, counted = layout.shape_in(op.values), layout.counted
        self.span, *self.header = layout.memory(op.values)  # A Vector's header is its count and its number dropped.
        address = value_of(layout.address, op.values)
        vector = counted and (counted.index, counted.width, counted.raises, keeps_dropped)
        leaf = layout.dtype, shape[1:], layout.strides, current_core().backend.device, address & 15, vector
        super().__init__(leaf, [address, *(word.start for word in self.header)], shape[:1])
        steps = tuple(step for n, step in zip(shape, layout.strides, strict=True) if n != 1)
        self.keeps_dropped = keeps_dropped
        self.key = layout.dtype, shape, steps, *self.addresses


def results_of(op: Op, resets: Collection[range] = ()) -> list[list[Placed]]:
    """Each part of its result, as an `out`. A Vector whose count is among `resets` starts again from none dropped."""
    counters = [counter for part in op.plan.results.parts for counter in part.counters]
    keeping = {counter.count for counter in counters if counter.keeps_dropped}

    def keeps_dropped(layout: Layout) -> bool:
        return bool(layout.counted and layout.counted.count in keeping and layout.memory(op.values)[1] not in resets)

    return [[Placed(layout, op, keeps_dropped(layout)) for layout in part.layouts] for part in op.plan.results.parts]


class Arguments:
    """Those of a recorded call, as a `Call` takes them.

    `replaced` has a `mapped` for some columns' keys. Any other read of the memory `unwritten` is refused. The call's
    draws come after those of calls with a lesser `turn`.
    """

    def __init__(self, op: Op, turn: int, replaced: Mapping[Any, Mapped], unwritten: Sequence[range]) -> None:
        self._op, self._turn, self._replaced, self._unwritten = op, turn, replaced, unwritten
        self._applications: dict[Formula, Application] = {}

    def column(self, given: Given, may_be_computed: bool = True) -> Any:
        if not isinstance(given, Layout):
            if (formula := given.formula) not in self._applications:
                site = self._op.values[formula.site.slot]
                self._applications[formula] = self.application(
                    formula.program, formula.arguments, formula.columns, site
                )
            return Mapped(self._applications[formula], (given.position,), False)
        placed = Placed(given, self._op)
        if may_be_computed and placed.key in self._replaced:
            return self._replaced[placed.key]
        if any(overlap(a, b) for a in (placed.span, *placed.header) for b in self._unwritten):
            raise ArgumentError(f"{given.name} has to be in memory")
        return placed

    def application(
        self, program: Program, arguments: Sequence[FunctionArgument], columns: Sequence[Given], site: int
    ) -> Application:
        taken = [self.column(column) for column in columns]
        return Application(
            program, self._function_arguments(program, arguments), taken, site, max(x.ndim for x in taken)
        )

    def _function_arguments(self, program: Program, arguments: Sequence[FunctionArgument]) -> list[Any]:
        def argument(kind: str, x: FunctionArgument) -> Any:
            if isinstance(x, Drawn):
                return Draw(Placed(x.state, self._op), self._turn << 32 | self._op.numbers[x.offset.slot])
            return Lookup(self.scalar(x)) if kind == "table" else self.scalar(x)

        return list(map(argument, program.kinds, arguments))

    def scalar(self, given: Ref | Given) -> Any:
        return self._op.numbers[given.slot] if isinstance(given, Ref) else self.column(given, False)

    def same_call(self) -> Callable[[], Any]:
        """What makes the call, into the memory that its results have."""
        op, plan = self._op, self._op.plan
        call = PoolCall(plan.name, None)
        for kind, name, detail, items in plan.arguments:
            if kind < ARRAYS:
                columns = tuple(self.column(item, bool(kind & COMPUTED)) for item in items)
                call.table(name, columns if detail else columns[0], kind)
            elif kind == FUNCTION:
                call.traced(name, detail, self._function_arguments(detail, items))
            elif kind == SCALAR:
                call.scalar(name, self.scalar(items[0]))
            elif kind == LENGTH:
                call.length(value_of(detail, op.values))
            else:
                call.signature.append(NOTHING)
        parts = tuple(map(tuple, results_of(op, self._unwritten)))
        out = parts[0] if len(parts) == 1 else parts or None
        return lambda: call.run(plan.planner, out, *plan.options, parts=len(parts))
