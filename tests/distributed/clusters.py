"""Real clusters of worker processes, and Dask arrays to give them."""

import contextlib
import logging

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from tests.support import assert_same

ON_LOOPBACK = {
    "host": "127.0.0.1",
    "scheduler_port": 0,
    # Dask serves its health routes even with no dashboard.
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "silence_logs": logging.CRITICAL,
}
UNEVEN = (0, 1500, 1, 0, 700, 2799, 0)
ROWS = sum(UNEVEN)


@contextlib.contextmanager
def connected(kind=LocalCluster, **options):
    """The client is not Dask's default, so a test says where each graph runs."""
    with kind(**ON_LOOPBACK, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def chunked(x, chunks=UNEVEN):
    return da.from_array(x, chunks=(chunks, *x.shape[1:]))


def of_unknown_sizes(x):
    return x.map_blocks(np.copy, chunks=((np.nan,) * x.numblocks[0], *x.chunks[1:]), meta=x._meta)


def check(scheduler, lazy, expected, compare="bits"):
    """The values, and the dtypes that the arrays promised before they were computed."""
    (actual,) = dask.compute(lazy, scheduler=scheduler)
    assert_same(actual, expected, compare)
    assert _dtypes(lazy) == _dtypes(actual)


def _dtypes(x):
    return tuple(map(_dtypes, x)) if isinstance(x, tuple) else x.dtype


def chunk_sizes(scheduler, x):
    return [len(chunk) for chunk in dask.compute(*x.to_delayed().ravel(), scheduler=scheduler)]


def stable_order(keys, descending=False):
    """By Python's sort, which keeps ties in order in both directions."""
    ranks = [(key != key, 0 if key != key else key) for key in keys.tolist()]
    return np.array(sorted(range(len(keys)), key=ranks.__getitem__, reverse=descending), np.int64)
