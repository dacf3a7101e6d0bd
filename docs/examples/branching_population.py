"""A population that outgrows its Vector a thousandfold. Runs on the host too.

Each individual is a 64-bit number that decides whether it has no, one or two children, and what their numbers are. A
generation at most doubles, so it always fits a Vector that was at most half full.
"""

import numpy as np

import poolalgo as pa


def scrambled(x):
    x = (x ^ (x >> 31)) * np.uint64(0x9E3779B97F4A7C15)
    return x ^ (x >> 29)


def children(x):
    """None for one in eight, and two for five in eight."""
    return (x % 8 > 0).astype("i4") + (x % 8 > 2)


def generation(population):
    parent, rank = pa.expand(pa.transform(children, population), population.capacity)
    return pa.transform(lambda x, rank: scrambled(x + rank.astype("u8") + 1), pa.gather(population, parent), rank)


def simulate(founders, generations, progress=False):
    """The last generation, and how many generations there were before it died out."""
    population = pa.Vector(2 * len(founders), "u8")
    population.extend(founders)
    with pa.capture(generation, carry=population) as loop:
        return population, loop.run(generations, while_nonzero=population, grow=population, progress=progress)


def main():
    with pa.configure():
        population, _ = simulate(np.arange(16, dtype="u8"), generations=22, progress=True)
        print(f"16 founders became {pa.to_host(population.count):,}, in a Vector of {population.capacity:,}")


if __name__ == "__main__":
    main()
