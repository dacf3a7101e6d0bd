"""uint64 keys and uint32 values that other code allocated, sorted in place through their addresses."""

import cupy
import numpy as np

import poolalgo as pa

SOURCE = r"""
extern "C" __global__ void fill(unsigned long long* keys, unsigned* values, unsigned n) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) keys[i] = i * 0x9e3779b97f4a7c15ull, values[i] = i;
}

extern "C" __global__ void rank(const unsigned* values, unsigned* ranks, unsigned n) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) ranks[values[i]] = i;
}
"""


class OtherCode:
    """Knows nothing of poolalgo. Its memory comes straight from cudaMalloc, and it has a stream of its own."""

    def __init__(self, n):
        self.n = n
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.keys, self.values, self.ranks = (cupy.cuda.Memory(size * n) for size in (8, 4, 4))
        self.kernels = {name: cupy.RawKernel(SOURCE, name) for name in ("fill", "rank")}

    def launch(self, name, *memory):
        args = *(np.uint64(block.ptr) for block in memory), np.uint32(self.n)
        self.kernels[name]((-(-self.n // 256),), (256,), args, stream=self.stream)


def build(n):
    """Returns a function that queues fill, sort and rank, and returns a Future of (keys, values, ranks)."""
    other = OtherCode(n)
    keys = pa.from_pointer(other.keys.ptr, n, "u8", owner=other)
    values = pa.from_pointer(other.values.ptr, n, "u4", owner=other)
    ranks = pa.from_pointer(other.ranks.ptr, n, "u4", owner=other)

    def run():
        other.launch("fill", other.keys, other.values)
        pa.sort_by_key(keys, values, out=(keys, values), stream=other.stream)  # Only scratch comes from the pool.
        other.launch("rank", other.values, other.ranks)
        return pa.fetch((keys, values, ranks), stream=other.stream)

    return run


def main():
    with pa.configure("64MiB"):
        keys, _, ranks = build(1_000_000)().result()
    print(f"sorted {len(keys):,} pairs where they lay; the first five items went to {ranks[:5].tolist()}")


if __name__ == "__main__":
    main()
