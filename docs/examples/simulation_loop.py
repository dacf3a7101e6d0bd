"""Frames of many steps of (your kernel, a sort, your kernel), with one download a frame and the host left free.

Items on a ring of 2^32 places push their neighbours away. Pass --full for 100 frames of 10,000 steps.
"""

import argparse
import time

import numpy as np

import poolalgo as pa

SOURCE = r"""
__global__ void update(unsigned* position, const int* force, unsigned* keys, unsigned* ids, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  keys[i] = position[i] += unsigned(force[i]) << 20;
  ids[i] = i;
}

// One warp an item. Its force is the number of neighbours behind it, less the number ahead.
__global__ void all_pairs(const unsigned* keys, const unsigned* ids, int* force, int n, int radius) {
  const int i = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (i >= n) return;
  int total = 0;
  for (int j = threadIdx.x % 32; j < n; j += 32) {
    const int gap = int(keys[i] - keys[j]);
    total += (0 < gap && gap < radius) - (-radius < gap && gap < 0);
  }
  total = __reduce_add_sync(~0u, total);
  if (threadIdx.x % 32 == 0) force[ids[i]] = total;
}
"""
RADIUS = 2**27
update, all_pairs = pa.Kernel(SOURCE, "update"), pa.Kernel(SOURCE, "all_pairs")


def build(start, frames, steps):
    """Returns a function that queues the whole run, and returns a Future of the sorted (keys, ids) for each frame."""
    n = len(start)
    position, force = pa.asarray(start), pa.zeros(n, "i4")
    keys, ids = pa.empty(n, "u4"), pa.empty(n, "u4")

    def step():
        update(-(-n // 128), 128, (position, force, keys, ids, n))
        pa.sort_by_key(keys, ids, out=(keys, ids))
        all_pairs(-(-n // 4), 128, (keys, ids, force, n, RADIUS))

    loop = pa.capture(step)

    def run():
        futures = []
        for _ in range(frames):
            loop.replay(times=steps)  # One launch.
            futures.append(pa.fetch((keys, ids)))
        return futures

    return run


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    frames, steps = (100, 10_000) if parser.parse_args(argv).full else (10, 100)
    with pa.configure("64MiB"), pa.Stream():
        run = build(np.random.default_rng(0).integers(0, 2**32, 256, dtype="u4"), frames, steps)
        began = time.perf_counter()
        futures = run()
        queued = time.perf_counter() - began
        while not futures[-1].done():
            time.sleep(0.001)  # Any other work could go here.
        took = time.perf_counter() - began
        keys, _ = futures[-1].result()
    print(f"{frames} frames of {steps:,} steps took {took:.2f} s; the host spent {queued * 1e3:.1f} ms queueing them")
    print(f"the widest gap on the ring is {np.diff(keys, append=keys[:1]).max() / 2**32:.2%} of it")


if __name__ == "__main__":
    main()
