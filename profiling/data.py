"""Inputs, made on the GPU from a hash of each item's position, and so the same in every run."""

import cupy
import numpy as np

from profiling.model import Array

LARGE = 2**26


def words(n: int, dtype: str, seed: int = 0) -> Array:
    """Uniform unsigned integers, by SplitMix64."""
    x = (cupy.arange(n, dtype="u8") + np.uint64((seed << 40) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> np.uint64(31))).astype(dtype, copy=False)


def integers(n: int, stop: int, dtype: str = "i4", seed: int = 0) -> Array:
    return (words(n, "u8", seed) % np.uint64(stop)).astype(dtype)


def uniform(n: int, dtype: str = "f4", seed: int = 0) -> Array:
    """In [0, 1)."""
    steps = 2 ** (np.finfo(dtype).nmant + 1)
    return integers(n, steps, dtype, seed) / np.dtype(dtype).type(steps)


def addends(n: int, dtype: str = "f4") -> Array:
    """Small whole numbers around zero: their sums are exact in any order, even in float32."""
    return (integers(n, 17, seed=1) - 8).astype(dtype)


def runs(n: int, mean_length: int) -> Array:
    """Keys in runs of random lengths."""
    return cupy.cumsum(integers(n, mean_length, seed=2) == 0).astype("i4")


def keys(n: int, dtype: str, pattern: str) -> Array:
    x = words(n, dtype)
    word, bits = x.dtype.type, 8 * x.itemsize
    match pattern:
        case "uniform":
            return x
        case "16-bits":
            return x & word(2**16 - 1)
        case "24-bits":
            return x & word(2**24 - 1)
        case "skewed":  # every magnitude is as likely as any other, so small keys repeat heavily
            return x >> integers(n, bits, dtype, seed=3)
        case "sorted":
            return cupy.sort(x)
        case "reversed":
            return cupy.sort(x)[::-1].copy()
        case "all-equal":
            return x[:1].repeat(n)
        case "prefix" | "prefixes":  # the upper half is one of 16, or 8192, shared values: long ties, no constant digit
            count = 16 if pattern == "prefix" else 8192
            prefixes = words(count, dtype, seed=4) << word(bits // 2)
            return prefixes[integers(n, count, seed=5)] | (x >> word(bits // 2))
    raise ValueError(f"no key pattern named {pattern!r}")


def offsets(n: int, lengths: str, mean: int) -> Array:
    """Bounds of segments that cover `n` items. For a power law (Pareto's, of shape 1.1) `mean` is nominal."""
    rng = np.random.default_rng(0)
    count = 2 * n // mean + 1
    match lengths:
        case "equal":
            sizes = np.full(count, mean)
        case "random":
            sizes = rng.integers(0, 2 * mean + 1, count)
        case "power-law":
            sizes = ((rng.pareto(1.1, count) + 1) * mean / 11).astype("i8")
        case _:
            raise ValueError(f"no segment lengths named {lengths!r}")
    ends = np.cumsum(sizes)
    return cupy.asarray(np.concatenate([[0], ends[ends < n], [n]]).astype("i8"))


def segment_of(bounds: Array) -> Array:
    """The segment that each item lies in."""
    return cupy.searchsorted(bounds, cupy.arange(int(bounds[-1])), side="right") - 1
