"""Breadth-first search as one launch: a device loop that ends when the frontier is empty. Runs on the host too.

It searches the edges of a triangle mesh from vertex 0: a .npy file of vertex numbers with shape (n, 3), or a grid.
"""

import argparse

import numpy as np

import poolalgo as pa


def build(triangles, source=0):
    """Returns a function that queues a search, and returns a Future of the distances (-1: not reached) and rounds."""
    n = int(triangles.max()) + 1
    here, there = triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()
    tails, heads = pa.asarray(np.concatenate([here, there]), "i4"), pa.asarray(np.concatenate([there, here]), "i4")
    _, neighbours = pa.sort_by_key(tails, heads)
    degree = pa.bincount(tails, n)
    first_edge = pa.offsets(degree)
    distance, level, frontier = pa.empty(n, "i4"), pa.zeros((), "i4"), pa.Vector(n, "i4")

    def step():
        pa.scatter(level, frontier, out=distance)
        pa.transform(lambda level: level + 1, level, out=level)
        owner, rank = pa.expand(pa.gather(degree, frontier), len(neighbours))  # One item for each edge that leaves.
        edges = pa.transform(lambda first, rank: first + rank, pa.gather(first_edge, pa.gather(frontier, owner)), rank)
        reached = pa.gather(neighbours, edges)
        is_new = pa.transform(lambda distance: distance < 0, pa.gather(distance, reached))
        pa.unique(pa.select(reached, is_new), out=frontier)

    loop = pa.capture(step)

    def run():
        pa.copy(pa.full(n, -1, "i4"), out=distance)
        pa.copy(pa.zeros((), "i4"), out=level)
        frontier.assign(pa.full(1, source, "i4"))
        loop.replay(times=n, while_nonzero=frontier)
        return pa.fetch((distance, loop.rounds))

    return run


def grid(side):
    corner = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    return np.concatenate([corner + np.array([0, 1, side]), corner + np.array([1, side, side + 1])])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triangles", nargs="?")
    path = parser.parse_args(argv).triangles
    try:
        triangles = np.lib.format.open_memmap(path, "r") if path else grid(100)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    if triangles.shape[1:] != (3,) or triangles.dtype.kind not in "iu" or not triangles.size or triangles.min() < 0:
        parser.error(f"{path} must hold vertex numbers from 0, with shape (n, 3)")
    with pa.configure():
        distance, rounds = build(triangles)().result()
    print(f"reached {(distance >= 0).sum():,} of {len(distance):,} vertices in {rounds} rounds, with one launch")


if __name__ == "__main__":
    main()
