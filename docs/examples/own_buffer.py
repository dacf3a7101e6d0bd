"""A structure of arrays, compacted and reordered inside one buffer that you allocated. Runs on the host too."""

import numpy as np

import poolalgo as pa


def allocate(size):
    """Stands for your own allocation: any contiguous array on the device will do."""
    with pa.configure(share=()) as unused:
        xp = unused.xp  # CuPy, or NumPy where there is no GPU.
    return xp.empty(size, "u1")


def build(depth, mass, ids):
    """Returns a function that keeps the heavy rows, orders them by depth, and returns them as a Vector."""
    source = pa.asarray(depth), pa.asarray(mass), pa.asarray(ids)
    rows = pa.Vector(len(depth), (depth.dtype, mass.dtype, ids.dtype))

    def run():
        rows.assign(source)
        pa.select(rows, lambda depth, mass, ids: mass > 0.5, out=rows)
        pa.sort_by_key(rows[0], rows, out=(None, rows))
        return rows

    return run


def all_came_from(buffer, rows, pool):
    """The result lies in the buffer; and the pool, scratch and all, has nothing else and never asked for more."""
    start, stats = pa.pointer(buffer), pool.stats()
    inside = all(start <= pa.pointer(x) <= start + buffer.nbytes - x.nbytes for x in (*rows.data, rows.count))
    return inside and stats.peak <= stats.reserved <= buffer.nbytes and stats.driver_allocations == 0


def main():
    rng, n = np.random.default_rng(0), 100_000
    buffer = allocate(16 << 20)
    with pa.configure(upstream=buffer) as pool:
        rows = build(rng.random(n, "f4"), rng.random(n, "f4"), np.arange(n, dtype="i4"))()
        print(f"kept {pa.to_host(rows.count):,} of {n:,} rows, using at most {pool.stats().peak:,} bytes")
        print(f"every byte came from the buffer: {all_came_from(buffer, rows, pool)}")


if __name__ == "__main__":
    main()
