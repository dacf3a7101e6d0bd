"""A call on tensors, with no dispatcher."""

from typing import Any

import torch

from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import tell_autograd, tensor_layout
from poolalgo.backends.interface import NO_CHANGE
from poolalgo.context import FrontEnd
from poolalgo.dispatch.call import COMPOSITES, Call
from poolalgo.dispatch.routine import Ints
from poolalgo.dispatch.signature import TABLE
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.planning.plan import Plan
from poolalgo.torch.devices import Device, by_place, device_at
from poolalgo.torch.routine import TensorRoutine
from poolalgo.torch.unofficial import stream_handle
from poolalgo.torch.vector import Vector


class NeedsOperator(Exception):
    """Only the dispatcher can make this call: it passes a gradient on, or its tensors have no data."""


class TensorCall(Call):
    core: Device = None  # type: ignore[assignment]  # That of the first tensor.
    written: tuple[Any, ...] = ()
    requires_grad = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.signature, self.addresses, self.numbers = [], [], []
        self._held: list[Any] = []  # Or a result could get the memory of a temporary among the arguments.

    def another(self) -> Call:
        call = TensorCall(self.name)
        call.core = self.core
        return call

    def table(self, name: str, x: Any, kind: int = TABLE) -> tuple[DType, ...]:
        if type(x) is not torch.Tensor:
            return Call.table(self, name, x, kind)
        self.signature.append((kind, name, False, leaf := self._take(name, x, False, None)))  # At half the cost.
        return (leaf[0],)

    def _gather(self, name: str, x: Any, leaves: list[Any], written: bool) -> bool:
        if isinstance(x, torch.Tensor):
            leaves.append(self._take(name, x, written, None))
            return False
        if type(x) is Vector:
            self.written += (x._count,) * written
            for index, column in enumerate(x._columns, x._first):
                leaves.append(self._take(name, column, written, (index, x._width, True)))
                self.addresses += x._count.data_ptr(), 0  # It keeps no number of dropped rows.
            return x._is_tuple
        if isinstance(x, COMPOSITES):
            return self._gather_composite(name, x, leaves, written)
        raise ArgumentTypeError(
            f"{self.name}: {name} is a {type(x).__module__.partition('.')[0]}.{type(x).__name__}, and poolalgo.torch "
            "takes tensors and its own Vectors: use torch.as_tensor or torch.from_dlpack, and pass columns as a tuple"
        )

    def _take(self, name: str, x: Any, written: bool, vector: Any) -> Any:
        """Returns its leaf."""
        device = by_place.get(x.device) or _new_device(x.device)
        if self.core is None:
            self.core = device
        elif device is not self.core:
            raise ArgumentError(f"{self.name}: {name} is on {x.device}, and an earlier argument on {self.core.place}")
        address, shape, dtype, strides = tensor_layout(f"{self.name}: {name}", x)
        self.addresses.append(address)
        self._held.append(x)
        self.lengths += shape[:1]
        if x.requires_grad:
            self.requires_grad = True
        if written:
            self.written += (x,)
        return dtype, shape[1:], strides, device.index, address & 15, vector

    def _resident_blocks(self) -> int:
        device = self.core
        with device.backend.active():
            return device.backend.resident_blocks(stream_handle(device.index) if device.is_cuda else 0)

    def _routine_for(self, plan: Plan) -> TensorRoutine:
        return TensorRoutine(plan)

    def _queue(self, routine: TensorRoutine, lengths: Ints | None, sizes: Ints) -> list[Any] | None:
        if self.requires_grad and routine.passes_gradients and torch.is_grad_enabled():
            raise NeedsOperator
        if (switch := self.core.backend.active()) is NO_CHANGE:
            fresh = routine.run(self.core, self.addresses + self.numbers, lengths, sizes)
        else:
            with switch:
                fresh = routine.run(self.core, self.addresses + self.numbers, lengths, sizes)
        if self.written:
            tell_autograd(self.written)
        return fresh


def _new_device(place: Any) -> Device:
    if place.type == "meta":
        raise NeedsOperator
    return device_at(place)


TENSORS = FrontEnd(TensorCall)
