"""Other machines, as far as this one can stand in for them. `pytest --imitate=NAME` runs any tests on one."""

import contextlib
import functools

import pytest

import poolalgo as pa
from poolalgo.backends import compiler, devices
from poolalgo.backends.host.backend import HostBackend
from poolalgo.backends.streams import StreamState

T4_MULTIPROCESSORS, T4_SHARED_BYTES = 40, 64 << 10
GREEN_MULTIPROCESSORS = 16


def t4(patch):
    """A T4's limits, and its code: with an NVRTC that knows no later card, kernels become compute_75 PTX."""
    backend = devices.backend_for(None)
    patch.setattr(compiler, "known_architectures", lambda: [75])
    patch.setattr(backend, "multiprocessors", T4_MULTIPROCESSORS)
    patch.setattr(backend, "shared_bytes", T4_SHARED_BYTES)
    if backend.device != "cpu":
        from poolalgo.backends.cuda.kernels import LoadedKernel

        def allow_shared(kernel, size, allow=LoadedKernel.allow_shared):
            assert size <= kernel.limits(75, T4_SHARED_BYTES).shared_bytes
            allow(kernel, size)

        patch.setattr(LoadedKernel, "allow_shared", allow_shared)


def mps(patch):
    """What poolalgo does when the driver says that MPS is in use. No cooperative launch may be left."""
    _limit_the_host(patch, 1)
    if devices.gpu_count():
        from poolalgo.backends.cuda import contexts, kernels

        def packer(launches, loaded, pack=kernels.packer):
            assert not any(launch.cooperative for launch in launches)
            return pack(launches, loaded)

        patch.setattr(contexts, "is_under_mps", lambda device: True)
        patch.setattr(kernels, "packer", packer)


def green(patch):
    """No imitation on a GPU: a stream of a real green context is current."""
    _limit_the_host(patch, GREEN_MULTIPROCESSORS)
    if devices.backend_for(None).device != "cpu":
        import cupy

        cupy.cuda.Stream.from_external(_lasting_green_context()).use()


def old_driver(patch):
    """What poolalgo does when the driver says that it is for CUDA 12.4."""
    if devices.gpu_count():
        from poolalgo.backends.cuda import versions

        patch.setattr(versions, "_driver_serves", lambda *cuda: cuda <= (12, 4))


def no_loops(patch):
    """A launch and a wait for each round of a replay, since compute-sanitizer cannot follow a device loop."""

    def replay(graph, times=1, once=pa.Graph.replay):
        for _ in range(times):
            once(graph)
            pa.current_stream().synchronize()

    patch.setattr(pa.Graph, "replay", replay)


IMITATIONS = {"t4": t4, "mps": mps, "green": green, "old-driver": old_driver, "no-loops": no_loops}


def _limit_the_host(patch, blocks):
    patch.setattr(StreamState, "context", StreamState.context._replace(resident_blocks=blocks))


@contextlib.contextmanager
def on_the_host(name):
    """A new host back end, which plans for that machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POOLALGO_DEVICE", "cpu")
        patch.setitem(devices._backends, "cpu", backend := HostBackend())
        patch.setattr(devices, "gpu_count", lambda: 0)
        if name:
            IMITATIONS[name](patch)
        yield backend


class GreenContext:
    """Some of the GPU's multiprocessors. It passes for one of its streams."""

    def __init__(self, multiprocessors=GREEN_MULTIPROCESSORS):
        from cuda.bindings import driver as cu

        from poolalgo.backends.cuda.driver import check

        device = devices.backend_for(None).device
        whole = check(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
        parts = check(cu.cuDevSmResourceSplitByCount(1, whole, 0, multiprocessors))
        description = check(cu.cuDevResourceGenerateDesc(parts[:1], 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        self.green = check(cu.cuGreenCtxCreate(description, device, flags))
        self.handle = int(check(cu.cuCtxFromGreenCtx(self.green)))
        self.stream = int(check(cu.cuGreenCtxStreamCreate(self.green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)))

    def __cuda_stream__(self):
        return 0, self.stream

    def destroy(self):
        from cuda.bindings import driver as cu

        assert not cu.cuStreamSynchronize(self.stream)[0]
        assert not cu.cuStreamDestroy(self.stream)[0] and not cu.cuGreenCtxDestroy(self.green)[0]


_lasting_green_context = functools.cache(GreenContext)
