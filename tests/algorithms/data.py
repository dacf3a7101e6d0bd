"""Seeded inputs."""

import ml_dtypes
import numpy as np

INTEGERS = ("i4", "u4", "i8", "u8", "i2", "u2", "i1", "u1")
FLOATS = ("f4", "f8", "f2", ml_dtypes.bfloat16)
NUMBERS = (*INTEGERS, *FLOATS, "?")


def is_float(dtype):
    return any(np.dtype(dtype) == each for each in FLOATS)


def anything(rng, n, dtype):
    """Any bits, with repeats, and with the dtype's awkward values: extremes, zeros, infinities, NaNs of both signs."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(n) < 0.5
    values = np.frombuffer(rng.bytes(n * dtype.itemsize), dtype).copy()
    if is_float(dtype):
        awkward = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1]).astype(dtype)
    elif dtype.kind in "iu":
        awkward = np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        return values
    places = rng.random(n) < 0.1
    values[places] = rng.choice(awkward, places.sum())
    return values


def few(rng, n, dtype, distinct=20):
    """A few awkward values, many times each."""
    return rng.choice(np.concatenate([anything(rng, distinct, dtype), anything(rng, 8 * distinct, dtype)[:3]]), n)


def runs(rng, n, dtype):
    """Runs of equal values, from one item long to a third of all."""
    choices = few(rng, n, dtype)
    return (
        choices[np.maximum.accumulate(np.where(rng.random(n) < _mixed_rates(rng, n), np.arange(n), 0))]
        if n
        else choices
    )


def _mixed_rates(rng, n):
    return np.repeat(rng.permutation([0.7, 0.05, 0.0]), -(-n // 3))[:n]


def modest(rng, n, dtype):
    """Finite values that add up without overflowing a float."""
    return rng.random(n).astype(dtype) if is_float(dtype) else anything(rng, n, dtype)


def offsets(rng, n, dtype="i8"):
    """Empty, short and long segments that leave a few items outside at both ends."""
    cuts = np.flatnonzero(rng.random(n) < _mixed_rates(rng, n) / 3)
    low, high = min(2, n), max(n - 3, min(2, n))
    return np.sort(np.clip(np.concatenate([[low, low, high], cuts, cuts[::7]]), low, high)).astype(dtype)


def maps(rng, n, dtype="u4"):
    """Factors and terms for `oracles.compose`. The factors are odd, so that their products never come to 0."""
    return anything(rng, n, dtype) | 1, anything(rng, n, dtype)
