"""`Random`, with its state in a tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from poolalgo.algorithms import random
from poolalgo.arrays.checks import whole_number
from poolalgo.errors import ArgumentError, ArgumentTypeError, StateError
from poolalgo.torch.functions import OnTensors
from poolalgo.torch.unofficial import mark_static


def _method(draw: Callable[..., Any]) -> Any:
    on_tensors = OnTensors(draw)

    def method(*args: Any, **options: Any) -> Any:
        return on_tensors(*args, **options)

    return functools.update_wrapper(method, on_tensors, updated=())


class Random(random.Random):
    """The numbers of `poolalgo.Random`, as tensors on `device`: by default the current GPU, if there is one."""

    __slots__ = ()

    def __init__(self, seed: int, *, device: Any = None) -> None:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
        self.__setstate__(([whole_number("Random: seed", seed, most=2**64 - 1), 0], device))

    @property
    def state(self) -> Any:
        """The seed and the number of draws so far, as two uint64. Assign a saved copy to resume."""
        return self._state

    @state.setter
    def state(self, saved: Any) -> None:
        if saved is self._state:
            raise ArgumentError("this is the generator's own state, which has moved on: save it with clone")
        if not isinstance(saved, torch.Tensor) or (saved.shape, saved.dtype) != (self._state.shape, torch.uint64):
            raise ArgumentTypeError("a state is a tensor of two uint64: save one with state.clone()")
        self._state.copy_(saved)

    uniform = _method(random.Random.uniform)
    normal = _method(random.Random.normal)
    exponential = _method(random.Random.exponential)
    integers = _method(random.Random.integers)

    def __reduce__(self) -> tuple[Any, ...]:
        """It waits. Pickles outlive releases, so they name only this class."""
        return type(self), (0,), (self._state.tolist(), str(self._state.device))

    def __setstate__(self, state: Any) -> None:
        words, device = state
        if torch.device(device).type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise StateError("making a Random cannot be recorded in a graph: make it before the capture")
        with torch.inference_mode(False):  # Or it could not be restored outside that mode.
            self._state = torch.tensor(words, dtype=torch.uint64, device=device)
        mark_static(self._state)
