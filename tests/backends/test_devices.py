"""Several devices in one process: two pretended GPUs that run on the host, and a host pool beside a real GPU's."""

import contextlib
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from poolalgo import context
from poolalgo.backends import devices
from poolalgo.backends.host.backend import HostBackend
from poolalgo.memory.pool import PoolCore
from poolalgo.memory.upstream import HostUpstream
from tests.support import assert_same

DATA = np.arange(100)


class Current(threading.local):
    device = 0


current = Current()


@contextlib.contextmanager
def on(device):
    """Stands for `with cupy.cuda.Device(device):`."""
    before, current.device = current.device, device
    try:
        yield
    finally:
        current.device = before


class PretendedGpu(HostBackend):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.describe = lambda x: (x.ctypes.data, x.dtype, x.shape, x.strides, self.device_of(x))

    def device_of(self, x):
        return next(device for device, core in context.pools.items() if self.base_address_of(x) in core.cache.live)

    def activate(self):
        current.device = self.device

    def adopt(self, name, x, stream, written, home):
        if not isinstance(x, np.ndarray) or not self.base_address_of(x):
            return None
        self.check_device(name, self.device_of(x))
        return x, None


@pytest.fixture
def two_gpus(monkeypatch):
    cuda = types.SimpleNamespace(CudaBackend=PretendedGpu, current_device=lambda: current.device)
    monkeypatch.delenv("POOLALGO_DEVICE", raising=False)
    monkeypatch.setattr(devices, "_backends", {})
    monkeypatch.setattr(devices, "gpu_count", lambda: 2)
    monkeypatch.setattr(devices, "cuda", lambda: cuda)
    monkeypatch.setattr(PoolCore, "_make_upstream", lambda core: HostUpstream(core.settings, 2**30))
    with on(0):
        yield
    for core in list(context.pools.values()):
        core.public.close()


def test_each_device_has_its_own_pool(two_gpus):
    second, first = pa.configure("1MiB", device=1), pa.configure("2MiB", device=0)
    with pytest.raises(pa.StateError, match="device 1 has an open pool"):
        pa.configure(device=1)
    a = pa.empty(1024, "u1")
    with on(1):
        b = pa.empty(4096, "u1")
        assert pa.current_pool() is second
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(pa.current_pool).result() is first
    assert [(s.device, s.in_use, s.limit) for s in (first.stats(), second.stats())] == [
        (0, a.nbytes, 2 << 20),
        (1, b.nbytes, 1 << 20),
    ]
    second.close()
    assert pa.current_pool() is first


def test_first_use_of_another_device_opens_its_pool(two_gpus):
    first = pa.current_pool()
    with on(1):
        assert_same(pa.to_host(pa.copy(DATA)), DATA)
        assert (first.device, pa.current_pool().device) == (0, 1)
    assert first.stats().allocations == 0


def test_a_fault_belongs_to_its_device(two_gpus):
    with on(1):
        v = pa.Vector(1, "i8")
        v.extend(DATA)
    pa.current_stream().synchronize()
    with on(1), pytest.raises(pa.CapacityError):
        pa.to_host(v)


def make_things():
    x, v = pa.asarray(DATA), pa.Vector(200, "i8")
    return types.SimpleNamespace(x=x, v=v, stream=pa.Stream(), graph=pa.capture(v.extend, x))


MIXED = {
    "inputs": lambda here, there: pa.transform(lambda a, b: a + b, here.x, there.x),
    "out": lambda here, there: pa.copy(here.x, out=there.x),
    "Vector": lambda here, there: there.v.extend(here.x),
    "clear": lambda here, there: there.v.clear(),
    "to_host": lambda here, there: pa.to_host(there.v),
    "stream": lambda here, there: pa.copy(here.x, stream=there.stream),
    "graph": lambda here, there: there.graph.replay(),
    "condition": lambda here, there: here.graph.replay(2, while_nonzero=there.v),
}
every_mix = pytest.mark.parametrize("mix", MIXED)


@every_mix
def test_two_devices_in_one_call_are_refused(two_gpus, mix):
    here = make_things()
    with on(1):
        there = make_things()
    with pytest.raises(pa.ArgumentError, match=r"device 1.*device 0"):
        MIXED[mix](here, there)
    with on(1):
        assert_same(pa.to_host((there.x, there.v)), (DATA, DATA[:0]))


@pytest.mark.gpu
@every_mix
def test_a_host_pool_beside_a_gpus_takes_the_calls_until_it_closes(pool, mix):
    there = make_things()
    with pa.configure(device="cpu") as host:
        assert pa.current_pool() is host
        with pytest.raises(pa.ArgumentError, match=r"GPU|device \d"):
            MIXED[mix](make_things(), there)
    assert pa.current_pool() is pool
    there.graph.replay()
    assert_same(pa.to_host(there.v), DATA)
