"""The scripts in docs/examples that use poolalgo.torch, against plain PyTorch."""

import pytest
import torch

import poolalgo.torch as pt
from tests.test_examples import example
from tests.torch.support import DEVICE, busy, tensor


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64).to(DEVICE).requires_grad_() for shape in shapes
    ]


def assert_same_with_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)))


def expert_by_expert(x, router, experts, k, room):
    scores, chosen = (x @ router).topk(k)
    result = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        tokens, choice = (chosen == number).nonzero()[:room].T
        result[tokens] += (x[tokens] @ expert).tanh() * scores.softmax(-1)[tokens, choice, None]
    return result


@pytest.mark.parametrize("room", [30, 300])
def test_expert_routing(room):
    script, inputs = example("expert_routing"), normal((300, 8), (8, 16), (16, 8, 8))
    for layer in (script.layer, torch.compile(script.layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        assert_same_with_gradients(layer(*inputs, 2, room), expert_by_expert(*inputs, 2, room), inputs)


@pytest.mark.gpu
@torch.no_grad()
def test_expert_routing_in_a_graph():
    first, second, *model = normal((3000, 8), (3000, 8), (8, 16), (16, 8, 8))
    step = example("expert_routing").captured(torch.zeros_like(first), *model, 4, 700)
    for x in (first, second):
        torch.testing.assert_close(step(x), expert_by_expert(x, *model, 4, 700))


def test_token_sampling():
    (logits,), random, draws = normal((2, 500)), pt.Random(3, device=DEVICE), 4000
    logits, p = (3 * logits).detach().float(), tensor([0.6, 0.95])
    best, tokens = logits.topk(20)
    chances = (best / 0.8).softmax(-1)
    chances *= chances.cumsum(-1) - chances < p[:, None]
    expected = torch.zeros_like(logits).scatter(1, tokens, chances / chances.sum(-1, keepdim=True)) * draws

    next_tokens, arguments = (
        example("token_sampling").next_tokens,
        (logits.repeat(draws, 1), random, 20, p.repeat(draws)),
    )
    next_tokens(*arguments, 0.8)
    with busy():
        drawn = next_tokens(*arguments, 0.8)
    found = torch.stack([row.bincount(minlength=500) for row in drawn.view(draws, 2).T])
    assert ((found - expected).abs() <= 5 * expected.sqrt()).all() and (expected > 0).sum(1).tolist() != [20, 20]


def test_duplicate_edges():
    edges = torch.randint(12, (2, 400), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    inputs = features, weight = normal((400, 5), (5, 3))
    distinct, inverse, counts = edges.unique(dim=1, return_inverse=True, return_counts=True)
    merged = features.new_zeros(len(counts), 5).index_add(0, inverse, features) / counts[:, None]
    expected = features.new_zeros(12, 3).index_add(0, distinct[1], (merged @ weight).relu())
    assert_same_with_gradients(example("duplicate_edges").layer(*edges, *inputs, 12), expected, inputs)
