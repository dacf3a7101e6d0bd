"""Flat sorts and top_k."""

from functools import partial
from typing import Any

import cupy

import poolalgo as pa
from profiling import data
from profiling.data import LARGE
from profiling.model import FASTEST, OURS, Array, Case, Race, plain
from profiling.peers import compute, cpp, pytorch
from profiling.peers.cpp import COUNT, Out, like


def cupy_sort_pairs(keys: Array, values: Array) -> tuple[Array, Array]:
    order = cupy.argsort(keys)
    return keys[order], values[order]


def torch_sort_pairs(torch: Any, keys: Array, values: Array) -> tuple[Array, Array]:
    keys, order = torch.sort(keys, stable=True)
    return keys, values[order]


def pairs(n: int, dtype: str, pattern: str = "uniform", bits: int | None = None) -> Case:
    keys, values = data.keys(n, dtype, pattern), data.words(n, "u4", seed=1)
    arguments = keys, values, like(keys), like(values), n
    contenders = {
        OURS: plain(lambda: pa.sort_by_key(keys, values, bits=bits)),
        "cub": cpp.call(f"cub_sorts.sort_pairs_{keys.dtype}", *arguments, bits or 8 * keys.itemsize),
        "cupy": plain(lambda: cupy_sort_pairs(keys, values)),
        "torch": pytorch.call(torch_sort_pairs, keys, values, read=pytorch.unsigned),
        "cuda.compute": partial(compute.sort_pairs, keys, values),
    }
    if dtype == "u4":
        contenders["thrust"] = cpp.call("thrust.sort_pairs", *arguments)
    return Case(cupy_sort_pairs(keys, values), contenders, 2 * (keys.nbytes + values.nbytes))


def sort(n: int = LARGE) -> Case:
    keys = data.words(n, "u4")
    contenders = {
        OURS: plain(lambda: pa.sort(keys)),
        "cub": cpp.call("cub_sorts.sort_keys", keys, like(keys), n),
        "cupy": plain(lambda: cupy.sort(keys)),
        "torch": pytorch.call(lambda torch, keys: torch.sort(keys).values, keys, read=pytorch.unsigned),
    }
    return Case(cupy.sort(keys), contenders, 8 * n)


def argsort(n: int = LARGE, dtype: str | None = None) -> Case:
    keys, positions = data.words(n, "u4"), cupy.arange(n, dtype="u4")
    contenders = {
        OURS: plain(lambda: pa.argsort(keys, dtype=dtype)),
        # CUB is given its positions ready made, and in 32 bits.
        "cub": cpp.call(
            "cub_sorts.sort_pairs_uint32", keys, positions, like(keys), like(positions), n, 32, read=lambda _, i: i
        ),
        "cupy": plain(lambda: cupy.argsort(keys)),
        "torch": pytorch.call(lambda torch, keys: torch.argsort(keys, stable=True), keys),
    }
    return Case(cupy.argsort(keys), contenders, 12 * n)


def two_keys(n: int = LARGE) -> Case:
    first, second = data.integers(n, 2**20, "u4"), data.words(n, "u4", seed=1)

    def with_torch(torch: Any, first: Array, second: Array) -> tuple[Array, Array]:
        second, first = torch_sort_pairs(torch, second, first)
        return torch_sort_pairs(torch, first, second)

    def with_cupy() -> tuple[Array, Array]:
        return cupy_sort_pairs(*cupy_sort_pairs(second, first)[::-1])

    buffers = Out(n, "u8"), Out(n, "u8"), like(first), like(second)
    contenders = {
        OURS: plain(lambda: pa.sort((first, second))),
        "cub": cpp.call("cub_sorts.sort_two_keys", first, second, *buffers, n, read=lambda *outputs: outputs[2:]),
        "cupy": plain(with_cupy),
        "torch": pytorch.call(with_torch, first, second, read=pytorch.unsigned),
    }
    return Case(with_cupy(), contenders, 16 * n)


def unique(n: int = LARGE) -> Case:
    keys = data.words(n // 4, "u4")[data.integers(n, n // 4, seed=1)]
    expected = cupy.unique(keys)
    contenders = {
        OURS: plain(lambda: pa.unique(keys)),
        "cub": cpp.call(
            "cub_sorts.unique", keys, like(keys), like(keys), COUNT, n, read=lambda _, *rest: cpp.counted(*rest)
        ),
        "cupy": plain(lambda: cupy.unique(keys)),
        "torch": pytorch.call(lambda torch, keys: torch.unique(keys), keys, read=pytorch.unsigned),
    }
    return Case(expected, contenders, keys.nbytes + expected.nbytes)


def top_k(n: int = LARGE, k: int = 100) -> Case:
    keys = data.uniform(n)
    best = cupy.sort(keys)[::-1][:k].copy()

    def any_of_the_ties(found: Array, indices: Array) -> tuple[Array, ...]:
        return found, keys[indices], cupy.asarray(cupy.unique(indices).size)

    def best_first(found: Array, indices: Array) -> list[Array]:
        return [column[::-1] for column in cupy_sort_pairs(found, indices)]

    contenders = {
        OURS: plain(lambda: pa.top_k(keys, k)),
        "torch": pytorch.call(lambda torch, keys: torch.topk(keys, k), keys),
        "cub unsorted": cpp.call("cub_moves.top_k", keys, Out(k, "f4"), Out(k, "i4"), n, k, read=best_first),
    }
    return Case((best, best, cupy.asarray(k)), contenders, keys.nbytes, any_of_the_ties)


def against_cub(dtype: str, size: str, pattern: str, target: float) -> Race:
    name = f"pairs/u{8 * int(dtype[1])}/{size}/{pattern}"
    case = partial(pairs, SIZES[size], dtype, pattern)
    return Race(name, case, {"cub": target}, calls=2 if size == "2^26" else 20, targets_only=True)


SIZES = {"1e3": 10**3, "1e4": 10**4, "1e5": 10**5, "1e6": 10**6, "2^26": LARGE}
HARD_PATTERNS = ("skewed", "sorted", "reversed", "all-equal", "prefix", "prefixes")

ROWS = [
    Race("pairs/u32/2^26", partial(pairs, LARGE, "u4"), {"cub": 1.15, FASTEST: 0.8}, calls=2, compute="sort u4"),
    Race("pairs/u64/2^26", partial(pairs, LARGE, "u8"), {"cub": 1.4, FASTEST: 0.8}, calls=2, compute="sort u8"),
    *(
        Race(f"pairs/u32/{size}", partial(pairs, SIZES[size], "u4"), {"cub": target}, calls=20)
        for size, target in {"1e3": 1.3, "1e4": 1.5, "1e5": 1.5, "1e6": 1.0}.items()
    ),
    *(
        Race(f"pairs/u32/{n}e6", partial(pairs, n * 10**6, "u4"), {"cub": 1.15}, calls=10, targets_only=True)
        for n in (2, 4, 16)
    ),
    *(against_cub("u4", size, "16-bits", 1.5) for size in SIZES),
    *(against_cub("u8", size, "24-bits", 2) for size in SIZES),
    *(
        against_cub(dtype, size, pattern, 0.95)
        for dtype in ("u4", "u8")
        for size in ("1e5", "2^26")
        for pattern in HARD_PATTERNS
    ),
    Race("pairs/u32/2^26/bits=16", partial(pairs, LARGE, "u4", "16-bits", 16), {"cub": 0.8}, targets_only=True),
    Race("sort", sort),
    Race("sort/two-keys", two_keys),
    Race("argsort", argsort, {"cub": 1.15, FASTEST: 0.8}),
    Race("argsort/u32", partial(argsort, LARGE, "u4"), {"cub": 1.15}, targets_only=True),
    Race("unique", unique),
    Race("top_k", top_k, {"torch": 12, "cub": None}),
]
