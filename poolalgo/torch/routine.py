"""Running a plan with PyTorch's memory, on its current stream."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from poolalgo.backends.faults import IN_FOREIGN_GRAPH, site
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures, refuse_in_capture
from poolalgo.dispatch.routine import Ints, Routine
from poolalgo.planning import moves
from poolalgo.planning.launches import ZEROS
from poolalgo.planning.operands import Column
from poolalgo.planning.plan import Plan
from poolalgo.planning.results import Fresh
from poolalgo.storage import HEADER
from poolalgo.torch.devices import WORKSPACE, Device
from poolalgo.torch.dtypes import can_have_gradient, torch_dtype
from poolalgo.torch.unofficial import stream_handle
from poolalgo.torch.vector import vector_over

_BYTE = np.dtype(np.uint8)
_ZEROS_ROOM = WORKSPACE[ZEROS]

_stream = functools.lru_cache(256)(functools.partial(StreamState, "PyTorch's"))  # By handle.


class TensorRoutine(Routine):
    """Scratch that must start as zeros is cleared by a first launch, unless it lies in a workspace."""

    def __init__(self, plan: Plan) -> None:
        results: dict[Any, Any] = {}  # The shape and the dtype at each address.
        for layout in [layout for fresh in plan.results.fresh if fresh for layout in fresh.layouts]:
            results[layout.address] = layout.shape, layout.dtype
            if layout.counted:
                results[layout.counted.count] = HEADER
        self._allocations = []  # The slot of its shape, its dtype, and its room in a workspace.
        for each in plan.allocations:
            shape, dtype = results.get(each.address, ((each.size,), _BYTE))
            self._allocations.append((plan.sizes.slot_of(shape), torch_dtype(dtype), WORKSPACE.get(each.kind)))
        makers = [fresh and _maker(fresh, plan.fault_slots.stop) for fresh in plan.results.fresh]
        self._makers = makers if any(makers) else None
        dtypes = [torch_dtype(layout.dtype) for part in plan.results.parts for layout in part.layouts]
        self.passes_gradients = any(map(can_have_gradient, dtypes))
        own = len(plan.steps)
        for each in [each for each in plan.allocations if each.kind == ZEROS]:  # There is at most one.
            moves.clear(plan, Column(_BYTE, (each.size,), each.address))
        launches = plan.launches()
        super().__init__(plan, launches[own:] + launches[:own])

    def run(self, device: Device, values: list[Any], lengths: Ints | None, sizes: Any) -> list[Any] | None:
        """Allocate, then launch, so that a failure changes nothing. The device is the current one."""
        backend, record = device.backend, device.check()
        handle = stream_handle(device.index) if device.is_cuda else 0
        if is_captured := handle != 0 and torch.cuda.is_current_stream_capturing():
            record = device.shared
        elif captures:
            refuse_in_capture(f"{self._plan.name} of poolalgo.torch, here,")
        if self._pack is None:
            self._pack = backend.load(self._recipe, not (is_captured or captures))
        if self._plan.may_fault:
            values += record.address, 0, site(self._plan.name), IN_FOREIGN_GRAPH if is_captured else 0
        else:
            values += 0, 0, 0, 0
        tensors: list[Any] = []
        workspace, has_zeros = None, False
        for slot, dtype, room in self._allocations:
            fits = room and not is_captured and sizes[slot][0] <= len(room)
            if fits and (workspace := workspace or device.take_workspace(handle)):
                has_zeros |= room is _ZEROS_ROOM
                tensors.append(None)
                values.append(workspace.address + room.start)  # type: ignore[union-attr]
            else:
                tensors.append(tensor := torch.empty(size=sizes[slot], dtype=dtype, device=device.place))
                values.append(tensor.data_ptr())
        key = None if lengths is None else (lengths, *values)
        work = (self._bound.get(key) or self._bind(key, values, sizes))[0]
        if is_captured:
            backend.launch_captured(work, _stream(handle))
        else:
            backend.launch(work, _stream(handle), has_zeros)
        if workspace:  # Not after an error: half a call may not have left its zeros as zeros.
            device.workspaces[handle].append(workspace)
        return self._makers and [make and make(tensors) for make in self._makers]


def _maker(fresh: Fresh, first_slot: int) -> Callable[[list[Any]], Any]:
    """From the call's allocations to that part of the result."""
    start = fresh.layouts[0].address.slot - first_slot
    stop, is_tuple = start + len(fresh.layouts), fresh.is_tuple
    if fresh.is_vector:
        return lambda tensors: vector_over(tensors[start:stop], tensors[stop], is_tuple)
    return (lambda tensors: tuple(tensors[start:stop])) if is_tuple else operator.itemgetter(start)
