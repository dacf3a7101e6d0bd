"""What the calls on one of PyTorch's devices share: plans, the records of faults, and some zeros."""

import collections
import os
import threading
from typing import Any

import torch

from poolalgo.backends import devices, faults
from poolalgo.backends.ledger import Span
from poolalgo.errors import ArgumentError

faults.library_paths += (os.path.dirname(torch.__file__) + os.sep,)

by_place: dict[Any, "Device"] = {}  # By torch.device.
_lock = threading.RLock()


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
        self.zeros: list[Any] = []  # See `TensorRoutine`.
        self.shared = self.backend.faults.standing_span()
        self._own = threading.local()
        self._owners: dict[Span, threading.Thread] = {}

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
