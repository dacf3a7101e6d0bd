"""Beside other libraries' streams, captures and autograd. What could crash runs in a process of its own."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from tests.backends.test_interop import DATA, double, jax, needs, torch  # noqa: F401
from tests.support import assert_same, held, run_python

pytestmark = pytest.mark.usefixtures("pool")
# ruff: noqa: F811

_DESTROYED = """
    import sys, warnings, cupy, numpy as np, poolalgo as pa
    from cuda import core
    from cuda.bindings import driver as cu
    warnings.simplefilter("ignore")
    pool = pa.configure(max_size="64MiB", kind=sys.argv[2], staging="1MiB")
    lasting = pa.arange(1 << 18)
    pa.current_stream().synchronize()
    for turn in range(150):
        if sys.argv[1] == "core":
            owner = core.Device().create_stream()
            stream, destroy = cupy.cuda.Stream.from_external(owner), owner.close
        else:
            handle = cu.cuStreamCreate(1)[1]
            stream, destroy = cupy.cuda.ExternalStream(int(handle)), lambda: cu.cuStreamDestroy(handle)
        shared = pa.copy(lasting)
        pa.current_stream().synchronize()
        with stream:
            kept = pa.gather(shared + turn, pa.arange(9))
            pa.sort(lasting)
        stream.synchronize()
        destroy()
        assert pa.to_host(kept)[3] == 3 + turn
        del kept, shared
        if turn % 100 == 3:
            pool.trim()
            assert pool.stats().cached == 0
        if turn % 100 == 6:
            pa.empty(40 << 20, "u1")
    pool.close()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("maker", "kind"), [("core", "pool"), ("driver", "pool"), ("driver", "async")])
def test_a_foreign_stream_may_be_destroyed_once_its_work_is_done(maker, kind):
    run_python(_DESTROYED, maker, kind, MALLOC_PERTURB_="165")


@pytest.mark.gpu
def test_a_borrowed_streams_blocks_are_not_reused_before_its_work_ends(pool):
    import cupy
    from cuda import core

    stream = cupy.cuda.Stream.from_external(core.Device().create_stream())
    with stream:
        x, y = cupy.full(1 << 18, 2, "i4"), cupy.full(1 << 18, 3, "i4")
        x.fill(4), cupy.copyto(y, x)  # Loading their kernels may wait.
    with held(stream):
        with stream:
            x.fill(7)  # CuPy's work, which we cannot see.
            cupy.copyto(y, x)
        address = pa.pointer(x)
        del x
        pool.trim()
        reused = [cupy.full(1 << 18, 1, "i4") for _ in range(8)]
    assert address in map(pa.pointer, reused) and all((pa.to_host(each) == 1).all() for each in reused)
    assert (pa.to_host(y, stream=stream) == 7).all()


_BACKWARD = """
    import gc, torch, poolalgo as pa
    w, handles = torch.ones(64, 64, device="cuda", requires_grad=True), set()
    for step in range(10_000):
        with pa.Stream():
            loss = (w * w).sum()
            handles.add(torch.cuda.current_stream().cuda_stream)
        if step % 2000 == 0:
            gc.collect()
        loss.backward()
    assert (w.grad == 20_000).all() and len(handles) <= 66, len(handles)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["backend:native", "backend:cudaMallocAsync", "expandable_segments:True"])
def test_backward_works_after_its_stream_was_dropped(allocator):
    run_python(_BACKWARD, PYTORCH_CUDA_ALLOC_CONF=allocator)


@pytest.mark.gpu
def test_pytorch_may_start_inside_the_block():
    run_python(
        """
        import torch, poolalgo as pa
        with pa.Stream() as outer:
            with pa.Stream() as inner:
                assert not torch.cuda.is_initialized()
                torch.ones(3, device="cuda")
                assert torch.cuda.current_stream().cuda_stream == inner.__cuda_stream__()[1]
            assert torch.cuda.current_stream().cuda_stream == outer.__cuda_stream__()[1]
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        """
    )


@needs("torch")
@pytest.mark.parametrize("wrap", [lambda x: x, pa.asarray], ids=["tensors", "CuPy arrays"])
def test_results_survive_on_pytorchs_side_stream(torch, wrap):
    keys = [wrap(torch.randperm(1 << 16, device="cuda") + turn) for turn in range(50)]
    matrix, side, clones = torch.rand(4096, 4096, device="cuda"), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for each in keys:
            result = torch.from_dlpack(pa.sort_by_key(each, each)[0])
            matrix @ matrix
            clones.append(result.clone())
            del result
    side.synchronize()
    assert [torch.equal(x.cpu(), torch.arange(1 << 16) + turn) for turn, x in enumerate(clones)] == [True] * 50


@needs("torch")
def test_a_call_on_tensors_does_not_stall_behind_the_default_stream(torch):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.tensor(DATA, device="cuda")
        double(x, out=x)
        with held():
            double(x, out=x)
            side.synchronize()
    assert_same(pa.to_host(x), 4 * DATA)


WRITES = {
    "out": lambda a: pa.sort(a, out=a),
    "a view": lambda a: pa.sort(pa.asarray(a)[1:], out=pa.asarray(a)[1:]),
    "a Vector": lambda a: pa.Vector.wrap(a, pa.zeros((), "i8")).extend([1.0]),
    "scatter": lambda a: pa.scatter(1.0, pa.asarray([0]), out=a),
}


@pytest.mark.xdist_group("torch")
@pytest.mark.parametrize("write", [*WRITES, "a replay"])
def test_autograd_sees_a_write_into_a_tensor(torch, pool, write):
    a = torch.tensor([3.0, 1.0, 2.0], device="cpu" if pool.device == "cpu" else "cuda")
    w = torch.ones_like(a, requires_grad=True)
    graph = pa.capture(WRITES["out"], a)
    y = (w * a).sum()
    pa.reduce(a), pa.prepare(pa.sort, a, out=a)
    y.backward(retain_graph=True)
    graph.replay() if write == "a replay" else WRITES[write](a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@needs("torch")
def test_another_threads_torch_graph_survives_our_queries_and_growth(torch, pool):
    stream, x = pa.Stream(), torch.zeros(4, device="cuda")
    mine = pa.asarray(DATA, stream=stream)

    def busy():
        with stream.unordered():
            future = pa.fetch(double(mine))
            pool.stats(), pool.check(), stream.done(), future.done(), pa.Stream(), pa.empty(1 << 26, "u1"), pool.trim()
            return future.result()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: pa.to_host(double(mine, stream=stream), stream=stream)).result()
        capturing, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        double(mine, stream=capturing), pa.reduce(x, stream=capturing)  # It has blocks of ours, and has used another.
        with torch.cuda.graph(graph, stream=capturing):
            x += 1
            assert_same(thread.submit(busy).result(), 2 * DATA)
    graph.replay()
    pool.trim()
    assert x.tolist() == [1] * 4 and pool.stats().cached == 0


@pytest.mark.gpu
def test_a_capture_that_another_thread_broke_names_that_cause(pool):
    x = pa.asarray(DATA)
    double(x)

    def step():
        double(x)
        thread.submit(pool.xp.cuda.runtime.deviceSynchronize).exception()

    with ThreadPoolExecutor(1) as thread, pytest.raises(pa.StateError, match="another thread waited for the whole"):
        pa.capture(step)


@needs("jax")
def test_a_jax_array_can_be_donated_after_check(jax, pool):
    x = jax.numpy.asarray(DATA)
    pa.reduce(x)
    pool.xp.cuda.runtime.deviceSynchronize()
    pool.check()
    jax.jit(lambda x: x + 1, donate_argnums=0)(x).block_until_ready()
    assert x.is_deleted()


@needs("torch")
def test_a_tensor_is_let_go_by_check(torch, pool):
    before, x = torch.cuda.memory_allocated(), torch.zeros(1 << 20, device="cuda")
    pa.reduce(x)
    del x
    torch.cuda.synchronize()
    pool.check()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.xdist_group("torch")
@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_tensors_with_no_memory_of_their_own_are_refused(torch, pool):
    x = torch.ones(100, device="cpu" if pool.device == "cpu" else "cuda")
    with pytest.raises(pa.ArgumentTypeError, match="MaskedTensor, which wraps"):
        pa.reduce(torch.masked.masked_tensor(x, x > 0))
    assert pa.to_host(pa.reduce(torch.nn.Parameter(x))) == 100
    tail = x[50:]
    x.untyped_storage().resize_(0)
    for freed in (x, tail):
        with pytest.raises(pa.ArgumentError, match="storage has been freed"):
            pa.reduce(freed)


@pytest.mark.xdist_group("torch")
def test_pytorchs_dtypes_and_its_from_dlpack_of_a_vector(torch):
    assert pa.zeros(3, torch.int32).dtype == pa.Vector(3, torch.int32).dtype == np.int32
    assert pa.argsort(pa.arange(3), dtype=torch.int32).dtype == pa.reduce(pa.arange(3), dtype=torch.int32).dtype == "i4"
    with pytest.raises(pa.ArgumentTypeError, match="trim.*data"):
        torch.from_dlpack(pa.Vector(3, "f4"))


class ReadOnly:
    """As the standard has it: a flag from version 1 on, and before that a refusal."""

    def __init__(self, x):
        self.x, self.__dlpack_device__ = x, x.__dlpack_device__

    def __dlpack__(self, *, max_version=None, **options):
        if max_version is None:
            raise BufferError("a read-only array needs version 1")
        capsule = self.x.__dlpack__(max_version=max_version, **options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(address + 24).value |= 1
        return capsule


def test_a_read_only_dlpack_array_is_read_and_not_written():
    x = pa.asarray(DATA)
    assert_same(pa.to_host(double(ReadOnly(x))), 2 * DATA)
    with pytest.raises(pa.ArgumentError, match="read-only"):
        double(x, out=ReadOnly(x))
    assert_same(pa.to_host(x), DATA)


@pytest.mark.gpu
def test_an_rmm_buffer_is_read_after_a_wait_for_its_stream():
    import cupy
    import rmm

    stream = rmm.pylibrmm.stream.Stream(cupy.cuda.Stream(non_blocking=True))
    pa.reduce(rmm.DeviceBuffer(size=1000))
    buffer = rmm.DeviceBuffer(size=1000, stream=stream)
    with held(stream):
        cupy.cuda.runtime.memsetAsync(buffer.ptr, 1, 1000, stream.__cuda_stream__()[1])
        pa.current_stream().wait(stream)
        total = pa.reduce(buffer)
    assert pa.to_host(total) == 1000
