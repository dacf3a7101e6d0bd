"""Other libraries' work in a step, and the memory that a graph keeps for it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from tests.graphs.steps import add, bump, counters, is_multiple, number
from tests.support import assert_same, run_python

with_torch = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("opaque", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("by", ["another thread", "the collector"])
def test_a_graph_does_not_keep_what_others_free_meanwhile(pool, by, opaque):
    (t,), garbage = counters(1), [[pa.empty(8 << 20, "u1")]]
    if by == "the collector":
        garbage[0].append(garbage[0])

    def step():
        t.__iadd__(1) if opaque else bump(t)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(garbage.clear).result()
        gc.collect()

    graph = pa.capture(step)
    assert pool.stats().in_use < 1 << 20 and graph.run(3) == number(t) == 3


def test_temporaries_of_a_step_share_memory(pool):
    x = pa.zeros(1 << 16, "i8")

    def step(x):
        for _ in range(20):
            x = add(x, 1)
        return x

    graph = pa.capture(step, carry=x)
    assert pool.stats().in_use < 3.1 * x.nbytes and graph.run(2) == 2
    assert_same(pa.to_host(x), np.full(1 << 16, 40))


@pytest.mark.gpu
@pytest.mark.parametrize("use", ["kernel", "memcpy", "memset", "address"])
def test_a_graph_keeps_what_opaque_work_uses(pool, use):
    operands, out = [pa.arange(100)], pa.zeros(100, "i8")
    kernel = pa.Kernel("__global__ void k(const long* a, long* b) { b[threadIdx.x] = a[threadIdx.x]; }", "k")
    step = {
        "kernel": lambda x: pool.xp.add(x, 0, out=out),
        "memcpy": lambda x: out.data.copy_from_device_async(x.data, x.nbytes),
        "memset": lambda x: (pa.copy(pa.arange(100), out=out), x.data.memset_async(1, x.nbytes)),
        "address": lambda x: kernel(1, 100, (pa.pointer(x), out)),
    }[use]
    graph = pa.capture(lambda: [step(operands.pop())].clear())
    others = [pa.zeros(100, "i8") for _ in range(4)]
    graph.replay()
    assert_same(pa.to_host((out, *others)), (np.arange(100), *[np.zeros(100, "i8")] * 4))


@pytest.mark.gpu
def test_a_vector_cannot_move_while_cupys_recorded_work_uses_its_data(pool):
    v = pa.Vector(10, "i4")
    with pa.capture(lambda: v.data[3:] * 2), pytest.raises(pa.StateError, match="a graph uses"):
        v.reserve(100)


@pytest.mark.gpu
@pytest.mark.parametrize(("cache_size", "is_warm", "n"), [(16, True, 10007), (16, False, 1 << 14), (0, False, 1 << 14)])
def test_a_graph_keeps_its_fft_plans(pool, cache_size, is_warm, n):
    cupy, data, (t,) = pool.xp, np.random.default_rng(0).random(n) + 0j, counters(1)
    x, out, cache = pa.asarray(data), pa.zeros(len(data), "c16"), cupy.fft.config.get_plan_cache()
    cache.clear()
    cache.set_size(cache_size)
    try:
        if is_warm:
            cupy.fft.fft(x)
        graph = pa.capture(lambda: pa.cond(is_multiple(t, 2), lambda: cupy.copyto(out, cupy.fft.fft(x))))
        assert (cache.get_size(), cache.get_curr_size()) == (cache_size, min(cache_size, 1))
        for size in range(1, 18):
            cupy.fft.fft(x[: size << 8])
        gc.collect()
        graph.replay(2)
        np.testing.assert_allclose(pa.to_host(out), np.fft.fft(data), atol=1e-8)
    finally:
        cache.clear()
        cache.set_size(16)


TRAINING = """
    import copy, gc, sys, torch, poolalgo as pa
    pool = pa.configure(share=sys.argv[1:], staging="1MiB")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).cuda()
    twin, x = copy.deepcopy(model), torch.randn(64, 16, device="cuda")

    def trainer(model):
        losses, t = pa.Vector(30, "f4"), pa.zeros((), "i8")

        def learn():
            loss = (model(x) - x[:, :1]).square().mean()
            with torch.no_grad():
                for p, gradient in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):
                    p -= 0.1 * gradient
            losses.append(loss)

        def step():
            pa.cond(pa.transform(lambda t: t % 3 != 0, t), learn)
            pa.transform(lambda t: t + 1, t, out=t)

        return step, losses

    (step, losses), (eager, expected) = trainer(model), trainer(twin)
    graph = pa.capture(step)
    assert len(pa.to_host(losses)) == 0 and torch.equal(model[0].weight, twin[0].weight)
    gc.collect()
    torch.cuda.empty_cache()
    noise = [torch.full((n,), 7.0, device="cuda") for n in (1, 64, 512, 2048) * 20]
    assert graph.run(30) == 30
    for _ in range(30):
        eager()
    losses, expected = pa.to_host((losses, expected))
    assert len(losses) == 20 and losses[-1] < losses[0] / 2 and abs(losses - expected).max() < 1e-5
    assert all(bool((each == 7).all()) for each in noise)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("share", ["cupy", "torch"])
def test_a_loop_may_train_a_model(share):
    run_python(TRAINING, share)


@pytest.mark.gpu
def test_pytorch_may_start_inside_the_step():
    run_python(
        """
        import torch, poolalgo as pa
        x = pa.zeros(3, "i8")
        graph = pa.capture(lambda: pa.copy(torch.ones(3, dtype=torch.int64, device="cuda") * 2, out=x))
        assert pa.to_host(x).tolist() == [0, 0, 0] and graph.run(1) and pa.to_host(x).tolist() == [2, 2, 2]
        """
    )


@pytest.mark.gpu
@with_torch
def test_tensors_are_carried_and_a_flag_may_be_one_that_the_step_makes(pool):
    import torch

    x, matrix, s = torch.ones(2, 1, device="cuda"), torch.tensor([[1.0, 1.0], [1.0, 0.0]], device="cuda"), {}

    def step(x):
        x = matrix @ x
        s["small"] = x.max() < 100
        return x

    graph = pa.capture(step, carry=x)
    assert graph.run(50, while_nonzero=s["small"]) == 10 and x.flatten().tolist() == [144, 89]


@pytest.mark.gpu
@with_torch
def test_an_assignment_of_a_tensor_is_refused(pool):
    import torch

    s = {"x": torch.ones(3, device="cuda")}
    with pytest.raises(pa.StateError, match=r"s\['x'\].*carry="):
        pa.capture(lambda: s.update(x=s["x"] * 2)).replay(2)


@pytest.mark.gpu
@with_torch
def test_a_closed_graph_gives_pytorch_its_memory_back(pool):
    import torch

    x = torch.ones(1 << 24, device="cuda")

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved()
    with pa.capture(lambda: x.add_(x * 2) is None) as graph:
        assert reserved() - before >= x.nbytes and graph.run(2) == 2
    assert reserved() == before and x[-1].item() == 9


@pytest.mark.gpu
@with_torch
@pytest.mark.parametrize("use", [lambda x: x.item(), lambda x: x.normal_()])
def test_what_pytorch_cannot_record_is_refused(use):
    import torch

    x = torch.ones(1, device="cuda")
    with pytest.raises(pa.StateError, match="a graph cannot hold"):
        pa.capture(use, x)
    assert (x + 1).item() == 2 and torch.randn(3, device="cuda").shape == (3,)


@pytest.mark.gpu
@with_torch
def test_a_call_inside_pytorchs_capture_is_refused(pool):
    import torch

    (t,), x = counters(1), torch.zeros(1, device="cuda")
    loop, theirs = pa.capture(bump, t), torch.cuda.CUDAGraph()
    with torch.cuda.graph(theirs):
        x += 1
        for call in (loop.replay, lambda: bump(t), lambda: pa.capture(bump, t)):
            with pytest.raises(pa.StateError, match="PyTorch is capturing"):
                call()
    theirs.replay()
    assert (x.item(), number(t)) == (1, 0)


@pytest.mark.gpu
@with_torch
@pytest.mark.parametrize("step", [lambda x: pa.reduce(x), lambda x: x.sum()])
def test_a_graph_follows_the_stream_on_which_pytorch_made_its_tensors(pool, step):
    import torch

    x, ours = torch.zeros(100, device="cuda"), pa.Stream()
    pa.capture(step, x).run(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        x += 1
        graph = pa.capture(step, x, stream=ours)
    graph.replay(stream=ours)
    ours.synchronize()
    assert float(graph.result) == 100
