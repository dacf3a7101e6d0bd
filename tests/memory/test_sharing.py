"""Programs that were written for CuPy's own pool, or PyTorch's, on ours."""

import pickle

import numpy as np
import pytest

import poolalgo as pa
from tests.support import run_python

MiB = 2**20


@pytest.mark.parametrize("kind", ["pool", "binned", "async"])
def test_cupys_arrays_and_larger_ones_of_ours_are_aligned_for_textures(kind):
    pool, kept = pa.configure(kind=kind, staging="1MiB"), []
    for size in (1, 700, 4000, 5000, MiB + 1) * 3:
        kept += pa.empty(256, "u1"), pa.empty(4096 + size, "u1")
        assert pa.pointer(kept[-1]) % 512 == 0
        if pool.resource:
            pool.resource.allocate(256)
            kept.append(pool.xp.empty(size, "u1"))
            assert pa.pointer(kept[-1]) % 512 == 0


@pytest.mark.gpu
def test_linear_textures_work(pool):
    from cupy.cuda import runtime, texture

    cupy, channel = pool.xp, texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    last = cupy.RawKernel(
        'extern "C" __global__ void last(cudaTextureObject_t t, int n, float* out) { *out = tex1Dfetch<float>(t, n); }',
        "last",
    )
    for x in [cupy.arange(n, dtype="f4") for n in (10, 60, 150, 300, 2_000_000) * 2]:
        linear = texture.ResourceDescriptor(runtime.cudaResourceTypeLinear, arr=x, chDesc=channel, sizeInBytes=x.nbytes)
        reader, out = texture.TextureObject(linear, texture.TextureDescriptor()), cupy.empty((), "f4")
        last((1,), (1,), (reader, np.int32(x.size - 1), out))
        assert out == x.size - 1


@pytest.mark.gpu
def test_cupys_own_error_catches_running_out():
    cupy = pa.configure("4MiB", staging="1MiB").xp
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="cannot allocate 8 MiB") as raised:
        cupy.empty(8 * MiB, "u1")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, pa.OutOfMemory) and str(copy) == str(raised.value)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["pool", "async"])
@pytest.mark.parametrize("is_warm", [False, True], ids=["a miss", "a hit"])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_cupys_capture_keeps_its_temporaries(kind, is_warm, non_blocking):
    pool = pa.configure(kind=kind, staging="1MiB")
    cupy, n = pool.xp, 10 * MiB
    stream, x = cupy.cuda.Stream(non_blocking=non_blocking), cupy.ones(n, "i4")

    def step():
        for _ in range(20):
            x[...] = (x + 2) - 1

    step()
    cupy.cuda.Device().synchronize()
    with stream:
        if is_warm:
            (x + 2) - 1
        stream.begin_capture()
        step()
        graph = stream.end_capture()
    assert pool.stats().peak <= 4 * x.nbytes
    pool.trim()
    others = [cupy.full(n, -1, "i4") for _ in range(6)]
    cupy.cuda.Device().synchronize()
    graph.launch(stream), graph.launch(stream)
    stream.synchronize()
    assert (x == 61).all() and all((other == -1).all() for other in others)


@pytest.mark.gpu
def test_a_copy_stream_may_use_record_stream():
    run_python(
        """
        import torch, poolalgo as pa
        pool = pa.configure(share=("torch",), staging="1MiB")
        side, sums = torch.cuda.Stream(), []
        batches = [torch.full((1 << 20,), batch).pin_memory() for batch in range(50)]
        for batch in batches:
            with torch.cuda.stream(side):
                x = batch.to("cuda", non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            x.record_stream(torch.cuda.current_stream())
            torch.cuda._sleep(5_000_000)
            sums.append(x.sum())
            del x
        assert [int(total) >> 20 for total in sums] == list(range(50))
        assert pool.stats().by_tag["rmm"] < 1 << 20 and pool.stats().reserved < 100 << 20
        """
    )


@pytest.mark.gpu
def test_what_pytorch_cannot_do_on_a_shared_pool_raises():
    """The manual lists these."""
    done = run_python(
        """
        import torch, poolalgo as pa
        pa.configure(share=("torch",), staging="1MiB")
        layer, x = torch.nn.Conv2d(3, 3, 3).cuda(), torch.ones(1, 3, 8, 8, device="cuda")

        def benchmark():
            torch.backends.cudnn.benchmark = True
            layer(x)

        def graph():
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                x + 1

        for use in (torch.cuda.memory_allocated, benchmark, graph):
            try:
                use()
            except (RuntimeError, MemoryError):
                print("raises", flush=True)
        """,
        check=False,
    )
    assert done.stdout.split() == ["raises"] * 3, done.stderr
