"""Tensors on the device under test, and the algorithms' shared cases as calls of poolalgo.torch."""

import contextlib
import inspect
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import poolalgo as pa
import poolalgo.torch as pt
from poolalgo import context
from poolalgo.backends import devices
from tests.algorithms.shared import each, every_case, leaves
from tests.support import held, on_device

DEVICE = "cpu" if devices.backend_for(None).device == "cpu" else "cuda"
_ALGORITHMS = {getattr(pa, name).__code__: name for name in pt.__all__ if name.islower()}


def tensor(x, dtype=None, **options):
    if isinstance(x, np.ndarray) and x.dtype == ml_dtypes.bfloat16:
        return tensor(x.view("i2")).view(torch.bfloat16)
    return torch.tensor(x, dtype=dtype, device=DEVICE, **options)


def host(x):
    """The valid items, in NumPy."""
    if isinstance(x, tuple | pt.Vector):
        return tuple(map(host, x)) if isinstance(x, tuple) else host(x.trim())
    x = x.detach().cpu()
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def form(x):
    """All but the items."""
    if isinstance(x, pt.Vector):
        return "Vector", form(x.data)
    return tuple(map(form, x)) if isinstance(x, tuple) else (x.shape, x.dtype, x.device.type)


def vector(data, count):
    return pt.Vector.wrap(data, tensor(count))


@contextlib.contextmanager
def busy():
    """Fails if the block waits for the current stream."""
    with held(torch.cuda.current_stream()) if DEVICE == "cuda" else contextlib.nullcontext():
        yield


class Dispatched(TorchDispatchMode):
    """Notes the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "poolalgo":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


class _Reached(Exception):
    pass


def _converted(x):
    if isinstance(x, pa.Vector):
        return pt.Vector.wrap(each(_converted, x.data), _converted(x.count))
    if isinstance(x, pa.Random):
        random = pt.Random(0, device=DEVICE)
        random.state = _converted(x.state)
        return random
    return tensor(pa.to_host(x)) if isinstance(x, pa.current_pool().xp.ndarray) else x


def call_of(case, arguments, as_vectors=False):
    """The function of poolalgo.torch that the case stands for, and its arguments by name. No pool stays open."""

    def stop(frame, event, _):
        if event == "call" and frame.f_code in _ALGORITHMS:
            raise _Reached(_ALGORITHMS[frame.f_code], dict(frame.f_locals))

    inputs = case.as_vectors(arguments, 5) if as_vectors else on_device(arguments)
    with pytest.raises(_Reached) as reached:
        sys.setprofile(stop)
        try:
            case.call(*inputs)
        finally:
            sys.setprofile(None)
    name, given = reached.value.args
    function = getattr(pt, name)
    bound = inspect.signature(function).bind_partial()
    bound.arguments = {key: each(_converted, given[key]) for key in inspect.signature(function).parameters}
    pa.current_pool().close()
    assert not context.pools
    return function, bound.args, bound.kwargs


def _suits(case):
    dtypes = [x.dtype for x in leaves(case.arguments(3)) if isinstance(x, np.ndarray)]
    return case.name != "copy" and "hashed" not in case.name and all(hasattr(torch, x.name) for x in dtypes)


with pa.configure(staging="4MiB"):  # Some arguments need a pool, and the first test must find none open.
    CASES = list(filter(_suits, every_case().values()))
over_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
