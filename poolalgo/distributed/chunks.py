"""What every task does on its worker: into the pool, back to where its chunks live, and finished before it returns.

Tasks pass flat tuples of arrays, which Dask can measure, spill and send without pickling them.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof
from dask.system import CPU_COUNT
from distributed import get_worker

from poolalgo.arrays.transfers import to_host
from poolalgo.arrays.uploads import upload
from poolalgo.arrays.vector import Vector
from poolalgo.backends.interface import Array
from poolalgo.context import stream_for, tag
from poolalgo.distributed.plugin import PoolPlugin
from poolalgo.errors import ArgumentError, OutOfMemory, StateError
from poolalgo.memory.pool import PoolCore, current_core
from poolalgo.memory.sizes import format_size
from poolalgo.streams import current_stream

Chunk = tuple[Array, ...]  # The same rows of each column.

# A task's pool memory for each row is at most COPIES * (its bytes + INDEX_BYTES): input, scratch, results, and room
# for a sorted chunk that is larger than the average.
COPIES = 4
INDEX_BYTES = 8


def run(name: str, row_bytes: int, step: Callable[..., Any], *args: Any) -> Any:
    """One task of the algorithm `name`."""
    worker = _this_worker()
    if failure := worker and getattr(worker.plugins.get(PoolPlugin.name), "_failure", None):
        raise StateError(f"{name}: PoolPlugin could not open the pool of worker {worker.address}: {failure}")
    core = current_core()
    try:
        with tag(f"dask {name}"), core.serving_cupy():
            result = step(*args)
            if _any_on_gpu(result):  # Dask may now send it, or hand it to a thread with another stream.
                current_stream().synchronize()
            return result
    except OutOfMemory as error:
        cause = str(error)
    # Raised out here: Dask keeps the error, and the first one's traceback holds the step's arrays.
    threads = worker.state.nthreads if worker else dask.config.get("num_workers", None) or CPU_COUNT
    raise OutOfMemory(f"{name}: {_advice(core, threads, row_bytes, args)}. The pool said: {cause}")


def _this_worker() -> Any:
    try:
        return get_worker()
    except ValueError:  # One of Dask's local schedulers.
        return None


def _advice(core: PoolCore, threads: int, row_bytes: int, args: Any) -> str:
    stats, size, stays = core.stats(), sizeof(args), _any_on_gpu(args)
    limit = stats.limit or core.backend.total_memory
    room = limit - stats.in_use * stays
    rows = max(min(room // (threads * COPIES * (row_bytes + INDEX_BYTES)), size // row_bytes // 2), 1)
    rows = 1 << rows.bit_length() - 1
    advice = (
        f"a chunk of {format_size(size)} does not fit, with its scratch, in {format_size(limit)} shared by {threads} "
        f"thread{'s' * (threads > 1)}: use chunks of at most {rows} items, as in x.rechunk({rows})"
    )
    if stays:
        advice += ". CuPy chunks also stay in the pool between tasks, and NumPy chunks do not"
    return advice


def on_gpu(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(array, getattr(cupy, "ndarray", ()))


def _any_on_gpu(item: Any) -> bool:
    return any(map(_any_on_gpu, item)) if isinstance(item, tuple) else on_gpu(item)


def checked(*columns: Array) -> Chunk:
    """The blocks of several Dask arrays as one chunk. Where their sizes were unknown, this is the first check."""
    if len({column.shape[:1] for column in columns}) > 1:
        raise ArgumentError(
            f"the arrays have chunks of {[len(column) for column in columns]} rows in one place, and must match row "
            "by row: call compute_chunk_sizes() on each first"
        )
    return columns


def into_pool(chunk: Iterable[Array]) -> Chunk:
    """Host columns are always copied, so the caller may overwrite those."""
    core = current_core()
    stream = stream_for(core.backend, None)
    return tuple(column if on_gpu(column) else upload(core, column, None, stream) for column in chunk)


def back_beside(origin: Array, results: Iterable[Array | Vector]) -> Chunk:
    """Arrays and Vectors in the pool, as arrays on the side where `origin` lives."""
    if not on_gpu(origin):
        return tuple(map(to_host, results))
    # A view of a Vector's valid part would keep its whole capacity.
    return tuple(result.trim().copy() if isinstance(result, Vector) else result for result in results)


def concatenate(chunks: Sequence[Chunk]) -> Chunk:
    xp = current_core().backend.xp if on_gpu(chunks[0][0]) else np
    return tuple(xp.concatenate(column) for column in zip(*chunks, strict=True))
