"""GPU sort, select, scan and reduce from one memory pool, with no hidden allocation and no host wait.

The names here are the public API, with `torch`, `distributed` and `diagnostics.prometheus`. All else is private.
"""

from poolalgo.algorithms.along_axis import put_along_axis, take_along_axis
from poolalgo.algorithms.expand import expand
from poolalgo.algorithms.groups import group_reduce, unique
from poolalgo.algorithms.histogram import bincount, histogram
from poolalgo.algorithms.indexing import gather, scatter
from poolalgo.algorithms.joins import isin, join
from poolalgo.algorithms.kth_value import kth_value
from poolalgo.algorithms.merge import merge, merge_by_key
from poolalgo.algorithms.random import Random
from poolalgo.algorithms.reduce import argmax, argmin, reduce
from poolalgo.algorithms.runs import reduce_by_key, run_length_encode, scan_by_key
from poolalgo.algorithms.sample import sample
from poolalgo.algorithms.scan import offsets, scan
from poolalgo.algorithms.searchsorted import searchsorted
from poolalgo.algorithms.select import nonzero, partition, select
from poolalgo.algorithms.sort import argsort, sort, sort_by_key
from poolalgo.algorithms.top_k import top_k
from poolalgo.algorithms.top_p import top_p
from poolalgo.algorithms.transform import mapped, transform
from poolalgo.arrays.creation import arange, asarray, copy, empty, from_pointer, full, pointer, zeros
from poolalgo.arrays.filling import fill
from poolalgo.arrays.transfers import Future, fetch, to_host
from poolalgo.arrays.vector import Vector
from poolalgo.context import tag
from poolalgo.diagnostics.audit import Audit, audit
from poolalgo.dispatch.prepare import prepare
from poolalgo.errors import (
    ArgumentError,
    ArgumentTypeError,
    CapacityError,
    CompileError,
    CudaError,
    DeviceFault,
    OutOfMemory,
    PoolalgoError,
    StateError,
    Timeout,
)
from poolalgo.expressions.loops import for_range
from poolalgo.graphs.control import cond, repeat, require
from poolalgo.graphs.graph import Graph, capture
from poolalgo.memory.pool import Pool, configure, current_pool
from poolalgo.memory.stats import Stats
from poolalgo.streams import Event, Stream, current_stream
from poolalgo.user_kernels.kernel import Kernel, get_include

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Audit",
    "CapacityError",
    "CompileError",
    "CudaError",
    "DeviceFault",
    "Event",
    "Future",
    "Graph",
    "Kernel",
    "OutOfMemory",
    "Pool",
    "PoolalgoError",
    "Random",
    "StateError",
    "Stats",
    "Stream",
    "Timeout",
    "Vector",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "audit",
    "bincount",
    "capture",
    "cond",
    "configure",
    "copy",
    "current_pool",
    "current_stream",
    "empty",
    "expand",
    "fetch",
    "fill",
    "for_range",
    "from_pointer",
    "full",
    "gather",
    "get_include",
    "group_reduce",
    "histogram",
    "isin",
    "join",
    "kth_value",
    "mapped",
    "merge",
    "merge_by_key",
    "nonzero",
    "offsets",
    "partition",
    "pointer",
    "prepare",
    "put_along_axis",
    "reduce",
    "reduce_by_key",
    "repeat",
    "require",
    "run_length_encode",
    "sample",
    "scan",
    "scan_by_key",
    "scatter",
    "searchsorted",
    "select",
    "sort",
    "sort_by_key",
    "tag",
    "take_along_axis",
    "to_host",
    "top_k",
    "top_p",
    "transform",
    "unique",
    "zeros",
]
