"""Choosing among keys or weights with no sort. The weights are a softmax of normal logits."""

from functools import partial
from typing import Any

import cupy
import numpy as np

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import OURS, Array, Case, Race, plain
from profiling.peers import pytorch
from profiling.rows.groups import BY_SORTING

BATCH, VOCABULARY = 128, 131_072
P = 0.9


def softmax(rows: int, width: int) -> Array:
    weights = cupy.exp(3 * cupy.asarray(np.random.default_rng(0).standard_normal((rows, width), "f4")))
    return weights / weights.sum(1, keepdims=True)


def kth_value(dtype: str, *shape: int) -> Case:
    keys, k = data.uniform(LARGE, dtype).reshape(shape), shape[-1] // 2
    contenders = {
        OURS: plain(lambda: pa.kth_value(keys, k)),
        BY_SORTING: plain(lambda: pa.sort(keys)[..., k]),
        "torch": pytorch.call(lambda _, keys: keys.kthvalue(k + 1)[0], keys),
    }
    return Case(cupy.sort(keys)[..., k].copy(), contenders, keys.nbytes)


def top_p(rows: int) -> Case:
    weights = softmax(rows, VOCABULARY)

    def with_torch(torch: Any, weights: Array) -> Array:
        ordered, order = weights.sort(descending=True)
        return torch.empty_like(order, dtype=torch.bool).scatter_(1, order, ordered.cumsum(1) - ordered < P)

    def is_right(mask: Array) -> Array:
        """As far as PyTorch's float32 sums allow."""
        least, kept = cupy.where(mask, weights, 1).min(1), (weights * mask).sum(1, "f8")
        return (least >= (weights * ~mask).max(1)) & (kept > P - 1e-5) & (kept - least < P + 1e-5)

    contenders = {OURS: plain(lambda: pa.top_p(weights, P)), "torch": pytorch.call(with_torch, weights)}
    return Case(cupy.ones(rows, bool), contenders, 5 * weights.size, is_right)


def sample(rows: int, width: int, n: int) -> Case:
    weights, random = softmax(rows, width), pa.Random(1)
    middles = weights.cumsum(1, "f8") - weights / 2

    def is_fair(drawn: Array) -> Array:
        """The shares of the weights before those drawn are uniform, within five standard errors in two moments."""
        shares, error = cupy.take_along_axis(middles, drawn, 1), 5 * 0.3 / drawn.size**0.5
        return (abs(shares.mean() - 1 / 2) < error) & (abs((shares**2).mean() - 1 / 3) < error)

    contenders = {
        OURS: plain(lambda: pa.sample(weights, random, n)),
        "torch": pytorch.call(lambda _, weights: weights.multinomial(n, replacement=True), weights),
    }
    return Case(cupy.ones((), bool), contenders, weights.nbytes + 8 * rows * n, is_fair)


ROWS = [
    Race("kth_value/f32", partial(kth_value, "f4", LARGE), {f"{BY_SORTING}|torch": 4}),
    Race("kth_value/f64", partial(kth_value, "f8", LARGE), {f"{BY_SORTING}|torch": 4}),
    Race("rows/kth_value/64", partial(kth_value, "f4", LARGE // 64, 64), {"torch": 0.9}),
    Race("rows/kth_value/4096", partial(kth_value, "f4", LARGE // 4096, 4096), {"torch": 0.9}),
    Race("top_p/128-rows", partial(top_p, BATCH), {"torch": 10}),
    Race("top_p/1-row", partial(top_p, 1), {"torch": 0.9}),
    Race("sample/128-rows", partial(sample, BATCH, VOCABULARY, 1), {"torch": 0.9}),
    Race("sample/1e6-of-1e6", partial(sample, 1, 10**6, 10**6), {"torch": 0.9}),
]
