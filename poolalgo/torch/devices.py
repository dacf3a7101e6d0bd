"""What the calls on one of PyTorch's devices share: plans, the records of faults, and workspaces."""

import collections
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from poolalgo.backends import devices, faults
from poolalgo.backends.ledger import Span
from poolalgo.errors import ArgumentError
from poolalgo.planning.launches import SCRATCH, ZEROS

MAX_STREAMS = 64  # That have a workspace.
WORKSPACE = {ZEROS: range(256 << 10), SCRATCH: range(256 << 10, 1 << 20)}  # The bytes for each kind of scratch.

faults.library_paths += (os.path.dirname(torch.__file__) + os.sep,)

by_place: dict[Any, "Device"] = {}  # By torch.device.
_lock = threading.RLock()


class Workspace(NamedTuple):
    """Scratch for one call at a time on one stream. It saves small calls two allocations, and clearing their zeros."""

    tensor: Any
    address: int


class Device:
    """Nobody waits through us here, so a fault goes to a standing record, which each later call looks at.

    A thread has its own, so that it raises its own faults. Those of CUDA graphs, which any thread may replay, go to
    `shared`.
    """

    debug = False

    def __init__(self, place: Any) -> None:
        self.place, self.is_cuda = place, place.type == "cuda"
        self.index: Any = place.index if self.is_cuda else "cpu"
        with torch.cuda.device(self.index if self.is_cuda else -1):  # A new back end makes its device current.
            self.backend = devices.backend_for(self.index)
        self.plans: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self.workspaces: dict[int, list[Workspace]] = {}  # The idle ones, by their stream's handle.
        self.shared = self.backend.faults.standing_span()
        self._own = threading.local()
        self._owners: dict[Span, threading.Thread] = {}

    def take_workspace(self, stream: int) -> Workspace | None:
        """One for the current stream, to be put back in `workspaces`."""
        try:
            return self.workspaces[stream].pop()
        except LookupError:
            if not self.is_cuda or (stream not in self.workspaces and len(self.workspaces) >= MAX_STREAMS):
                return None
        self.workspaces.setdefault(stream, [])
        # This thread may be allocating from a graph's own pool, in which nothing may stay behind.
        with ThreadPoolExecutor(1) as other_thread:
            tensor = other_thread.submit(self._new_bytes, torch.cuda.current_stream()).result()
        return Workspace(tensor.zero_(), tensor.data_ptr())  # Here: that thread's default stream may be another.

    def _new_bytes(self, stream: Any) -> Any:
        with torch.cuda.device(self.index), torch.cuda.stream(stream):
            return torch.empty(WORKSPACE[SCRATCH].stop, dtype=torch.uint8, device=self.place)

    def check(self) -> Span:
        """Raise a fault that has happened. Returns this thread's record."""
        try:
            own: Span = self._own.span
        except AttributeError:
            own = self._own.span = self._new_span()
        if own.record.kind_and_site or self.shared.record.kind_and_site:
            self.backend.faults.raise_from([own, self.shared])
        return own

    def check_after_wait(self) -> None:
        """Also for threads that have ended."""
        self.check()
        self.backend.faults.raise_from(self._left_behind())

    def _left_behind(self) -> list[Span]:
        alive = threading.enumerate()
        return [span for span, owner in list(self._owners.items()) if owner not in alive]

    def _new_span(self) -> Span:
        with _lock:
            clean = (span for span in self._left_behind() if not span.record.kind_and_site)
            span = next(clean, None) or self.backend.faults.standing_span()
            self._owners[span] = threading.current_thread()
            return span


def device_at(place: Any) -> Device:
    if place.type not in ("cpu", "cuda"):
        raise ArgumentError(f"poolalgo.torch works on CUDA and CPU tensors, and this one is on {place}")
    with _lock:
        if place not in by_place:
            by_place[place] = Device(place)
        return by_place[place]
