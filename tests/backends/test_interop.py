"""Other libraries' arrays and streams. Each heavy library is imported by one test process only."""

import gc
import os
import weakref

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, held, run_python

pytestmark = pytest.mark.usefixtures("pool")
DATA = np.arange(1, 1001, dtype="f4")


def double(x, **options):
    return pa.transform(lambda x: x * 2, x, **options)


def needs(library):
    return lambda test: pytest.mark.gpu(pytest.mark.xdist_group(library)(test))


@pytest.fixture
def x():
    """DATA, ready on every stream, with the kernel of `double` loaded."""
    x = pa.asarray(DATA)
    pa.to_host(double(x))
    return x


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def numba():
    return pytest.importorskip("numba.cuda")


@pytest.fixture
def jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return pytest.importorskip("jax")


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class OnlyInterface:
    def __init__(self, x, **changes):
        self.x, self.__cuda_array_interface__ = x, x.__cuda_array_interface__ | changes


def test_a_raw_pointer_goes_in_and_out_and_keeps_its_owner(x):
    class Owner:
        array = x

    owner = Owner()
    view, alive = pa.from_pointer(pa.pointer(x) + 8, 5, "f4", owner=owner), weakref.ref(owner)
    del owner
    assert alive() is not None and pa.pointer(view) == pa.pointer(x[2:])
    double(view, out=view)
    assert_same(pa.to_host(x[:8]), np.array([1, 2, 6, 8, 10, 12, 14, 8], "f4"))
    del view
    pa.current_pool().stats()
    assert alive() is None


def test_a_null_pointer_holds_no_items():
    assert_same(pa.to_host(pa.from_pointer(0, 0, "f4")), DATA[:0])
    with pytest.raises(pa.ArgumentError, match="null"):
        pa.from_pointer(0, 1, "f4")


@pytest.mark.gpu
def test_a_host_pointer_is_refused():
    with pytest.raises(pa.ArgumentError, match="asarray"):
        pa.from_pointer(DATA.ctypes.data, 1, "f4")


def test_dlpack_in_and_out(x):
    out = pa.zeros(DATA.size, "f4")
    assert pa.pointer(OnlyDLPack(x)) == pa.pointer(x)
    assert double(OnlyDLPack(x), out=(given := OnlyDLPack(out))) is given
    assert_same(pa.to_host(OnlyDLPack(out[::2])), 2 * DATA[::2])


def test_dlpack_in_a_capture(x):
    graph = pa.capture(double, OnlyDLPack(x))
    graph.replay()
    assert_same(pa.to_host(graph.result), 2 * DATA)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyInterface])
def test_the_producers_stream_is_followed_without_a_wait(x, wrap):
    ours = pa.Stream()
    with pa.Stream(), held():
        future = pa.fetch(double(wrap(double(x)), stream=ours), stream=ours)
        assert not future.done()
    assert_same(future.result(), 4 * DATA)


@pytest.mark.gpu
def test_the_array_interface(x):
    assert_same(pa.to_host(OnlyInterface(x[::-3])), DATA[::-3])
    assert_same(pa.to_host(OnlyInterface(x[:0], stream=None)), DATA[:0])
    with pytest.raises(pa.ArgumentError, match="read-only"):
        double(x, out=OnlyInterface(x, data=(x.data.ptr, True)))
    with pytest.raises(pa.ArgumentTypeError, match="masked"):
        double(OnlyInterface(x, mask=x))


@pytest.mark.gpu
def test_an_rmm_buffer_is_bytes_and_lives_as_long_as_the_work(x):
    import rmm

    buffer = rmm.DeviceBuffer.to_device(DATA.view("u1"))
    assert pa.pointer(buffer) == buffer.ptr
    assert_same(pa.to_host(buffer), DATA.view("u1"))
    stream = pa.Stream()
    with held(stream):
        result = double(pa.asarray(buffer, stream=stream).view("f4"), stream=stream)
        del buffer
        assert pa.current_pool().stats().by_tag["rmm"] >= DATA.nbytes
    assert_same(pa.to_host(result, stream=stream), 2 * DATA)
    assert "rmm" not in pa.current_pool().stats().by_tag


def test_an_array_on_another_device_is_refused():
    class Elsewhere:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 7

    with pytest.raises(pa.ArgumentError, match=r"on device 7|on a GPU"):
        double(Elsewhere())


@needs("torch")
def test_tensors_in_and_out(torch):
    tensor = torch.tensor(DATA, device="cuda", requires_grad=True)
    out = torch.zeros(2 * DATA.size, device="cuda")[::2]
    assert double(tensor, out=out) is out
    assert_same(out.cpu().numpy(), 2 * DATA)
    assert pa.pointer(pa.asarray(tensor)) == tensor.data_ptr()
    assert_same(torch.from_dlpack(double(tensor)).cpu().numpy(), 2 * DATA)
    assert_same(pa.to_host(pa.asarray(torch.tensor(DATA))), DATA)
    with pytest.raises(pa.ArgumentTypeError, match="asarray"):
        double(torch.tensor(DATA))


@needs("torch")
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "int64"])
def test_tensor_dtypes_and_shapes(torch, dtype):
    tensor = torch.tensor([[0, 1, 1], [1, 0, 1]], device="cuda").to(getattr(torch, dtype))
    for view in (tensor, tensor.T, tensor[1, 2], tensor[:0], tensor[:1].expand(4, 3)):
        result = pa.to_host(view)
        assert (result.dtype.name, result.astype("f4").tolist()) == (dtype, view.float().tolist())


@needs("torch")
@pytest.mark.parametrize("named", [False, True])
def test_pytorchs_current_stream_is_followed_without_a_wait(torch, x, named):
    theirs, ours = torch.cuda.Stream(), pa.Stream()
    tensor = torch.zeros(DATA.size, device="cuda").fill_(1)
    torch.cuda.synchronize()
    with ours.unordered(), torch.cuda.stream(theirs), held(pa_stream_of(theirs)):
        tensor.fill_(3)
        future = pa.fetch(double(tensor, stream=ours if named else None))
        assert not future.done()
    assert_same(future.result(), np.full(DATA.size, 6, "f4"))


def pa_stream_of(stream):
    class Protocol:
        def __cuda_stream__(self):
            return 0, stream.cuda_stream

    return Protocol()


@needs("torch")
@pytest.mark.parametrize("fetches", [False, True])
def test_pytorch_follows_a_call_that_names_no_stream(torch, x, fetches):
    out, ours = torch.zeros(DATA.size, device="cuda"), pa.Stream()
    torch.cuda.synchronize()
    with ours.unordered(), torch.cuda.stream(torch.cuda.Stream()):
        if fetches:
            double(x, out=out)
            torch.cuda.synchronize()
        with held(ours):
            pa.fetch(out) if fetches else double(x, out=out)
            assert not torch.cuda.current_stream().query()
        assert_same(out.cpu().numpy(), 2 * DATA)


@needs("torch")
def test_streams_go_both_ways_with_pytorch(torch, x):
    theirs = torch.cuda.Stream()
    assert_same(pa.to_host(double(x, stream=theirs), stream=theirs), 2 * DATA)
    with pa.Stream() as ours:
        ours.wait(theirs)
        assert torch.cuda.current_stream().cuda_stream == ours.__cuda_stream__()[1]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@needs("torch")
def test_a_graph_holds_its_tensors(torch):
    tensors = [torch.tensor(DATA, device="cuda")]
    graph = pa.capture(lambda: double(tensors.pop()))
    gc.collect()
    others = torch.zeros(DATA.size, device="cuda")
    graph.replay()
    assert_same(pa.to_host((graph.result, others)), (2 * DATA, 0 * DATA))


@needs("torch")
def test_sharing_with_pytorch_too_late_is_refused(pool, torch):
    torch.zeros(1, device="cuda")
    pool.close()
    with pytest.raises(pa.StateError, match="used CUDA already"):
        pa.configure(share=("torch",))


@needs("numba")
def test_numba_arrays_and_streams(numba, x):
    stream = numba.stream()
    array, out = numba.to_device(DATA, stream=stream), numba.device_array(DATA.size, "f4", stream=stream)
    ours = pa.Stream()
    with ours.unordered(), held():
        assert double(array, out=out) is out
    assert_same(out.copy_to_host(), 2 * DATA)
    assert_same(pa.to_host(double(numba.to_device(DATA)[::2], stream=stream), stream=stream), 2 * DATA[::2])
    assert_same(numba.as_cuda_array(x).copy_to_host(), DATA)


@needs("numba")
def test_sharing_with_numba_too_late_is_refused(pool, numba):
    numba.device_array(1)
    pool.close()
    with pytest.raises(pa.StateError, match="used CUDA already"):
        pa.configure(share=("numba",))


@needs("jax")
def test_jax_arrays_are_read_only_inputs(jax, x):
    array = jax.numpy.asarray(DATA) + 1
    assert_same(pa.to_host(double(array)), 2 * DATA + 2)
    with pa.Stream():
        assert_same(np.asarray(jax.numpy.from_dlpack(double(array))), 2 * DATA + 2)
    with pytest.raises(pa.ArgumentError, match="read-only"):
        double(x, out=array)


@needs("jax")
def test_jax_arrays_in_a_capture(jax):
    graph = pa.capture(double, jax.numpy.asarray(DATA) + 1)
    graph.replay()
    assert_same(pa.to_host(graph.result), 2 * DATA + 2)


@pytest.mark.gpu
def test_pytorch_and_numba_can_allocate_from_the_pool():
    done = run_python("""
        import gc, poolalgo as pa, pytest
        pool = pa.configure("64MiB", share=("cupy", "torch", "numba"), staging="1MiB")
        import numba.cuda, torch

        pa.empty(60 << 20, "u1")
        tensor = torch.ones(8 << 20, dtype=torch.uint8, device="cuda")
        assert pool.stats().by_tag == {"rmm": 8 << 20}, pool.stats()
        array = numba.cuda.device_array(4 << 20, "u1")
        assert pool.stats().by_tag == {"rmm": 12 << 20}, pool.stats()
        with pa.Stream():
            pa.copy(twos := tensor[: 4 << 20] + 1, out=array)
        assert (array.copy_to_host() == 2).all()
        pool.trim()
        gc.collect()
        del twos  # Freed on a stream that we have dropped.
        assert pool.stats().by_tag == {"rmm": 12 << 20}, pool.stats()
        with pytest.raises(pa.StateError, match="numba and torch"):
            pool.close()
    """)
    assert "Traceback" not in done.stderr
