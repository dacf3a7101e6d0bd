"""poolalgo.torch beside plain PyTorch, with tensors in and out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cupy

from profiling import data
from profiling.model import OURS, Array, Call, Case, Contender, Race
from profiling.peers import pytorch

TOKENS, EXPERTS, CHOSEN = 4096, 256, 8
TOKEN_COUNTS = 200  # More than any cache of lengths holds, so each call's is new to it.


def ours(function: Callable[..., Any], *arrays: Array) -> Contender:
    """`function` takes poolalgo.torch, then `arrays` as tensors."""

    def set_up() -> Call:
        import poolalgo.torch as pt

        return replace(pytorch.call(lambda _, *tensors: function(pt, *tensors), *arrays)(), on_tensors=True)

    return set_up


def sort_by_key(n: int = 10**4) -> Case:
    keys, values = (data.integers(n, 2**31, seed=seed) for seed in (0, 1))

    def sort_and_index(torch: Any, keys: Any, values: Any) -> Any:
        ordered, order = keys.sort(stable=True)
        return ordered, values.index_select(0, order)

    contenders = {
        OURS: ours(lambda pt, keys, values: pt.sort_by_key(keys, values), keys, values),
        "torch": pytorch.call(sort_and_index, keys, values),
    }
    return Case((cupy.sort(keys), values[cupy.argsort(keys)]), contenders)


def select(n: int = 10**4) -> Case:
    x = data.uniform(n)
    contenders = {
        OURS: ours(lambda pt, x: pt.select(x, lambda x: x < 0.5), x),
        "torch": pytorch.call(lambda _, x: x[x < 0.5], x),
        "torch masked_select": pytorch.call(lambda _, x: x.masked_select(x < 0.5), x),
    }
    return Case(x[x < 0.5], contenders)


def top_50(n: int = 2**17) -> Case:
    """bfloat16 has many ties, which PyTorch breaks in any way. So the indices are checked by what they point to."""
    logits = cupy.random.default_rng(0).standard_normal(n, "f4")
    bits = (logits.view("u4") >> 16).astype("i2")

    def best(top: Callable[[Any], Any]) -> Call:
        torch = pytorch.load()
        x = torch.from_dlpack(bits).view(torch.bfloat16)
        return Call(partial(top, x), lambda keys, indices: (keys, bits[indices]))

    def top_k() -> Call:
        import poolalgo.torch as pt

        return best(lambda x: pt.top_k(x, 50))

    expected = bits[cupy.argsort(-logits)[:50]]
    return Case((expected,) * 2, {OURS: top_k, "torch": partial(best, lambda x: x.topk(50))})


def route(pt: Any, scores: Any) -> Any:
    """Each token's weights, its choices in the order of their experts, and how many each expert got."""
    weights, experts = pt.top_k(scores, CHOSEN, dtype="u1")
    experts = experts.view(-1)
    return weights, pt.argsort(experts), pt.bincount(experts, EXPERTS)


def route_in_torch(count: Callable[[Any, Any], Any], narrow: bool, torch: Any, scores: Any) -> Any:
    weights, experts = scores.topk(CHOSEN)
    experts = experts.view(-1)
    return weights, (experts.to(torch.uint8) if narrow else experts).argsort(stable=True), count(torch, experts)


COUNTS = {
    "histc": lambda torch, experts: experts.histc(EXPERTS, 0, EXPERTS),
    "scatter_add": lambda torch, experts: experts.new_zeros(EXPERTS).scatter_add_(0, experts, torch.ones_like(experts)),
}


def routing(token_counts: range = range(0)) -> Case:
    """With `token_counts`, a run goes through each of those and then the usual one."""
    rows = max((TOKENS, *token_counts))
    scores = cupy.argsort(data.uniform(rows * EXPERTS).reshape(rows, EXPERTS)).astype("f4")  # With no ties.
    experts = cupy.argsort(-scores[:TOKENS])[:, :CHOSEN]
    weights = cupy.take_along_axis(scores[:TOKENS], experts, 1)

    def contender(on_tensors: Callable[..., Contender], function: Callable[..., Any]) -> Call:
        def each(library: Any, *batches: Any) -> Any:
            for batch in batches:
                result = function(library, batch)
            return result

        batches = [scores[:n] for n in (*token_counts, TOKENS)]
        return replace(on_tensors(each, *batches)(), operations=len(batches))

    contenders: dict[str, Contender] = {OURS: partial(contender, ours, route)}
    for name, count in COUNTS.items():
        for keys, narrow in (("int64", False), ("uint8", True)):
            contenders[f"torch {keys}, {name}"] = partial(
                contender, pytorch.call, partial(route_in_torch, count, narrow)
            )
    return Case((weights, cupy.argsort(experts.ravel()), cupy.bincount(experts.ravel(), minlength=EXPERTS)), contenders)


def group_and_back(n: int = 10**6, width: int = 64, groups: int = 10**4) -> Case:
    keys = data.words(groups, "u8").view("i8")[data.integers(n, groups)]
    values, upstream = data.addends(n * width).reshape(n, width), data.uniform(n * width).reshape(n, width)
    distinct, inverse = cupy.unique(keys, return_inverse=True)
    totals = cupy.zeros((len(distinct), width), "f4")
    cupy.add.at(totals, inverse, values)

    def with_group_reduce(pt: Any, keys: Any, values: Any, upstream: Any) -> Any:
        distinct, totals = pt.group_reduce(keys, values.requires_grad_())
        (gradient,) = pytorch.load().autograd.grad(totals.data, values, upstream)
        return distinct, pt.Vector.wrap(totals.data.detach(), totals.count), gradient

    def with_index_add(torch: Any, keys: Any, values: Any, upstream: Any) -> Any:
        distinct, inverse = keys.unique(return_inverse=True)
        totals = values.new_zeros(len(distinct), width).index_add_(0, inverse, values.requires_grad_())
        return distinct, totals.detach(), *torch.autograd.grad(totals, values, upstream[: len(distinct)])

    arrays = keys, values, upstream
    contenders = {OURS: ours(with_group_reduce, *arrays), "torch": pytorch.call(with_index_add, *arrays)}
    return Case((distinct, totals, upstream[inverse]), contenders)


from_python = partial(Race, calls=100, eager=True)
NEW_COUNTS = range(TOKENS - TOKEN_COUNTS // 2, TOKENS + TOKEN_COUNTS // 2)

ROWS = [
    from_python("torch/sort_by_key/1e4", sort_by_key, {"torch": 2}),
    from_python("torch/select/1e4", select, {"torch": 2}),
    from_python("torch/top-50/131072", top_50, {"torch": 2}),
    from_python("torch/routing", routing, {"torch": 1.5}),
    from_python("torch/routing/new-length", partial(routing, NEW_COUNTS), {"torch": 1.5}, calls=1),
    Race("torch/routing/graph", routing, {"torch": 4}, calls=10),
    from_python("torch/group_reduce/backward", group_and_back, {"torch": 1.2}, calls=4),
]
