"""CuPy's CUB-backed calls and a cuda.compute sort take their temporary storage from the pool. Needs a GPU."""

import gc

import cupy
import numpy as np
from cuda import compute

import poolalgo as pa


def step(keys: cupy.ndarray, ordered: cupy.ndarray) -> cupy.ndarray:
    # cuda.compute says how much it needs, and takes any device array for it. CuPy's arrays come from the pool.
    arrays = {"d_in_keys": keys, "d_out_keys": ordered, "d_in_values": None, "d_out_values": None}
    sort = compute.make_radix_sort(**arrays, order=compute.SortOrder.ASCENDING)
    with pa.tag("cuda.compute"):
        scratch = cupy.empty(sort(temp_storage=None, **arrays, num_items=keys.size), "u1")
    sort(temp_storage=scratch, **arrays, num_items=keys.size)
    return cupy.cumsum(ordered[:1000], dtype="i8") + keys.max()  # CuPy finds the pool by itself.


def main() -> None:
    with pa.configure() as pool:
        data = np.random.default_rng(0).integers(1 << 20, size=1_000_000, dtype="i4")
        keys, ordered = pa.asarray(data), pa.empty(data.size, "i4")
        step(keys, ordered)  # The first round compiles, and the pool grows.
        gc.collect()
        before = pool.stats().allocations
        with pa.audit() as found:
            for _ in range(10):
                result = step(keys, ordered)
        assert (pa.to_host(result) == np.sort(data)[:1000].cumsum() + data.max()).all()
        served = pool.stats().allocations - before
        print(f"{served} allocations from the pool, and {len(found.driver_allocations)} from the driver")


if __name__ == "__main__":
    main()
