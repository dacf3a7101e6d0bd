"""The device headers, called from a user's own kernels."""

from functools import partial
from typing import Any

import cupy
import numpy as np

import poolalgo as pa
from profiling import data, gpu
from profiling.data import LARGE
from profiling.model import OURS, Array, Call, Case, Race
from profiling.peers import cpp
from profiling.rows.segments import ROW_COUNT, ROW_LENGTH, row_pairs

PUSH_THREADS = 256
SORT_THREADS = 128  # as in row_sorts.cu


def push_back(form: str, items: int = 1, n: int = LARGE) -> Case:
    x = data.uniform(n)
    expected = cupy.sort(x[x < 0.5])

    def ours() -> Call:
        kernel, kept = pa.Kernel(gpu.source("push_back"), f"push_{form}"), pa.Vector(n, "f4")

        def run() -> Any:
            kept.clear()
            kernel(n // PUSH_THREADS // items, PUSH_THREADS, (x, kept))
            return kept

        return Call(run)

    def with_atomic_add() -> Call:
        kernel = cupy.RawKernel(gpu.source("push_atomic"), "push_atomic")
        kept, count = cupy.zeros_like(x), cupy.zeros(1, "u4")

        def run() -> tuple[Array, Array]:
            count.fill(0)
            kernel((n // PUSH_THREADS,), (PUSH_THREADS,), (x, kept, count))
            return kept, count

        return Call(run, cpp.counted)

    contenders = {
        OURS: ours,
        "atomicAdd": with_atomic_add,
        "cub": cpp.call("cub_moves.select_if", x, cpp.like(x), cpp.COUNT, n, read=cpp.counted),
    }
    return Case(expected, contenders, x.nbytes + expected.nbytes, cupy.sort)


def sort_in_kernel(form: str, threads_per_row: int) -> Case:
    keys, values, expected, with_torch = row_pairs()
    blocks = -(-ROW_COUNT * threads_per_row // SORT_THREADS)

    def ours() -> Call:
        kernel = pa.Kernel(gpu.source("row_sorts"), f"{form}_rows")
        outputs = cupy.empty_like(keys), cupy.empty_like(values)

        def run() -> tuple[Array, Array]:
            kernel((blocks,), (SORT_THREADS,), (keys, values, *outputs, np.int32(ROW_COUNT), np.int32(ROW_LENGTH)))
            return outputs

        return Call(run)

    return Case(expected, {OURS: ours, "torch": with_torch}, 24 * keys.size)


ROWS = [
    Race("push_back/block", partial(push_back, "block"), {"atomicAdd": 2, "cub": 0.7}),
    Race("push_back/block/8-rows", partial(push_back, "block_of_8", 8), {"cub": 0.7}),
    Race("push_back/thread", partial(push_back, "thread"), {"atomicAdd": None, "cub": None}),
    *(
        Race(f"in-kernel-sort/{form}", partial(sort_in_kernel, form, threads), {"torch": 1.0})
        for form, threads in {"thread": 1, "warp": 32, "block": SORT_THREADS}.items()
    ),
]
