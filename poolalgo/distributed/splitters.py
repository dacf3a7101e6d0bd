"""Where to cut sorted runs, so that the parts are even.

Rows are ordered by key, then by their run, then by their place in it. No two are equal in that order, so the sort is
stable, and a cut can fall among equal keys. Only samples are read here, so this is NumPy on the host.
"""

import dataclasses
import math

import numpy as np

from poolalgo.algorithms.indexing import gather
from poolalgo.algorithms.ordering import host_radix_keys
from poolalgo.arrays.transfers import to_host
from poolalgo.backends.interface import Array
from poolalgo.distributed.chunks import Chunk, into_pool, on_gpu

# A part is off by at most rows / samples, and by far less than that once the runs' errors cancel.
SAMPLES_PER_PART = 16
MAX_SAMPLES = 1024  # From each run.
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclasses.dataclass(frozen=True)
class Order:
    keys: int  # How many of the first columns are keys.
    descending: bool = False
    keeps_groups: bool = False  # Whether equal keys must end in one part.


def sample(order: Order, parts: int, source: int, run: Chunk) -> Chunk:
    """The ranks of evenly spaced rows of a run, and then how many rows each stands for."""
    rows = len(run[0])
    count = min(rows, SAMPLES_PER_PART * parts, MAX_SAMPLES)
    # Runs of like data would all sample the same keys, if each did not start at its own offset.
    offset = int((source + 1) * _GOLDEN % 1 * rows)
    places = (np.arange(count) * rows + offset) // max(count, 1)
    return *_ranks(order, source, run, places), np.full(count, rows / max(count, 1))


def choose(parts: int, *samples: Chunk) -> Chunk:
    """The rank at which each part but the first begins; none if there are no rows."""
    *ranks, weights = (np.concatenate(column) for column in zip(*samples, strict=True))
    by_rank = np.lexsort(ranks[::-1])
    if not len(by_rank):
        return tuple(ranks)
    before = np.cumsum(weights[by_rank]) - weights[by_rank] / 2
    chosen = np.searchsorted(before, np.arange(1, parts) * (weights.sum() / parts))
    return tuple(column[by_rank[np.minimum(chosen, len(by_rank) - 1)]] for column in ranks)


def count_parts(order: Order, parts: int, source: int, run: Chunk, splitters: Chunk) -> Array:
    """How many rows of a run belong to each part.

    It bisects for all splitters at once. `searchsorted` would need the whole run in the pool again.
    """
    rows = len(run[0])
    below = np.zeros(parts - 1, np.int64)
    for bit in reversed(range(rows.bit_length() if parts > 1 else 0)):
        tried = np.minimum(below + (1 << bit), rows)
        is_less = np.zeros(parts - 1, bool)
        for ours, theirs in zip(_ranks(order, source, run, tried - 1)[::-1], splitters[::-1], strict=True):
            is_less = np.where(ours == theirs, is_less, ours < theirs)
        below = np.where(is_less, tried, below)
    return np.diff(below, prepend=0, append=rows)


def _ranks(order: Order, source: int, run: Chunk, places: Array) -> Chunk:
    """Integer columns that compare, first to last, as the rows at `places` do."""
    keys = run[: order.keys]
    if on_gpu(keys[0]) and len(places):
        keys = to_host(gather(keys, *into_pool([places])))
    else:
        keys = tuple(key[places] if len(places) else np.empty(0, key.dtype) for key in keys)
    radix_keys = tuple(host_radix_keys(key, order.descending) for key in keys)
    return radix_keys if order.keeps_groups else (*radix_keys, np.full(len(places), source), places)
