"""kernels/random.cuh in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolalgo.backends.dtypes import DType

Array = NDArray[Any]

_LOW = 2**32 - 1


def philox(counter: list[Array], key: int) -> list[Array]:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Each 32-bit word is held in a uint64."""
    a, b, c, d = counter
    for turn in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        low_key, high_key = (key + turn * 0x9E3779B9) & _LOW, ((key >> 32) + turn * 0xBB67AE85) & _LOW
        a, b, c, d = right >> 32 ^ b ^ low_key, right & _LOW, left >> 32 ^ d ^ high_key, left & _LOW
    return [a, b, c, d]


class Stream:
    """One draw in a function, for all rows of one call. Each method takes the positions of the rows that draw."""

    def __init__(self, state: Array, offset: int, rows: int) -> None:
        self._key, self._draw = int(state[0]), (int(state[1]) + offset) % 2**64
        self._repeats = np.zeros(rows, np.uint32)

    def uniform(self, rows: Array, dtype: DType) -> Array:
        return _unit(self._word(rows, dtype), dtype)

    def exponential(self, rows: Array, dtype: DType) -> Array:
        return _exponential(self._word(rows, dtype), dtype)

    def normal(self, rows: Array, dtype: DType) -> Array:
        words, each = self._words(rows, dtype), np.arange(len(rows))
        first = rows % len(words) & ~1
        angle = np.pi * (2 * _unit(words[first + 1, each], dtype).astype(np.float64) - 1)
        side = np.where(rows & 1, np.sin(angle), np.cos(angle)).astype(dtype)
        return np.sqrt(2 * _exponential(words[first, each], dtype)) * side

    def at_most(self, rows: Array, dtype: DType, most: Array) -> Array:
        a, b, c, d = (word.astype(object) for word in self._block(rows, rows))
        return ((a | b << 32 | c << 64 | d << 96) * (most.astype(object) + 1) >> 128).astype(dtype)

    def _word(self, rows: Array, dtype: DType) -> Array:
        words = self._words(rows, dtype)
        return words[rows % len(words), np.arange(len(rows))]

    def _words(self, rows: Array, dtype: DType) -> Array:
        a, b, c, d = self._block(rows, rows // (16 // dtype.itemsize))
        return np.array([a, b, c, d] if dtype.itemsize == 4 else [a | b << 32, c | d << 32])

    def _block(self, rows: Array, blocks: Array) -> list[Array]:
        blocks, repeats = blocks.astype(np.uint64), self._repeats[rows].astype(np.uint64)
        self._repeats[rows] += 1
        high = (self._draw >> 32 ^ blocks >> 32 << 24) & _LOW
        return philox([blocks & _LOW, repeats, np.full_like(blocks, self._draw & _LOW), high], self._key)


def _unit(words: Array, dtype: DType) -> Array:
    digits = np.finfo(dtype).nmant + 1
    return (words >> 8 * dtype.itemsize - digits).astype(dtype) * 2.0**-digits


def _exponential(words: Array, dtype: DType) -> Array:
    return 0 - np.log((words.astype(dtype) + 0.5) * 2.0 ** (-8 * dtype.itemsize))
