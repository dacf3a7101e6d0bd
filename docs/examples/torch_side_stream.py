"""PyTorch tensors on a side stream, sorted and filtered in a pool that PyTorch allocates from too."""

import numpy as np
import torch

import poolalgo as pa


def build(logits, threshold):
    """Returns a function that queues the work, and returns a Future of the (scores, ids) kept and their total."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        logits = torch.as_tensor(logits, device="cuda")

    def run():
        with torch.cuda.stream(side):
            scores, ids = logits * 2, torch.arange(len(logits), device="cuda")
            count = torch.full((1,), len(logits), dtype=torch.int64, device="cuda")
            best = pa.Vector.wrap((scores, ids), count, stream=side)  # The tensors themselves, with no copy.
            pa.select(best, lambda score, id: score > threshold, out=best, stream=side)
            pa.sort_by_key(*best, descending=True, out=best, stream=side)

            # PyTorch goes on with the count still on the device. scores[:count] would wait for it.
            valid = torch.arange(len(logits), device="cuda") < count
            total = torch.where(valid, scores, 0).sum()
            return pa.fetch((best, total), stream=side)

    return run


def main():
    pool = pa.configure("256MiB", share=("cupy", "torch"))  # Before PyTorch's first use of the GPU, and for good.
    (scores, ids), total = build(np.random.default_rng(0).standard_normal(1_000_000, "f4"), 6.0)().result()
    print(f"kept {len(scores):,} scores that add up to {total:.1f}; the best is {scores[0]:.2f}, of item {ids[0]}")
    print(f"PyTorch and poolalgo together used at most {pool.stats().peak:,} bytes")


if __name__ == "__main__":
    main()
