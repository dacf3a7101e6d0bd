"""Pools on Dask workers, and algorithms on Dask arrays. Dask does the scheduling, the transport and the retries."""

from poolalgo.extras import require as _require

_require("dask.array", "dask")
_require("distributed", "dask")

from poolalgo.distributed.plugin import PoolPlugin  # noqa: E402
from poolalgo.distributed.selections import histogram, select, top_k  # noqa: E402
from poolalgo.distributed.sorts import group_reduce, sort, sort_by_key, unique  # noqa: E402
from poolalgo.distributed.stats import ClusterStats, cluster_stats  # noqa: E402

__all__ = [
    "ClusterStats",
    "PoolPlugin",
    "cluster_stats",
    "group_reduce",
    "histogram",
    "select",
    "sort",
    "sort_by_key",
    "top_k",
    "unique",
]
