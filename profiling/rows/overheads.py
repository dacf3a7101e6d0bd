"""What a call costs beyond its work: Python, allocation, and a Vector's unused capacity."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import cupy

import poolalgo as pa
from poolalgo.memory.pool import current_core
from profiling import data
from profiling.data import LARGE
from profiling.model import OURS, Array, Call, Case, Race, plain
from profiling.rows.selections import below_half, select
from profiling.rows.sorts import pairs

ALLOCATIONS, ALLOCATION_BYTES = 250, 2**16
ON_ARRAY = f"{OURS} array"
SAME = f"{OURS} same length"
LENGTHS = 200  # More than any cache of lengths or bindings holds, so each call's is new to it.


def roomy_vector(algorithm: Callable[[Any], Any], x: Array, expected: Array) -> Case:
    def on_vector() -> Call:
        vector = pa.Vector(LARGE, x.dtype)
        vector.extend(x)
        return Call(lambda: algorithm(vector))

    return Case(expected, {OURS: on_vector, ON_ARRAY: plain(lambda: algorithm(x))})


def sort_vector(n: int = 10**5) -> Case:
    keys = data.words(n, "u4")
    return roomy_vector(pa.sort, keys, cupy.sort(keys))


def select_vector(n: int = 10**5) -> Case:
    x = data.uniform(n)
    return roomy_vector(lambda values: pa.select(values, below_half), x, x[x < 0.5])


def changing_length(algorithm: Callable[[Array], Any], answer: Callable[[Array], Any], n: int = 10**4) -> Case:
    """Each timed run goes through the same number of views: of as many lengths, or all of one."""
    x = data.uniform(n + LENGTHS // 2)

    def over(lengths: Iterable[int]) -> Call:
        views = [x[:length] for length in (*lengths, n)]

        def run() -> Any:
            for view in views:
                result = algorithm(view)
            return result

        return Call(run, operations=len(views))

    changing, same = range(n - LENGTHS // 2, n + LENGTHS // 2), [n] * LENGTHS
    return Case(answer(x[:n]), {OURS: partial(over, changing), SAME: partial(over, same)})


def allocate_under(allocator: Callable[[], AbstractContextManager[None]]) -> Call:
    def run() -> Array:
        empty = cupy.empty
        with allocator():
            for _ in range(ALLOCATIONS - 1):
                empty(ALLOCATION_BYTES, "u1")
            return empty(ALLOCATION_BYTES, "u1")

    def written(array: Array) -> Array:
        array.fill(1)
        return array

    return Call(run, written, operations=ALLOCATIONS)


def allocate_in_rmm() -> Call:
    """RMM's allocator over a bare pool of its own, so that it pays for none of poolalgo's layers."""
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    resource = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=2**24)

    @contextmanager
    def allocator() -> Iterator[None]:
        previous = rmm.mr.get_current_device_resource()
        rmm.mr.set_current_device_resource(resource)
        try:
            with cupy.cuda.using_allocator(rmm_cupy_allocator):
                yield
        finally:
            rmm.mr.set_current_device_resource(previous)

    return allocate_under(allocator)


def cupy_empty() -> Case:
    # poolalgo's turn runs under the pool's allocator already, and CuPy's under its own.
    as_it_is = partial(allocate_under, nullcontext)
    return Case(cupy.ones(ALLOCATION_BYTES, "u1"), {OURS: as_it_is, "rmm": allocate_in_rmm, "cupy": as_it_is})


def small_arrays(n: int = 1000) -> Case:
    """An unchanged CuPy program, a step of a particle filter, whose temporaries have several sizes and lifetimes."""
    x, edges = data.uniform(3 * n).reshape(n, 3), cupy.linspace(0, 1, 33, dtype="f4")

    def step() -> Array:
        offsets = x - x[:1]
        distance = cupy.sqrt(offsets[:, 0] * offsets[:, 0] + offsets[:, 1] * offsets[:, 1])
        weights = cupy.where(distance < 0.5, cupy.exp(-distance), 0)
        centres = (edges[1:] + edges[:-1]) / 2
        return (offsets * weights[:, None])[:32, 0] + centres

    return Case(step(), {OURS: plain(step), "cupy": plain(step)})


def in_pool(case: Callable[[], Case]) -> Callable[[], Case]:
    """With the data in poolalgo's pool, as CuPy's arrays are by default. Only poolalgo pays for foreign memory."""

    def made() -> Case:
        with current_core().serving_cupy():
            return case()

    return made


CHANGING = {
    "sort_by_key": (lambda x: pa.sort_by_key(x, x), lambda x: (cupy.sort(x),) * 2),
    "select": (lambda x: pa.select(x, below_half), lambda x: x[x < 0.5]),
    "top_k": (lambda x: pa.top_k(x, 10), lambda x: (cupy.sort(x)[::-1][:10], cupy.argsort(-x)[:10])),
}

from_python = partial(Race, calls=100, eager=True, targets_only=True)

ROWS = [
    Race("vector/sort/1e5-of-2^26", sort_vector, {ON_ARRAY: 0.5}, calls=10),
    Race("vector/select/1e5-of-2^26", select_vector, {ON_ARRAY: 0.5}, calls=10),
    from_python("eager/sort_by_key/1e4", in_pool(partial(pairs, 10**4, "u4")), {"cupy|torch": 4}),
    from_python("eager/select/1e4", in_pool(partial(select, 10**4)), {"cupy|torch": 5}),
    from_python("eager/sort_by_key/1e4/foreign", partial(pairs, 10**4, "u4"), {"cupy|torch": None}),
    from_python("eager/select/1e4/foreign", partial(select, 10**4), {"cupy|torch": None}),
    *(
        from_python(f"eager/{name}/new-length", in_pool(partial(changing_length, *forms)), {SAME: 0.77}, calls=2)
        for name, forms in CHANGING.items()
    ),
    from_python("cupy.empty", cupy_empty, {"rmm": 4, "cupy": 1.0}, calls=4),
    from_python("cupy/small-arrays", small_arrays, {"cupy": 0.98}, calls=10),
]
