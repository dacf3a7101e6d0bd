"""2 blocks of 128 threads keep only some of their results: by push_back, and by flags and select.

Pushing is one kernel, and leaves the rows in any order. Selecting keeps their order, and runs on the host too.
"""

import poolalgo as pa

SOURCE = r"""
#include <poolalgo/vector.cuh>

__global__ void keep_small(poolalgo::vector<int, int> kept, int limit) {
  const int id = blockIdx.x * blockDim.x + threadIdx.x;
  const int result = id * id % 101;
  if (result < limit) kept.push_back(id, result);
}
"""
keep_small = pa.Kernel(SOURCE, "keep_small")


def by_push(limit):
    """The (ids, results) below the limit, as Vectors."""
    kept = pa.Vector(256, ("i4", "i4"))
    keep_small(2, 128, (kept, limit))
    return pa.sort_by_key(*kept)  # Straight on: nobody asks how many there are.


def by_select(limit):
    """The same, from a result and a flag for every thread."""
    ids = pa.arange(256, dtype="i4")
    results, flags = pa.transform(lambda id: (id * id % 101, id * id % 101 < limit), ids)
    return pa.select((ids, results), flags)


def main():
    with pa.configure("16MiB") as pool:
        for way in (by_select,) if pool.device == "cpu" else (by_push, by_select):
            ids, _ = pa.to_host(way(30))
            print(f"{way.__name__} kept {len(ids)} of 256 results, from threads {ids[:8].tolist()}...")


if __name__ == "__main__":
    main()
