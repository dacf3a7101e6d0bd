"""Gradients, against finite differences and against PyTorch's own."""

import numpy as np
import pytest
import torch

import poolalgo as pa
import poolalgo.torch as pt
from tests.algorithms.shared import each, leaves
from tests.torch.support import DEVICE, Dispatched, busy, tensor, vector

KEYS = torch.tensor([3, 1, 3, 3, 0, 1, 1, 7, 0])
MASK = torch.tensor([1, 0, 1, 1, 0, 0, 1, 0, 1], dtype=torch.bool)
PICKS = torch.tensor([8, 0, 3, 3, 5, 0])
OFFSETS = torch.tensor([1, 3, 3, 7])
COUNT, FEW = torch.tensor(7), torch.tensor(3)
ALONG = torch.tensor(np.random.default_rng(0).integers(-4, 4, (9, 2)))


def some(x, count=COUNT):
    return pt.Vector.wrap(x, count)


def added(values, indices, base, wrap=lambda x: x):
    return pt.scatter(values, indices, out=wrap(base.clone()), op="sum")


ROW, ROWS, BLOCK = (9,), (9, 4), (9, 3, 2)
CALLS = {
    "sort": (lambda x: pt.sort(x, descending=True), ROW),
    "sort-axis-0": (lambda x: pt.sort(x, axis=0), BLOCK),
    "sort-flat-vector": (lambda x: pt.sort(some(x), axis=None), ROWS),
    "sort-segments": (lambda x: pt.sort(x, segments=OFFSETS), ROW),
    "sort-two-keys": (lambda x: pt.sort((KEYS, x)), ROW),
    "sort_by_key": (pt.sort_by_key, ROW, ROWS),
    "sort_by_key-itself": (lambda x: pt.sort_by_key(x, (x, KEYS)), ROW),
    "sort_by_key-rows": (lambda k, x: pt.sort_by_key(k, x, axis=1), BLOCK, BLOCK),
    "sort_by_key-longer-keys": (lambda k, x: pt.sort_by_key(k, some(x)), (12,), ROW),
    "sort_by_key-longer-values": (lambda x: pt.sort_by_key(some(KEYS), x, bits=3), (12, 2)),
    "top_k": (lambda x: pt.top_k(x, 3), ROWS),
    "top_k-axis-0": (lambda x: pt.top_k(some(x), 8, axis=0, largest=False), ROWS),
    "top_k-vector-of-rows": (lambda x: pt.top_k(some(x), 2, dtype=torch.int16), ROWS),
    "top_k-flat": (lambda x: pt.top_k(x, 5, axis=None), BLOCK),
    "kth_value": (lambda x: pt.kth_value(some(x), FEW), ROW),
    "kth_value-rows": (lambda x: pt.kth_value(some(x), 1), BLOCK),
    "kth_value-two-keys": (lambda x: pt.kth_value((KEYS, x), 4), ROW),
    "select": (lambda x, y: pt.select((x, KEYS, y), MASK), ROW, ROWS),
    "select-vector": (lambda x: pt.select(some(x), MASK), BLOCK),
    "select-by-a-vector": (lambda x: pt.select(x, some(MASK)), (12,)),
    "select-itself": (lambda x: pt.select(x, x), ROW),
    "partition": (lambda x: pt.partition(some(x), MASK), ROWS),
    "gather": (lambda x, y: pt.gather((x, y), PICKS), ROW, BLOCK),
    "gather-2d-vector": (lambda x: pt.gather(x, some(PICKS.reshape(3, 2), FEW - 1)), ROWS),
    "take_along_axis": (lambda x: pt.take_along_axis(x, ALONG), ROWS),
    "take_along_axis-0-vector": (lambda x: pt.take_along_axis(some(x), ALONG[:, :1], 0), ROWS),
    "take_along_axis-broadcast": (lambda x: pt.take_along_axis(x, ALONG), (1, 4)),
    "take_along_axis-flat": (lambda x: pt.take_along_axis(x, PICKS, None), ROWS),
    "scatter": (lambda x, base: added(x, PICKS, base), (6, 4), ROWS),
    "scatter-vectors": (lambda x, base: added(x, some(KEYS), base, lambda x: some(x, COUNT + 1)), (12,), ROW),
    "scatter-scalar": (lambda x, base: added(x, some(PICKS, FEW), base), (), ROWS),
    "scatter-number": (lambda base: added(2.5, PICKS, base), ROW),
    "reduce": (pt.reduce, ROWS),
    "reduce-vector": (lambda x, y: pt.reduce((some(x), y), init=2.0), ROW, (12,)),
    "reduce-axes": (lambda x: pt.reduce(some(x), axis=(0, -1)), BLOCK),
    "reduce-vector-of-rows": (lambda x: pt.reduce(some(x), axis=1), BLOCK),
    "reduce-flat": (lambda x: pt.reduce(x, axis=None), BLOCK),
    "reduce-segments": (lambda x: pt.reduce(x, segments=OFFSETS), ROWS),
    "reduce-some-segments": (lambda x: pt.reduce(some(x), segments=some(OFFSETS, FEW)), ROW),
    "scan": (pt.scan, ROWS),
    "scan-axis-0-vector": (lambda x: pt.scan(some(x), axis=0, exclusive=True), BLOCK),
    "scan-flat-vector": (lambda x: pt.scan(some(x), axis=None, init=1.0), ROWS),
    "scan-segments": (lambda x: pt.scan(x, segments=OFFSETS, exclusive=True), ROW),
    "scan-some-segments": (lambda x: pt.scan(some(x), segments=some(OFFSETS, FEW)), ROW),
    "scan_by_key": (lambda x: pt.scan_by_key(some(KEYS), x, exclusive=True), ROWS),
    "reduce_by_key": (lambda x: pt.reduce_by_key(KEYS, x), ROWS),
    "reduce_by_key-vector": (lambda x: pt.reduce_by_key((KEYS, MASK), some(x)), (8,)),
    "group_reduce": (lambda x, y: pt.group_reduce(KEYS, (x, y)), ROW, ROW),
    "group_reduce-mean": (lambda x: pt.group_reduce((KEYS, MASK), some(x), "mean"), (8, 3)),
    "group_reduce-nine-keys": (lambda x: pt.group_reduce((KEYS,) * 9, x, "mean"), ROW),
    "chain": (lambda x: pt.reduce(pt.scan(pt.sort(pt.select(x, MASK)))), ROW),
}
WITH_FUNCTIONS = {
    "select-function": (lambda x, y: pt.select((x, y), lambda x, y: x > 0), ROW, ROWS),
    "partition-mapped": (lambda x: pt.partition(some(x), pt.mapped(lambda x: np.maximum(x, 0), x)), ROW),
    "gather-mapped": (lambda x: pt.gather(x, pt.mapped(lambda i: 8 - i, PICKS)), ROWS),
    "group_reduce-mapped-keys": (lambda x: pt.group_reduce(pt.mapped(lambda x: x > 0, x), x, "mean"), ROW),
}


def floats_of(call):
    def run(*inputs):
        results = leaves(each(lambda x: x.padded(0) if isinstance(x, pt.Vector) else x, call(*inputs)))
        return tuple(x for x in results if x.is_floating_point())

    return run


def inputs_of(shapes, dtype=torch.float64):
    for x in (KEYS, MASK, PICKS, OFFSETS, COUNT, FEW, ALONG):  # Not at import, which would start CUDA in every worker.
        x.data = x.data.to(DEVICE)
    rng = np.random.default_rng(1)
    return [tensor(rng.normal(size=shape), dtype, requires_grad=True) for shape in shapes]


def gradients(run, inputs):
    results = [x for x in run(*inputs) if x.requires_grad]
    weights = [torch.arange(x.numel(), device=DEVICE).reshape(x.shape).to(x.dtype) % 7 + 1 for x in results]
    return torch.autograd.grad(results, inputs, weights)


@pytest.mark.parametrize("name", CALLS | WITH_FUNCTIONS)
def test_gradcheck(name):
    call, *shapes = (CALLS | WITH_FUNCTIONS)[name]
    assert torch.autograd.gradcheck(floats_of(call), inputs_of(shapes), nondet_tol=1e-12)
    with Dispatched():  # The operator's own formula.
        assert torch.autograd.gradcheck(floats_of(call), inputs_of(shapes), nondet_tol=1e-12, fast_mode=True)
    assert torch.autograd.gradgradcheck(floats_of(call), inputs_of(shapes), nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_compiled_gradients_are_the_eager_ones(name):
    call, *shapes = CALLS[name]
    compiled = torch.compile(floats_of(call), backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(gradients(compiled, inputs_of(shapes)), gradients(floats_of(call), inputs_of(shapes)))


@pytest.mark.parametrize("name", CALLS | WITH_FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_floats_and_no_wait(name, dtype):
    call, *shapes = (CALLS | WITH_FUNCTIONS)[name]
    inputs = inputs_of(shapes, dtype)
    expected = gradients(floats_of(call), [x.detach().double().requires_grad_() for x in inputs])
    gradients(floats_of(call), inputs)
    with busy():
        found = gradients(floats_of(call), inputs)
    torch.testing.assert_close(found, tuple(x.to(dtype) for x in expected))


def test_ties_and_nans_go_where_a_stable_sort_puts_them():
    x = tensor([2.0, np.nan, 2.0, -0.0, 0.0, np.nan], requires_grad=True)
    for ours, theirs in [
        (lambda x: (pt.sort(x),), lambda x: x.sort(stable=True)[:1]),
        (lambda x: pt.top_k(x, 3)[:1], lambda x: (x[[1, 5, 0]],)),
        (lambda x: (pt.kth_value(x, 4),), lambda x: (x[1],)),
    ]:
        assert torch.equal(*gradients(ours, [x]), *gradients(theirs, [x]))


def test_what_lies_past_the_count_spoils_no_gradient():
    x, weight = inputs_of([ROWS, (4, 2)])
    for _ in range(3):
        torch.full(ROWS, np.nan, dtype=torch.float64, device=DEVICE)  # For the allocator to hand out again.
        kept = pt.select(x, MASK)
        found = torch.autograd.grad(pt.reduce(pt.Vector.wrap(kept.data @ weight, kept.count), axis=None), [x, weight])
        torch.testing.assert_close(found, torch.autograd.grad((x[MASK] @ weight).sum(), [x, weight]))


def test_values_are_not_kept_for_backward():
    (x,) = inputs_of([ROWS])
    y = x * 2
    totals = pt.group_reduce(KEYS, y)[1]
    y.zero_()
    assert torch.autograd.grad(totals.padded(0).sum(), x)[0].tolist() == [[2] * 4] * 9


REFUSED = {
    "transform": lambda x: pt.transform(lambda x: 2 * x, x),
    "a look-up": lambda x: pt.transform(lambda i: pt.gather(x, i), PICKS),
    "a closed-over scalar": lambda x: pt.transform(lambda i, y=x[0]: i * y, PICKS),
    "mapped": lambda x: pt.reduce(pt.mapped(lambda x: 2 * x, x)),
    "max": lambda x: pt.reduce(x, "max"),
    "a function": lambda x: pt.scan(x, lambda a, b: a + b, init=0),
    "init": lambda x: pt.reduce(x.detach(), init=x[0]),
    "out": lambda x: pt.sort(x, out=torch.empty_like(x)),
    "into it": lambda x: pt.sort(x.detach() + 1, out=x * 1),
    "float keys": lambda x: pt.group_reduce(x, KEYS),
    "unique": pt.unique,
    "merge": lambda x: pt.merge(x, x),
    "weights": lambda x: pt.bincount(KEYS, 8, weights=x),
    "scatter": lambda x: pt.scatter(x, KEYS, out=torch.zeros_like(x)),
    "put_along_axis": lambda x: pt.put_along_axis(torch.zeros_like(x), KEYS, x),
    "a draw": lambda x: pt.Random(0, device=DEVICE).normal(x),
    "complex": lambda x: pt.gather(x * 1j, PICKS),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_call_with_no_gradient_says_so(name):
    (x,) = inputs_of([ROW])
    with pytest.raises(pa.ArgumentError, match="needs a gradient.*detach"):
        REFUSED[name](x)
    with torch.no_grad():
        REFUSED[name](x)


def test_results_that_are_no_floats_need_no_gradient():
    (x,) = inputs_of([ROW])
    for mode in (torch.enable_grad(), Dispatched()):
        with mode:
            assert pt.argsort(x).tolist() == x.argsort().tolist() and pt.argmax(x) == x.argmax()
            assert pt.transform(lambda x: x > 0, x).tolist() == (x > 0).tolist()
            keys, values = pt.sort_by_key(x.detach(), (x, x.detach()))
            assert (keys.requires_grad, values[0].requires_grad, values[1].requires_grad) == (False, True, False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_kinds_of_derivative_are_refused():
    x = tensor([2.0, 1.0])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(pa.StateError, match="only backward"):
        pt.sort(torch.autograd.forward_ad.make_dual(x, x))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(pa.StateError, match="only backward"):
        pt.transform(lambda x: 2 * x, torch.autograd.forward_ad.make_dual(x, x))
    for transformed in (torch.func.grad(pt.reduce), torch.func.jacfwd(pt.scan), torch.vmap(lambda y: pt.sort(x + y))):
        with pytest.raises(pa.StateError, match="only backward"):
            transformed(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_compiler_does_not_make_them_zero():
    def with_jvp(x):
        return torch.func.jvp(lambda y: pt.sort(y), (x,), (x,))

    def with_dual(x):
        with torch.autograd.forward_ad.dual_level():
            return pt.sort(torch.autograd.forward_ad.make_dual(x, x))

    for function in (with_jvp, with_dual):
        with pytest.raises(pa.StateError, match="only backward"):
            torch.compile(function, backend="aot_eager")(tensor([2.0, 1.0]))


def test_a_write_is_seen_by_autograd():
    weight, x = tensor([1.0, 2.0], requires_grad=True), tensor([4.0, 3.0])
    for write in (lambda: pt.sort(x, out=x), lambda: pt.select(x, x, out=vector(x, 0))):
        loss = (weight * x).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
