"""A finished plan: what a repeated call runs."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolalgo.arrays.vector import Rows, vector_over
from poolalgo.calls.arguments import Ref
from poolalgo.calls.host_run import run_on_host
from poolalgo.calls.layouts import Overlaps
from poolalgo.calls.operands import Scalar
from poolalgo.calls.plan import HostVersion, Plan
from poolalgo.calls.results import Fresh
from poolalgo.memory.cache import SCRATCH
from poolalgo.memory.pool import PoolCore
from poolalgo.runtime.backend import Array, Backend, Lane, Shape
from poolalgo.runtime.dtypes import DType, to_word

_MOST_BINDINGS = 16


class Routine:
    def __init__(self, core: PoolCore, plan: Plan, operands: Sequence[Any], host_version: HostVersion) -> None:
        plan.results.deliver(plan.doubtful_lengths())
        outputs = [layout for part in plan.results.given for layout in part or ()]
        self._overlaps = Overlaps(outputs, list(plan.inputs.values()))
        self._padding = [0] * (plan.slots - plan.stop.slot - 1)
        self._arrays: list[tuple[int, int, Shape, DType]] = []
        makers = [fresh and self._maker(core.backend, fresh) for fresh in plan.results.fresh]
        self._makers = makers if any(makers) else None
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
        cache, backend = core.cache, core.backend
        arrays = []
        for slot, size, shape, dtype in self._arrays:
            values[slot] = address = size and cache.allocate(size, lane)
            arrays.append(backend.own(address, size, shape, dtype, cache.free))
        launching = False
        try:
            for slot, size, zeros in self._scratch:
                values[slot] = cache.allocate(size, lane, zeros)
            key = tuple(values)
            work = self._bound.get(key) or self._bind(core, key)
            if not dry:
                launching = True
                backend.launch(work, lane)
                launching = False
        finally:
            for slot, _, zeros in self._scratch:
                if values[slot]:
                    if launching and zeros:
                        cache.spoil(values[slot])
                    cache.free(values[slot], SCRATCH)
        return self._makers and [make and make(arrays) for make in self._makers]

    def _maker(self, backend: Backend, fresh: Fresh) -> Callable[[list[Array]], Any]:
        """Lists the part's arrays for `run` to allocate, and returns what puts them in the part's form."""
        first, is_tuple = len(self._arrays), fresh.is_tuple
        for layout in fresh.layouts:
            size = math.prod(layout.shape) * layout.dtype.itemsize
            self._arrays.append((layout.address.slot, size, layout.shape, layout.dtype))
        end = len(self._arrays)
        if fresh.header is None:
            return (lambda arrays: tuple(arrays[first:end])) if is_tuple else operator.itemgetter(first)
        self._arrays.append((fresh.header, 16, (2,), np.dtype(np.int64)))
        indices = range(end - first)
        return lambda arrays: vector_over(Rows(backend, arrays[first:end], arrays[end], True), indices, is_tuple)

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
