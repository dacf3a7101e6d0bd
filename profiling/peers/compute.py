"""Call cuda.compute through its two-phase interface. Each build takes many seconds, so only a few rows use it."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import cupy
import numpy as np

from profiling import gpu
from profiling.model import Array, Call

HISTOGRAM_BINS = 256


def _module() -> Any:
    return import_module("cuda.compute")


def _bind(algorithm: Any, outputs: Any, **arguments: Any) -> Call:
    size = algorithm(temp_storage=None, **arguments)
    scratch = cupy.empty(max(size, 1), "u1")

    def run() -> Any:
        algorithm(temp_storage=scratch, stream=cupy.cuda.get_current_stream(), **arguments)
        return outputs

    return Call(run, scratch_bytes=size)


def sort_pairs(keys: Array, values: Array) -> Call:
    outputs = cupy.zeros_like(keys), cupy.zeros_like(values)
    arguments = {"d_in_keys": keys, "d_out_keys": outputs[0], "d_in_values": values, "d_out_values": outputs[1]}
    algorithm = _module().make_radix_sort(**arguments, order=_module().SortOrder.ASCENDING)
    return _bind(algorithm, outputs, **arguments, num_items=keys.size)


def reduce(values: Array) -> Call:
    out = cupy.zeros(1, values.dtype)
    arguments = {"d_in": values, "d_out": out, "op": _module().OpKind.PLUS, "h_init": np.zeros(1, values.dtype)}
    return _bind(_module().make_reduce_into(**arguments), out, **arguments, num_items=values.size)


def scan(values: Array) -> Call:
    out = cupy.zeros_like(values)
    arguments = {"d_in": values, "d_out": out, "op": _module().OpKind.PLUS, "init_value": None}
    return _bind(_module().make_inclusive_scan(**arguments), out, **arguments, num_items=values.size)


def histogram(values: Array) -> Call:
    out = cupy.zeros(HISTOGRAM_BINS, "i4")
    arguments = {
        "d_samples": values,
        "d_histogram": out,
        "h_num_output_levels": np.array([HISTOGRAM_BINS + 1], "i4"),
        "h_lower_level": np.zeros(1, values.dtype),
        "h_upper_level": np.ones(1, values.dtype),
        "num_samples": values.size,
    }
    return _bind(_module().make_histogram_even(**arguments), out, **arguments)


# Builds depend on types and not on lengths, and are shared between threads.
BUILDS: dict[str, tuple[Callable[..., Call], tuple[str, ...]]] = {
    "sort u4": (sort_pairs, ("u4", "u4")),
    "sort u8": (sort_pairs, ("u8", "u4")),
    "reduce": (reduce, ("f4",)),
    "scan": (scan, ("f4",)),
    "histogram": (histogram, ("f4",)),
}


def _build(name: str, device: int) -> None:
    set_up, dtypes = BUILDS[name]
    cupy.cuda.runtime.setDevice(device)
    with gpu.own_memory():
        set_up(*(cupy.empty(1, dtype) for dtype in dtypes))


@contextmanager
def building(names: Collection[str]) -> Iterator[None]:
    """Build in threads while the block runs. A build that fails is tried again, and reported, by its row."""
    with ThreadPoolExecutor(len(BUILDS)) as threads:
        if names:
            threads.submit(_module).exception()
        for name in names:
            threads.submit(_build, name, cupy.cuda.Device().id)
        yield
