"""Inside PyTorch's captures, and ours."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import poolalgo as pa
import poolalgo.torch as pt
from poolalgo.torch.devices import by_place
from tests.support import run_python
from tests.torch.support import DEVICE, tensor


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured_and_compiled_there(tmp_path):
    code = """
        import torch, poolalgo.torch as pt
        x, graph = torch.randint(100, (50_000,), device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            kept = pt.select(pt.sort(x), lambda x: x % 7 == 3)
        for _ in range(3):
            x.random_(100), graph.replay()
            assert kept.trim().equal(x[x % 7 == 3].sort().values)
    """
    run_python(code, POOLALGO_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [100, 50_000, 3_000_000])
def test_scratch_is_the_graphs_own_and_its_kernels_stay_loaded(n, monkeypatch):
    from poolalgo.backends.cuda import kernels

    x, graph, random = torch.randint(999, (n,), device="cuda"), torch.cuda.CUDAGraph(), pt.Random(1)
    with torch.cuda.graph(graph):
        keys, counts = pt.unique(x * 2, return_counts=True)
        torch.full((n,), -1, device="cuda")  # It takes the scratch's place.
        sums, noise = pt.scan(counts).padded(0) + 1, random.uniform(size=3)
    monkeypatch.setattr(kernels, "MAX_KERNELS", 0)
    monkeypatch.setattr(kernels, "_DEAD_MODULES_AT_ONCE", 1)
    by_place[x.device].plans.clear(), pt.argmax(x), gc.collect(), pt.argmin(x.short()), torch.cuda.empty_cache()
    drawn = set()
    for _ in range(3):
        others = [torch.full((1 << size,), -1, dtype=torch.int8, device="cuda") for size in range(8, 26)]
        x.random_(999), graph.replay()
        expected = (x * 2).unique(return_counts=True)
        assert keys.trim().equal(expected[0]) and sums[: len(expected[1])].equal(expected[1].cumsum(0) + 1)
        assert all((other == -1).all() for other in others)
        drawn.update(noise.tolist())
    assert len(drawn) == 9


@pytest.mark.gpu
def test_a_training_step_in_one_graph():
    keys, weight = torch.randint(9, (500,), device="cuda"), torch.randn(500, 8, device="cuda", requires_grad=True)

    def step():
        totals = pt.group_reduce(keys, pt.top_k(weight, 3)[0])[1]
        return torch.autograd.grad(totals.padded(0).square().sum(), weight)[0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream()), step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        found = step()
    for groups in (9, 3):
        keys.random_(groups), graph.replay()
        totals = torch.zeros(9, 3, device="cuda").index_add(0, keys, weight.topk(3).values)
        torch.testing.assert_close(found, *torch.autograd.grad(totals.square().sum(), weight), rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("refused", [lambda kept: kept.trim(), lambda kept: pt.Random(0)], ids=["trim", "Random"])
def test_what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(refused):
    x, graph = tensor([1, 0, 2]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = pt.select(x, x)
        with pytest.raises(pa.StateError, match="graph"):
            refused(kept)
    graph.replay()
    assert kept.trim().tolist() == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_last_array_of_a_closed_pool_may_go_during_a_capture(elsewhere):
    with pa.configure():
        arrays = [pa.zeros(1000)]
    x, graph = tensor([2, 1]), torch.cuda.CUDAGraph()
    gc.collect()

    def drop():
        arrays.clear()
        gc.collect()

    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(drop).result() if elsewhere else drop()
        ordered = pt.sort(x)
    graph.replay()
    assert ordered.tolist() == [1, 2]


@pytest.mark.gpu
def test_a_new_streams_workspace_does_not_come_from_a_private_pool():
    x, stream, private = tensor([1, 0, 2]), torch.cuda.Stream(priority=-1), torch.cuda.MemPool()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(private):
        assert pt.nonzero(x).trim().tolist() == [0, 2]
    (workspace,) = by_place[x.device].workspaces[stream.cuda_stream]
    segments = [range(each["address"], each["address"] + each["total_size"]) for each in private.snapshot()]
    assert segments and not any(workspace.address in segment for segment in segments)


def test_our_own_capture_records_it_or_refuses(pool):
    x = tensor([1, 0, 2])

    def step():
        x.copy_(pt.scan(pt.select(x, x)).padded(0) + 1)

    if DEVICE == "cpu":
        with pytest.raises(pa.StateError, match="cannot be recorded"):
            pa.capture(step)
    else:
        with pa.capture(step) as graph:
            graph.replay(times=2)
        assert x.tolist() == [3, 7, 8]
