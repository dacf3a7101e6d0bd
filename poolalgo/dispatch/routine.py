"""A finished plan: what a repeated call runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from poolalgo.backends.dtypes import to_word
from poolalgo.backends.interface import Launch, Recipe
from poolalgo.dispatch import overlaps
from poolalgo.dispatch.host_run import run_on_host
from poolalgo.planning.operands import Scalar
from poolalgo.planning.plan import Plan
from poolalgo.planning.values import Ref

_MAX_BINDINGS = 16
_MAX_LENGTHS = 32

Ints = tuple[int, ...]


class Routine:
    """A front end's subclass allocates and launches. It first asks the plan for the sizes that it needs."""

    def __init__(self, plan: Plan, launches: Sequence[Launch]) -> None:
        self._plan = plan
        self.is_cooperative = any(launch.cooperative for launch in launches)
        self._overlaps = overlaps.pairs_to_check(plan)
        scalars = [x for x in plan.operands if isinstance(x, Scalar) and x.dtype is not None]
        self._scalars = [(x.source.slot, x.convert) for x in scalars if isinstance(x.source, Ref)]
        self._recipe = Recipe(launches, functools.partial(run_on_host, plan))
        self._compute_sizes = plan.sizes.compile()
        self.known: dict[Ints, Ints] = {}  # The sizes for lengths that it has served of late.
        self._pack: Callable[[Any], Any] | None = None  # Loaded at the first run: a capture loads kernels of its own.
        self._bound: dict[Any, tuple[Any, Any]] = {}  # In a loop the cache hands out the same addresses again.

    def sizes_for(self, lengths: Ints) -> Ints | None:
        """None if it does not serve these lengths."""
        if (sizes := self._compute_sizes(lengths)) is not None:
            if len(self.known) >= _MAX_LENGTHS:
                self.known.clear()
            self.known[lengths] = sizes
        return sizes

    def _bind(self, key: Any, values: list[Any], sizes: Ints, packs: bool = True) -> tuple[Any, Any]:
        """Complete the call's values, and make its work. New lengths may never come again, so they get no `key`."""
        values += sizes
        if self._overlaps:
            overlaps.check(self._overlaps, values)
        for slot, convert in self._scalars:
            values[slot] = to_word(convert(values[slot]))
        bound = self._pack(values) if packs else None, values  # type: ignore[misc]
        if key:
            if len(self._bound) >= _MAX_BINDINGS:
                self._bound.clear()
            self._bound[key] = bound
        return bound
