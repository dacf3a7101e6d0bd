"""A finished plan: what a repeated call runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from poolalgo.arrays.vector import vector_over
from poolalgo.backends.dtypes import to_word
from poolalgo.backends.interface import Backend, Lane
from poolalgo.dispatch.host_run import run_on_host
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.layouts import Overlaps
from poolalgo.planning.operands import Scalar
from poolalgo.planning.plan import HostVersion, Plan
from poolalgo.planning.results import Fresh
from poolalgo.planning.values import Ref
from poolalgo.storage import HEADER_BYTES, ResultRows

_MAX_BINDINGS = 16


class Routine:
    def __init__(self, core: PoolCore, plan: Plan, operands: Sequence[Any], host_version: HostVersion) -> None:
        plan.results.deliver(plan.lengths_to_check())
        outputs = [layout for part in plan.results.given for layout in part or ()]
        self._overlaps = Overlaps(outputs, list(plan.inputs.values()))
        self._filled = list(range(plan.stop.slot + 1))  # The slot of each value, in the order that `run` has them.
        self._result_sizes: list[int] = []
        makers = [fresh and self._maker(core.backend, fresh) for fresh in plan.results.fresh]
        self._makers = makers if any(makers) else None
        allocations = plan.allocations()
        self._scratch = [(size, zeros) for _, size, zeros in allocations]
        self._filled += [allocation.slot for allocation in allocations]
        self.scratch_bytes = sum(allocation.size for allocation in allocations)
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
        cache, backend = core.cache, core.backend
        leases, scratch = [], []
        for size in self._result_sizes:
            leases.append(lease := core.lease(size, lane))
            values.append(lease.ptr if lease else 0)
        try:
            for size, zeros in self._scratch:
                scratch.append(block := cache.allocate(size, lane, zeros))
                values.append(block.address)
            key = tuple(values)
            work = self._bound.get(key) or self._bind(core, key)
            try:
                if not dry:
                    backend.launch(work, lane)
            except BaseException:
                for block in scratch:
                    block.bin = max(block.bin, 0)  # Half a call may not have left its zeros as zeros.
                raise
        finally:
            while scratch:  # The last first, which is how the cache hands them out again at least cost.
                scratch.pop().free()
        if self._makers is None:
            return None
        parts = []
        for make in self._makers:
            parts.append(make and make(leases))
        return parts

    def _maker(self, backend: Backend, fresh: Fresh) -> Callable[[list[Any]], Any]:
        """Lists the part's blocks for `run` to allocate, and returns what makes the part from their leases."""
        first, is_tuple, array_over = len(self._result_sizes), fresh.is_tuple, backend.array_over
        self._filled += [x.address.slot for x in fresh.layouts]
        self._result_sizes += [math.prod(x.shape) * x.dtype.itemsize for x in fresh.layouts]
        if fresh.header is None:
            columns = [(index, x.shape, x.dtype) for index, x in enumerate(fresh.layouts, first)]
            if is_tuple:
                return lambda leases: tuple([array_over(leases[at], shape, dtype) for at, shape, dtype in columns])
            _, shape, dtype = columns[0]
            return lambda leases: array_over(leases[first], shape, dtype)
        self._filled.append(fresh.header)
        self._result_sizes.append(HEADER_BYTES)
        own, indices = slice(first, len(self._result_sizes)), range(len(fresh.layouts))
        leaves = [
            ((x.dtype, x.shape, x.strides, backend.device), 0, (index, len(indices), True))
            for index, x in enumerate(fresh.layouts)
        ]
        return lambda leases: vector_over(ResultRows(backend, leaves, leases[own]), indices, is_tuple)

    def _bind(self, core: PoolCore, key: tuple[Any, ...]) -> Any:
        values = [0] * len(key)
        for slot, value in zip(self._filled, key, strict=True):
            values[slot] = value
        self._overlaps.check(values)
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
        if len(self._bound) >= _MAX_BINDINGS:
            self._bound.clear()
        self._bound[key] = work
        return work
