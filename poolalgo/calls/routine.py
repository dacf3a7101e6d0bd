"""A finished plan: what a repeated call runs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolalgo.arrays.vector import new_vector
from poolalgo.calls.arguments import Ref
from poolalgo.calls.host_run import run_on_host
from poolalgo.calls.layouts import Overlaps
from poolalgo.calls.operands import Scalar
from poolalgo.calls.plan import HostVersion, Plan
from poolalgo.memory.cache import SCRATCH
from poolalgo.memory.pool import PoolCore
from poolalgo.runtime.backend import Lane
from poolalgo.runtime.dtypes import to_word

_MOST_BINDINGS = 16
_HEADER = (2,), np.dtype(np.int64)


class Routine:
    def __init__(self, core: PoolCore, plan: Plan, operands: Sequence[Any], host_version: HostVersion) -> None:
        plan.results.deliver(plan.doubtful_lengths())
        outputs = [layout for part in plan.results.given for layout in part or ()]
        self._overlaps = Overlaps(outputs, list(plan.inputs.values()))
        self._padding = [0] * (plan.slots - plan.stop.slot - 1)
        self._fresh = plan.results.fresh if any(plan.results.fresh) else None
        self._scratch = plan.allocations()
        self.scratch_bytes = sum(allocation.size for allocation in self._scratch)
        self._scalars = [
            s for s in operands if isinstance(s, Scalar) and isinstance(s.source, Ref) and s.dtype is not None
        ]
        self._launches, words = plan.flatten()
        self._words = [0 if isinstance(word, Ref) else word for word in words]
        self._patches = [(index, *word) for index, word in enumerate(words) if isinstance(word, Ref)]
        self._kernels = core.backend.load([launch.source for launch in self._launches])
        self._on_host = None
        if not core.backend.runs_kernels:
            self._on_host = functools.partial(run_on_host, plan, operands, host_version, core.backend.faults)
        self._bound: dict[tuple[Any, ...], Any] = {}  # In a loop the cache hands out the same addresses again.

    def run(self, core: PoolCore, lane: Lane, values: list[Any], dry: bool) -> list[Any] | None:
        """Allocate, then launch, so that a failure changes nothing. Returns the new parts of the result, if any."""
        values.append(lane.capture.stop if lane.capture else 0)
        values += self._padding
        parts = self._fresh and [fresh and self._allocate(core, lane, fresh, values) for fresh in self._fresh]
        cache = core.cache
        launching = False
        try:
            for slot, size, zeros in self._scratch:
                values[slot] = cache.allocate(size, lane, zeros)
            key = tuple(values)
            work = self._bound.get(key) or self._bind(core, key)
            if not dry:
                launching = True
                core.backend.launch(work, lane)
                launching = False
        finally:
            for slot, _, zeros in self._scratch:
                if values[slot]:
                    if launching and zeros:
                        cache.spoil(values[slot])
                    cache.free(values[slot], SCRATCH)
        return parts

    @staticmethod
    def _allocate(core: PoolCore, lane: Lane, fresh: Any, values: list[Any]) -> Any:
        address_of, arrays = core.backend.address_of, []
        for layout in fresh.layouts:
            arrays.append(array := core.empty(layout.shape, layout.dtype, lane))
            values[layout.address.slot] = address_of(array)
        if fresh.header is None:
            return tuple(arrays) if fresh.is_tuple else arrays[0]
        header = core.empty(*_HEADER, lane)
        values[fresh.header] = address_of(header)
        return new_vector(core.backend, arrays, header, fresh.is_tuple)

    def _bind(self, core: PoolCore, key: tuple[Any, ...]) -> Any:
        self._overlaps.check(key)
        values = list(key)
        for scalar in self._scalars:
            slot = scalar.source.slot  # type: ignore[union-attr]
            values[slot] = to_word(scalar.convert(values[slot]))
        if self._on_host is not None:
            work = functools.partial(self._on_host, values)
        else:
            words = self._words.copy()
            for index, slot, offset in self._patches:
                words[index] = values[slot] + offset
            work = core.backend.pack(self._launches, self._kernels, words)
        if len(self._bound) >= _MOST_BINDINGS:
            self._bound.clear()
        self._bound[key] = work
        return work
