"""Tensors as people have them, Vectors of them, functions, and random numbers."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch

import poolalgo as pa
import poolalgo.torch as pt
from poolalgo import context
from tests.support import assert_same, run_python
from tests.torch.support import DEVICE, Dispatched, busy, host, tensor, vector


def test_an_eager_call_skips_the_dispatcher():
    x = tensor([3.0, 1.0], requires_grad=True)

    def operators_of(mode):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, mode:
            pt.sort(x.detach()), pt.argsort(x)
        return {event.name for event in profile.events() if event.name.startswith("poolalgo::")}

    assert operators_of(torch.enable_grad()) == set()
    assert operators_of(Dispatched()) == {"poolalgo::sort", "poolalgo::argsort"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.bool], ids=str)
def test_dtypes_are_pytorchs(dtype):
    x = (tensor(np.random.default_rng(0).normal(size=(5, 300))) * 20).round().to(dtype)
    assert torch.equal(pt.sort(x), x.sort().values)
    assert torch.equal(pt.top_k(x, 7, dtype=torch.int32)[1], x.argsort(descending=True, stable=True)[:, :7].int())
    assert torch.equal(pt.reduce(x, dtype=torch.float64), x.double().sum(1))
    assert pt.mapped(lambda x: (x, x.astype(torch.int32)), x).dtype == (dtype, torch.int32)
    assert [column.dtype for column in pt.select((x[0], x[1].float()), x[2])] == [dtype, torch.float32]


def test_what_is_only_moved():
    for dtype in (torch.complex64, torch.float8_e4m3fn):
        assert pt.gather(tensor([1.0, 2.0]).to(dtype), tensor([1, 1, 0])).cpu().tolist() == [2, 2, 1]


def test_views():
    x = tensor(np.random.default_rng(0).permutation(120).reshape(4, 5, 6))
    for view in (x.permute(2, 0, 1), x[1:, ::2, 1:], x[0, 0].expand(3, 6), x.flatten().unfold(0, 7, 2), x.diagonal()):
        assert torch.equal(pt.sort(view), view.sort().values) and torch.equal(pt.scan(view, axis=0), view.cumsum(0))
    expected = x.clone()
    expected[:, 1] = x[:, 1].sort(0).values
    pt.sort(x[:, 1], axis=0, out=x[:, 1])
    assert torch.equal(x, expected)
    assert pt.sort(torch.nn.Parameter(tensor([2.0, 1.0]), requires_grad=False), stream=None).tolist() == [1, 2]


def test_autocast():
    x, keys = torch.full((2, 100), 1000, dtype=torch.float16, device=DEVICE, requires_grad=True), tensor([4, 4])

    def totals(x):
        with torch.autocast(DEVICE, torch.float16):
            means = pt.group_reduce(keys, x, "mean")[1].padded(0)[0]
            return pt.reduce(x), pt.scan(x)[:, -1], means[:2], pt.reduce(x.detach(), "max"), pt.sort(x)[:, 0]

    expected = [(torch.float32, 1e5)] * 2 + [(torch.float32, 1000)] + [(torch.float16, 1000)] * 2
    for run in (totals, torch.compile(totals, backend="aot_eager", fullgraph=True)):
        found = run(x)
        assert [(y.dtype, y[0].item()) for y in found] == expected
        assert torch.equal(*torch.autograd.grad(found[0].sum(), x), torch.ones_like(x))
    with torch.autocast(DEVICE, torch.float16), torch.no_grad():
        assert pt.reduce(pt.mapped(lambda x: (x, x > 0), x[0])) == (1e5, 100)
        assert pt.reduce(x, dtype=torch.float16).isinf().all()


def test_inference_mode():
    with torch.inference_mode():
        x, random = tensor([3, 1, 2]), pt.Random(0, device=DEVICE)
        kept = pt.select(pt.sort(x, out=x), x > 1)
        saved = random.state.clone()
        first = random.uniform(size=3)
    random.state = saved
    assert kept.trim().tolist() == [2, 3] and torch.equal(random.uniform(size=3), first)


def test_a_vector():
    x, rows = tensor([5.0, -1.0, 7.0]), tensor([[1, 2], [3, 4], [5, 6]])
    kept = pt.select((x, rows), x > 0)
    first, second = kept
    assert (kept.capacity, kept.dtype, kept.count.shape, kept.count.item()) == (3, (x.dtype, rows.dtype), (), 2)
    assert [y.tolist() for y in kept.padded((0.5, -1))] == [[5, 7, 0.5], [[1, 2], [5, 6], [-1, -1]]]
    assert first.trim().data_ptr() == first.data.data_ptr() and kept[-1].trim().tolist() == [[1, 2], [5, 6]]
    assert pt.reduce(pt.Vector.wrap(second.data * 2, kept.count), axis=None) == 28
    assert [vector(x, count).trim().tolist() for count in (-1, 0, [[2]])] == [[], [], [5, -1]]
    first.padded(0)
    with busy():
        first.padded(0)
    for again in (pickle.loads(pickle.dumps(kept)), copy.deepcopy(kept)):
        assert_same(host(again), host(kept))
    assert "capacity 3" in repr(kept)
    for use in (len, bool, list, np.asarray, torch.from_dlpack, lambda v: v[0]):
        with pytest.raises(pa.ArgumentTypeError, match="trim"):
            use(first)
    with pytest.raises(pa.ArgumentError, match="only some columns"):
        pt.select(x, x > 0, out=first)


def test_functions_with_tables_scalars_and_loops():
    table, scale, x = tensor([0.0, 1.0, 4.0, 9.0]), tensor(10.0), tensor([0.5, 5.0, 2.0])

    def below(x):
        return pa.for_range(0, pt.searchsorted(table, x), lambda j, total: total + scale * pt.gather(table, j), x * 0)

    assert pt.transform(below, x).tolist() == [0, 50, 10]
    assert pt.reduce(pt.mapped(below, vector(x, 2))) == 50
    assert (pt.searchsorted(table, 4.0, side="right"), pt.kth_value(x, tensor(1))) == (3, 2)
    with Dispatched():
        assert (pt.searchsorted(table, 4), pt.histogram(x, 2, range=[0, np.float32(6)]).tolist()) == (2, [2, 1])
    assert not context.pools


def test_random_gives_the_numbers_of_the_main_namespace():
    def draws(module, random, weights):
        return (
            random.uniform(size=(2, 3)),
            random.integers(2**64, size=5, dtype="u8"),
            random.uniform(weights, 9.0, dtype=np.float32),
            module.transform(lambda x: x + random.integers(10), weights),
            module.sample(weights, random, 6),
            random.uniform(),
            random.state,
        )

    weights = np.array([1, 0, 3, 2], "f4")
    expected = pa.to_host(draws(pa, pa.Random(2**63 + 7), pa.asarray(weights)))
    for mode in (torch.no_grad(), Dispatched()):
        random = pt.Random(2**63 + 7, device=DEVICE)
        with mode:
            found = draws(pt, random, tensor(weights))
        assert_same(host(found), expected)
    torch.save(random, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(again.normal(size=4), random.normal(out=torch.empty(4, dtype=torch.float64, device=DEVICE)))
    assert pt.Random(0).state.device.type == ("cuda" if torch.cuda.is_available() else "cpu")


def _freed():
    x = torch.ones(4, device=DEVICE)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pt.sort([2, 1]), "takes tensors"),
        (lambda x: pt.sort(np.ones(2)), "takes tensors"),
        (lambda x: pt.sort(pa.Vector(2, "f4")), "takes tensors"),
        (lambda x: pt.sample(x, pa.Random(0)), "takes tensors"),
        (lambda x: pt.sort(x.to_sparse()), "sparse"),
        (lambda x: pt.gather((x * 1j).conj(), tensor([0])), "lazily"),
        (lambda x: pt.sort(_freed()), "freed"),
        (lambda x: pt.sort(x, stream=object()), "torch.cuda.stream"),
        (lambda x: pt.sort_by_key(x, x[:1]), "equally long"),
        (lambda x: pt.scan(x[1:], out=x[:-1]), "overlap"),
        (lambda x: pt.reduce(x, dtype="S3"), "dtype"),
        (lambda x: pt.Vector(4, torch.int32), "Vector.wrap"),
        (lambda x: pt.Vector.wrap(x, 2), "a tensor as the count"),
        (lambda x: pt.Vector.wrap(x, tensor(2, torch.int32)), "one int64"),
        (lambda x: pt.Vector.wrap((x, x[1:]), tensor(2)), "equally long"),
        (lambda x: vector(x, 1).padded((0, 0)), "1 columns"),
        (lambda x: setattr(pt.Random(0), "state", x), "two uint64"),
    ],
)
def test_bad_input(call, message):
    x = tensor([3.0, 1.0, 2.0])
    with pytest.raises(pa.PoolalgoError, match=message):
        call(x)
    assert x.tolist() == [3, 1, 2]


def test_threads_share_no_scratch():
    x, wrong = tensor(np.random.default_rng(0).integers(0, 50, 30_000)), []
    expected = x.bincount(), x[x > 25]

    def work():
        results = [(pt.bincount(x, 50), pt.select(x, lambda x: x > 25)) for _ in range(50)]
        wrong.extend(not (a.equal(expected[0]) and b.trim().equal(expected[1])) for a, b in results)

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert wrong == [False] * 200


def test_without_pytorch_the_error_names_the_extra():
    done = run_python("import sys; sys.modules['torch'] = None; import poolalgo.torch", check=False)
    assert 'pip install ".[torch]"' in done.stderr


@pytest.mark.gpu
def test_each_tensor_is_served_on_its_own_device():
    x = torch.tensor([3, 1, 2])
    assert pt.sort(x).device == x.device and pt.sort(x.cuda()).is_cuda
    with pytest.raises(pa.ArgumentError, match="values is on cuda:0, and an earlier argument on cpu"):
        pt.sort_by_key(x, x.cuda())
    with pytest.raises(pa.ArgumentError, match="is on cpu"):
        pt.sample(x.cuda(), pt.Random(0, device="cpu"))


@pytest.mark.gpu
def test_memory_is_pytorchs():
    x = torch.rand(1 << 22, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = pt.sort(x)
    assert torch.cuda.max_memory_allocated() - before >= 2 * x.nbytes
    del result
    assert torch.cuda.memory_allocated() - before <= 1 << 20 and not context.pools
    with pytest.raises(torch.OutOfMemoryError):
        pt.expand(x.long(), 1 << 40)
