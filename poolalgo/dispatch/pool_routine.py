"""Running a plan with the pool's memory, or recording it in a capture."""

from collections.abc import Callable, Iterator
from typing import Any

from poolalgo.backends.faults import site
from poolalgo.backends.interface import Backend
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures
from poolalgo.dispatch.routine import Ints, Routine
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.launches import RESULT, ZEROS
from poolalgo.planning.op import Op
from poolalgo.planning.plan import Plan
from poolalgo.planning.results import Fresh
from poolalgo.storage import ResultRows, VectorBase

_Maker = Callable[[list[Any], Any], Any]  # From the call's leases and sizes to a part of the result.


class PoolRoutine(Routine):
    def __init__(self, backend: Backend, plan: Plan, vector_type: type[VectorBase]) -> None:
        self._allocations = [(plan.sizes.slot_of(each.size), each.kind) for each in plan.allocations]
        leases = iter(range(len(plan.allocations)))
        makers = [fresh and _maker(backend, plan, fresh, leases, vector_type) for fresh in plan.results.fresh]
        self._makers = makers if any(makers) else None
        super().__init__(plan, plan.launches())

    def scratch_bytes(self, sizes: Ints) -> int:
        return sum(sizes[slot] for slot, kind in self._allocations if kind != RESULT)

    def run(
        self, core: PoolCore, stream: StreamState, values: list[Any], lengths: Ints | None, sizes: Ints, dry: bool
    ) -> list[Any] | None:
        """Allocate, then launch, so that a failure changes nothing."""
        capture, span = captures.get(stream) if captures and not dry else None, None
        if capture:
            numbers, live, lengths = values[:], frozenset(block.address for block in core.cache.made_in(capture)), None
        elif self._pack is None:
            self._pack = core.backend.load(self._recipe, not captures)
        if dry or capture or not self._plan.may_fault:
            values += 0, 0, 0, 0  # A capture's are for `Op.values_in`.
        else:
            span = stream.spans.get(None) or core.backend.faults.open(stream)
            values += span.address, 0, site(self._plan.name), 0
        leases, scratch = [], []
        try:
            for slot, kind in self._allocations:
                if kind == RESULT:
                    leases.append(lease := core.lease(sizes[slot], stream))
                    values.append(lease.ptr if lease else 0)
                else:
                    scratch.append(block := core.cache.allocate(sizes[slot], stream, kind == ZEROS))
                    values.append(block.address)
            key = None if lengths is None else (lengths, *values)
            bound = self._bound.get(key) or self._bind(key, values, sizes, packs=not capture)
            try:
                if dry:
                    pass
                elif capture:
                    made, sites = frozenset(lease.ptr for lease in leases if lease), (site(self._plan.name),)
                    capture.region.add(Op(self._plan, values, numbers, sites, live, made))
                else:
                    core.backend.launch(bound[0], stream)
            except BaseException:
                for block in scratch:
                    block.bin = max(block.bin, 0)  # Half a call may not have left its zeros as zeros.
                raise
        finally:
            if span and stream.spans.get(None) is not span:
                core.backend.faults.add(stream, span, span)
            while scratch:  # The last first, which is how the cache hands them out again at least cost.
                scratch.pop().free()
        if self._makers is None:
            return None
        parts = []
        for make in self._makers:
            parts.append(make and make(leases, sizes))
        return [_unread(core.backend, part) for part in parts] if capture else parts


def _unread(backend: Backend, part: Any) -> Any:
    if isinstance(part, tuple):
        return tuple(map(backend.unread, part))
    return backend.unread(part) if isinstance(part, backend.array_type) else part


def _maker(backend: Backend, plan: Plan, fresh: Fresh, leases: Iterator[int], vector_type: type[VectorBase]) -> _Maker:
    """It takes its own from `leases`, the positions of the call's."""
    columns = [(next(leases), plan.sizes.slot_of(x.shape), x.dtype) for x in fresh.layouts]
    (first, shape, dtype), array_over = columns[0], backend.array_over
    if fresh.is_vector:
        rows = plan.sizes.slot_of(fresh.layouts[0].shape[0])
        own, indices = slice(first, next(leases) + 1), range(len(columns))
        leaves = [
            (x.dtype, x.shape[1:], x.strides, backend.device, 0, (index, len(columns), True))
            for index, x in enumerate(fresh.layouts)
        ]
        over, is_tuple = vector_type._over, fresh.is_tuple
        return lambda leases, sizes: over(ResultRows(backend, leaves, sizes[rows], leases[own]), indices, is_tuple)
    if fresh.is_tuple:
        return lambda leases, sizes: tuple(
            [array_over(leases[at], sizes[shape], dtype) for at, shape, dtype in columns]
        )
    return lambda leases, sizes: array_over(leases[first], sizes[shape], dtype)
