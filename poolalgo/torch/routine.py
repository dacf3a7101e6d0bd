"""Running a plan with PyTorch's memory, on its current stream."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from poolalgo.backends.faults import site
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures, refuse_in_capture
from poolalgo.dispatch.routine import Ints, Routine
from poolalgo.planning import moves
from poolalgo.planning.launches import ZEROS
from poolalgo.planning.operands import Column
from poolalgo.planning.plan import Plan
from poolalgo.planning.results import Fresh
from poolalgo.storage import HEADER
from poolalgo.torch.devices import Device
from poolalgo.torch.dtypes import can_have_gradient, torch_dtype
from poolalgo.torch.unofficial import stream_handle
from poolalgo.torch.vector import vector_over

KEPT_ZEROS = 256 << 10  # Bytes.
_BYTE = np.dtype(np.uint8)

_stream = functools.lru_cache(256)(functools.partial(StreamState, "PyTorch's"))  # By handle.


class TensorRoutine(Routine):
    """Scratch that must start as zeros is cleared by a first launch. A call on the default stream saves that by using
    a block that is kept, since kernels leave it as zeros. Any other stream may be allocating from a graph's own pool.
    """

    def __init__(self, plan: Plan) -> None:
        results: dict[Any, Any] = {}  # The shape and the dtype at each address.
        for layout in [layout for fresh in plan.results.fresh if fresh for layout in fresh.layouts]:
            results[layout.address] = layout.shape, layout.dtype
            if layout.counted:
                results[layout.counted.count] = HEADER
        blocks = [(*results.get(x.address, ((x.size,), _BYTE)), x.kind == ZEROS) for x in plan.allocations]
        self._allocations = [(plan.sizes.slot_of(shape), torch_dtype(dtype), zeros) for shape, dtype, zeros in blocks]
        makers = [fresh and _maker(fresh, plan.fault_slots.stop) for fresh in plan.results.fresh]
        self._makers = makers if any(makers) else None
        dtypes = [torch_dtype(layout.dtype) for part in plan.results.parts for layout in part.layouts]
        self.passes_gradients = any(map(can_have_gradient, dtypes))
        zeros = [Column(_BYTE, (each.size,), each.address) for each in plan.allocations if each.kind == ZEROS]
        for column in zeros:
            moves.clear(plan, column)
        launches = plan.launches()
        own = len(launches) - len(zeros)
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
        values += (record.address, 0, site(self._plan.name), 0) if self._plan.may_fault else (0, 0, 0, 0)
        tensors, kept, place = [], None, device.place
        for slot, dtype, is_zeros in self._allocations:
            if is_zeros and not handle and sizes[slot][0] <= KEPT_ZEROS:
                tensor = kept = _take_zeros(device)
            else:
                tensor = torch.empty(size=sizes[slot], dtype=dtype, device=place)
            tensors.append(tensor)
            values.append(tensor.data_ptr())
        key = None if lengths is None else (lengths, *values)
        work = (self._bound.get(key) or self._bind(key, values, sizes))[0]
        if is_captured:
            backend.launch_captured(work, _stream(handle))
        else:
            backend.launch(work, _stream(handle), skipped=kept is not None)
        if kept is not None:
            device.zeros.append(kept)  # Not after an error: half a call may not have left it as zeros.
        return self._makers and [make and make(tensors) for make in self._makers]


def _take_zeros(device: Device) -> Any:
    try:
        return device.zeros.pop()
    except IndexError:
        return torch.zeros(KEPT_ZEROS, dtype=torch.uint8, device=device.place)


def _maker(fresh: Fresh, first_slot: int) -> Callable[[list[Any]], Any]:
    """From the call's allocations to that part of the result."""
    start = fresh.layouts[0].address.slot - first_slot
    stop, is_tuple = start + len(fresh.layouts), fresh.is_tuple
    if fresh.is_vector:
        return lambda tensors: vector_over(tensors[start:stop], tensors[stop], is_tuple)
    return (lambda tensors: tuple(tensors[start:stop])) if is_tuple else lambda tensors: tensors[start]
