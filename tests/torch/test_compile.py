"""The operators, and what PyTorch's compiler and tracers make of them."""

import functools
import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import poolalgo as pa
import poolalgo.torch as pt
from poolalgo.torch import unofficial
from poolalgo.torch.operators import operators
from tests.algorithms.shared import each, leaves
from tests.torch.support import CASES, DEVICE, Dispatched, call_of, host, tensor, vector
from tests.torch.test_gradients import CALLS, inputs_of


def without_nan(x):
    """To opcheck, no NaN equals another."""
    return x.detach().nan_to_num(0, 1, -1).requires_grad_(x.requires_grad) if x.is_floating_point() else x


@functools.cache
def examples():
    """For each operator that a call reaches, the arguments of such calls: the first, and the first with a gradient."""
    found = {}
    with Dispatched() as mode:
        for case in CASES:
            function, args, options = call_of(case, case.arguments(20), as_vectors=True)
            function(*args, **options | {"out": function(*args, **options)})
        random, x = pt.Random(1, device=DEVICE), tensor([1.0, 2.0])
        random.uniform(size=3), random.normal(x), random.exponential(), random.integers(9, size=(2, 2))
        # opcheck adds up an operator's results in the dtype of the first, so that must be a float.
        pt.reduce_by_key(x, *inputs_of([2])), pt.group_reduce(x, *inputs_of([2]))
        for call, *shapes in CALLS.values():
            call(*inputs_of(shapes))
    for operator, args in mode.calls:
        calls = found.setdefault(operator.name().removeprefix("poolalgo::"), [])
        if len(calls) < 1 + any(x.requires_grad for x in args[0]):
            calls.append(([without_nan(x) for x in args[0]], *args[1:]))
    return found


NAMES = [op._name for each in operators.values() for op in (each.writing, each.returning) if op]
NAMES.remove("scatter_sum_out")


@pytest.mark.xdist_group("opcheck")
@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    for args in examples()[name]:
        assert set(torch.library.opcheck(getattr(torch.ops.poolalgo, name).default, args).values()) == {"SUCCESS"}


def route(scores, k):
    weights, experts = pt.top_k(scores, k)
    _, tokens = pt.sort_by_key(experts.flatten(), torch.arange(experts.numel(), device=scores.device) // k, bits=8)
    large = pt.select(weights.flatten(), weights.flatten() > 0.5)
    return tokens, pt.bincount(experts.flatten(), scores.shape[1]), pt.sort(large), pt.reduce(large) * 2


def route_in_pytorch(scores, k):
    weights, experts = scores.topk(k)
    large = weights[weights > 0.5]
    counts = experts.flatten().bincount(minlength=scores.shape[1])
    return experts.flatten().argsort(stable=True) // k, counts, large.sort().values, large.sum() * 2


def scores_of(tokens, experts=16):
    return torch.randn(tokens, experts, generator=torch.Generator().manual_seed(tokens)).to(DEVICE)


def trimmed(x):
    return each(lambda part: part.trim() if isinstance(part, pt.Vector) else part, x)


def test_one_graph_serves_all_shapes():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(route, backend=counter, fullgraph=True, dynamic=True)
    for tokens, experts, k in [(50, 16, 3), (7, 20, 4), (5000, 9, 2)]:
        scores = scores_of(tokens, experts)
        torch.testing.assert_close(trimmed(compiled(scores, k)), route_in_pytorch(scores, k))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_forward_and_backward(mode, dynamic):
    if mode != "default" and DEVICE == "cpu":
        pytest.skip("without CUDA graphs it is the default mode")
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(route, mode=mode, fullgraph=True, dynamic=dynamic)
    for tokens in (50, 50, 50, 50, *(60, 60, 60) * dynamic):
        scores = (scores_of(tokens) + torch.rand((), device=DEVICE)).requires_grad_()
        found, expected = compiled(scores, 3), route_in_pytorch(scores, 3)
        torch.testing.assert_close(trimmed(found), expected)
        torch.testing.assert_close(torch.autograd.grad(found[3], scores), torch.autograd.grad(expected[3], scores))
        del found
    assert DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_with_draws_writes_and_vectors_as_arguments():
    def step(random, weights, waiting, p):
        chosen = pt.sample(weights * pt.top_p(weights, p), random, 4)
        tally = pt.scatter(1, chosen, out=torch.zeros(4, dtype=torch.int32, device=DEVICE), op="sum")
        return tally, pt.scan(waiting, init=5), random.normal(size=2, dtype="f4")

    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=True)
    ours, eager = pt.Random(5, device=DEVICE), pt.Random(5, device=DEVICE)
    for count in range(5):
        arguments = tensor([1.0, 5.0, 4.0, 3.0]), vector(tensor([1, 2, 3, 4, 5]), count), 0.8
        torch.testing.assert_close(trimmed(compiled(ours, *arguments)), trimmed(step(eager, *arguments)))
    assert ours.state.tolist() == [5, 10]
    assert DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_out_in_a_compiled_function():
    def step(x, kept):
        pt.sort(x, out=x)
        pt.put_along_axis(x, tensor([0]), 9)
        pt.select(kept, kept[0].data > 1, out=kept)
        return pt.top_k(x * 2, 2, out=(None, kept[1].data[-2:]))[0]

    x, kept = tensor([3, 1, 2]), vector((tensor([1, 2, 3, 4, 0]), tensor([5, 6, 7, 8, 0])), 3)
    assert torch.compile(step, backend="aot_eager", fullgraph=True)(x, kept).tolist() == [18, 6]
    assert x.tolist() == [9, 2, 3] and kept.data[1][-2:].tolist() == [0, 2]
    assert [column.tolist() for column in kept.trim()] == [[2, 3], [6, 7]]


def test_a_function_breaks_the_graph_once(caplog):
    def step(x):
        kept = pt.select(x * 2, lambda x: x > 2)
        return pt.reduce(kept) + x[0]

    x = tensor([1.0, 2.0, 3.0], requires_grad=True)
    explained = torch._dynamo.explain(step)(x)
    assert (explained.graph_count, explained.graph_break_count) == (2, 1)
    total = torch.compile(step, backend="aot_eager")(x)
    assert total == 11 and torch.autograd.grad(total, x)[0].tolist() == [1, 2, 2]

    logging.getLogger("torch._dynamo").addHandler(caplog.handler)
    try:
        for n in range(12):  # More than PyTorch compiles for one piece of code.
            other = eval(f"lambda x: pt.reduce(pt.mapped(lambda x: x + {n}, pt.transform(lambda x: x * {n}, x))) + 1")
            assert torch.compile(other, backend="eager")(x.detach()) == 9 * n + 1
    finally:
        logging.getLogger("torch._dynamo").removeHandler(caplog.handler)
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_the_functions_themselves_can_be_compiled():
    x = tensor([3.0, 1.0, 2.0])
    for function in (pt.sort, pt.argsort, pt.reduce, pt.scan, pt.argmax, pt.argmin, pt.nonzero, pt.unique) * 2:
        found = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
        assert host(found).tolist() == host(function(x)).tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_record_a_call_or_refuse_it():
    class Model(torch.nn.Module):
        def forward(self, x):
            return pt.scan(pt.select(x, x > 0)).padded(0)

    first, second = tensor([1.0, -1.0, 2.0]), tensor([-1.0, 5.0, 3.0])
    for traced in (make_fx(Model())(first), torch.export.export(Model(), (first,)).module()):
        assert traced(second).tolist() == [5, 8, 0]
    with pytest.raises(pa.StateError, match="cannot be exported or traced"):
        make_fx(lambda x: pt.transform(lambda x: x + 1, x))(first)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(pa.StateError, match="cannot be exported"):
        pt.select(first, lambda x: x > 0)
    with pytest.raises(pa.StateError, match="torch.jit.trace"):
        torch.jit.trace(Model(), first)
    assert [x.shape for x in leaves(pt.top_k(torch.empty(7, 9, device="meta"), 2))] == [(7, 2)] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_we_use_without_a_promise():
    seen = []

    def look(x):
        seen.append((unofficial.is_plain_eager(), unofficial.is_in_transform()))
        return x + 1

    look(x := tensor([1.0]))
    with Dispatched():
        look(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    torch.jit.trace(look, x, check_trace=False)
    torch.vmap(look)(x)
    assert seen == [(True, False), (False, False), (False, False), (False, False), (False, True)]
    if DEVICE == "cuda":
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert unofficial.stream_handle(0) == stream.cuda_stream
