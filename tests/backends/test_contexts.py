"""A GPU that is shared, through a green context or MPS. `make test-imitated` runs every algorithm that way."""

import contextlib
import gc

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import devices
from poolalgo.dispatch.pool_call import PoolCall
from tests.imitations import GREEN_MULTIPROCESSORS, GreenContext, on_the_host
from tests.support import assert_same, held, run_python, vector_of

SIZES = [5000, 8193, 100_000, 131_073, 900_000]
_WHERE = """
__global__ void note(int* used) {
  unsigned multiprocessor;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
  used[multiprocessor] = 1;
  __nanosleep(5000);
}
"""


def keys(n):
    return np.random.default_rng(n).integers(-(2**31), 2**31, n, "i4")


@pytest.mark.parametrize(("imitation", "most"), [(None, 132), ("green", GREEN_MULTIPROCESSORS), ("mps", 0)])
def test_a_cooperative_launch_is_planned_only_as_large_as_fits(imitation, most):
    grids = [0]

    def load(recipe, may_wait):
        cooperative = [launch for launch in recipe.launches if launch.cooperative]
        return lambda values: grids.extend(eval(str(each.shape[0]), {"values": values}) for each in cooperative)

    with on_the_host(imitation) as backend, pa.configure(device="cpu"):
        backend.load, backend.launch = load, lambda work, stream: None
        for n in SIZES:
            pa.sort(pa.empty(n, "i4")), pa.unique(pa.Vector(n, "f8"))
    assert max(grids) == most


@pytest.mark.parametrize("dtype", ["i2", "u2", "i8"])
@pytest.mark.parametrize("key_dtype", ["i2", "i4"])
def test_with_one_resident_block_indices_of_any_width_go_through_the_passes(pool, monkeypatch, key_dtype, dtype):
    monkeypatch.setattr(PoolCall, "_resident_blocks", lambda call: 1)
    for n in (5000, 30_000):
        given = keys(n).astype(key_dtype)
        for each in (pa.asarray(given), vector_of(given, 32_000)):
            assert_same(pa.to_host(pa.argsort(each, dtype=dtype)), np.argsort(given, kind="stable").astype(dtype))


@pytest.fixture
def green(pool):
    context = GreenContext()
    yield context
    pool.close()
    context.destroy()


@contextlib.contextmanager
def current(green):
    from poolalgo.backends.cuda import contexts, unofficial

    with contexts.current(green.handle):
        yield
        assert unofficial.current_context() == green.handle


@pytest.mark.gpu
@pytest.mark.parametrize("n", SIZES)
def test_one_sort_serves_streams_of_both_contexts_in_turn(green, n):
    x, vector = pa.asarray(keys(n)), vector_of(keys(n), 2_000_000)
    pa.current_stream().synchronize()
    for stream in (None, green, None, green):
        for each in (x, vector):
            assert_same(pa.to_host(pa.sort(each, stream=stream), stream=stream), np.sort(keys(n)))


@pytest.mark.gpu
@pytest.mark.parametrize("is_current", [False, True])
def test_a_capture_stays_in_the_context_of_its_stream(green, is_current):
    x, used, total = pa.asarray(keys(500_000)), pa.zeros(1024, "i4"), pa.zeros((), "i8")
    note = pa.Kernel(_WHERE, "note")
    pa.current_stream().synchronize()

    def step():
        pa.cond(pa.reduce(used, "min"), lambda: None, lambda: note(4096, 256, (used,)))
        total[...] += 1
        return pa.sort(x), pa.sort(x[:100_000])

    stream = None if is_current else green
    with current(green) if is_current else contextlib.nullcontext():
        graph = pa.capture(step, stream=stream)
        graph.replay(40, stream=stream)
        results, where, rounds = pa.to_host((graph.result, used, total), stream=stream)
    assert_same(results, (np.sort(keys(500_000)), np.sort(keys(500_000)[:100_000])))
    assert (where.sum(), rounds) == (GREEN_MULTIPROCESSORS, 40)


@pytest.mark.gpu
def test_a_graph_of_the_whole_gpu_is_refused_inside_a_green_capture(green):
    x = pa.asarray(keys(500_000))
    inner = pa.capture(lambda: pa.sort(x))
    with pytest.raises(pa.StateError, match="capture it on this stream too"):
        pa.capture(lambda: inner.replay(2), stream=green)
    inner.replay(stream=green)
    assert_same(pa.to_host(inner.result, stream=green), np.sort(keys(500_000)))


@pytest.mark.gpu
def test_the_default_stream_of_a_green_context_is_another_stream(green):
    x = pa.asarray(keys(100_000))
    pa.sort(x), pa.full(100_000, 7, "i4"), pa.current_stream().synchronize()
    with current(green):
        pa.sort(x), pa.current_stream().synchronize()
    with held():
        address = pa.full(100_000, 7, "i4").data.ptr  # Freed at once, with its work still to come.
        with current(green):
            result = pa.sort(x)
            assert result.data.ptr != address
            assert_same(pa.to_host(result), np.sort(keys(100_000)))


@pytest.mark.gpu
def test_cupy_reads_what_was_made_on_the_default_stream_of_a_green_context(green):
    """CuPy makes the primary context current as it does so."""
    from poolalgo.backends.cuda import contexts

    x, count = pa.asarray(keys(900_000)), pa.zeros((), "i8")
    pa.current_stream().synchronize()
    with contexts.current(green.handle):
        for _ in range(50):
            pa.sort(x)
            pa.transform(lambda n: n + 1, count, out=count)
        assert count.get() == 50


@pytest.mark.gpu
def test_cupys_kernels_and_their_memory_are_on_the_default_stream_of_a_green_context(green):
    x, count = pa.asarray(keys(900_000)), pa.zeros((), "i8")
    count + 0, x + x, pa.current_stream().synchronize()  # Their kernels must outlive the green context.
    with current(green):
        for _ in range(50):
            pa.sort(x)
            pa.transform(lambda n: n + 1, count, out=count)
        assert pa.to_host(count + 0) == 50
        address = (x + x).data.ptr  # Freed at once, with its work still to come.
    assert (x + x).data.ptr != address


@pytest.mark.gpu
@pytest.mark.parametrize("is_current", [False, True])
def test_a_green_context_may_be_destroyed(pool, is_current):
    x = pa.asarray(keys(100_000))
    pa.current_stream().synchronize()
    for _ in range(3):
        green = GreenContext()
        stream = None if is_current else green
        with current(green) if is_current else contextlib.nullcontext():
            graph = pa.capture(lambda: pa.sort(x), stream=stream)
            graph.replay(2, stream=stream)
            results = graph.result, pa.sort(x, stream=stream)
            events = [pa.current_stream().record() for _ in range(5000)]  # More than are spare.
            graph.close()
        green.destroy()
        assert all(event.done() for event in events)
        del events
        assert_same(pa.to_host(results), (np.sort(keys(100_000)),) * 2)
        del graph, results
        gc.collect(), pool.trim(), pool.check()
    assert pool.stats().in_use < 2 * x.nbytes


@pytest.mark.gpu
def test_pytorchs_green_context_from_the_first_call_on():
    code = """
        import torch, poolalgo as pa, poolalgo.torch as pt
        from cuda.bindings import driver as cu
        from torch.cuda.green_contexts import GreenContext

        x = torch.randint(1 << 30, (500_000,), device="cuda")
        expected, green = x.sort().values, GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
        context = int(cu.cuCtxGetCurrent()[1])
        for n in (500_000, 100_000):
            assert pt.sort(x[:n]).equal(x[:n].sort().values)
            assert (pa.to_host(pa.sort(x[:n])) == x[:n].sort().values.cpu().numpy()).all()
        assert int(cu.cuCtxGetCurrent()[1]) == context
        green.pop_context()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=green.Stream()):
            result = pt.sort(x)
        graph.replay()
        assert result.equal(expected) and pt.sort(x).equal(expected)
    """
    run_python(code)


@pytest.mark.gpu
def test_the_primary_context_has_the_whole_gpu(pool):
    backend = devices.backend_for(None)
    assert backend.default_stream.context.resident_blocks == backend.multiprocessors
