"""Cell lists and neighbour counts for particles that are born and die at every step. Runs on the host too.

Particles cross a square. They die when they leave it or grow old, and bear a child at each of two ages.
"""

import numpy as np

import poolalgo as pa

SIZE, RADIUS, LIFETIME = 4096, 128, 12
WIDTH = SIZE // RADIUS + 2  # In cells, with an empty one on each side so that every cell has eight around it.
CANDIDATES = 32  # Room, for each particle on average, for those in one row of three cells.


def count_near(x, y, cell, first_of_cell, shift):
    """For each particle, how many lie within the radius in the three cells around `cell + shift`."""
    first = pa.gather(first_of_cell, pa.transform(lambda cell: cell + shift - 1, cell))
    last = pa.gather(first_of_cell, pa.transform(lambda cell: cell + shift + 2, cell))
    owner, rank = pa.expand(pa.transform(lambda first, last: last - first, first, last), CANDIDATES * cell.capacity)
    other = pa.transform(lambda first, rank: first + rank, pa.gather(first, owner), rank)
    pairs = *pa.gather((x, y), owner), *pa.gather((x, y), other)
    near = pa.transform(lambda x, y, u, v: (x - u) * (x - u) + (y - v) * (y - v) < RADIUS**2, *pairs)
    return pa.bincount(pa.select(owner, near), cell.capacity)


def build(start, capacity):
    """Returns a function that queues more steps, and returns a Future of the particles and their neighbour counts."""
    particles = pa.Vector(capacity, ("i4",) * 5)
    particles.extend(start)
    x, y, *_ = particles

    def step():
        pa.transform(lambda x, y, vx, vy, age: (x + vx, y + vy, vx, vy, age + 1), particles, out=particles)
        parents = pa.select(particles, lambda x, y, vx, vy, age: (age == 5) | (age == 9))
        particles.extend(pa.transform(lambda x, y, vx, vy, age: (x, y, age - vy, vx, 0 * age), parents))
        pa.select(particles, is_alive, out=particles)

        cell = pa.transform(lambda x, y: (y // RADIUS + 1) * WIDTH + x // RADIUS + 1, x, y)
        pa.sort_by_key(cell, particles, out=(cell, particles))
        first_of_cell = pa.offsets(pa.bincount(cell, WIDTH * WIDTH))
        rows = [count_near(x, y, cell, first_of_cell, shift) for shift in (-WIDTH, 0, WIDTH)]
        # Beside the Vector `cell`, the plain arrays are read up to its count. A particle is not its own neighbour.
        return pa.transform(lambda cell, below, level, above: below + level + above - 1, cell, *rows)

    loop = pa.capture(step)

    def run(steps):
        loop.replay(times=steps)
        return pa.fetch((particles, loop.result))

    return run


def is_alive(x, y, vx, vy, age):
    return (x >= 0) & (x < SIZE) & (y >= 0) & (y < SIZE) & (age < LIFETIME)


def random_particles(n):
    """Columns x, y, vx, vy and age."""
    rng = np.random.default_rng(0)
    ranges = (0, SIZE), (0, SIZE), (-100, 100), (-100, 100), (0, LIFETIME)
    return tuple(rng.integers(low, high, n, dtype="i4") for low, high in ranges)


def main():
    with pa.configure("256MiB"):
        _, neighbours = build(random_particles(1000), capacity=20_000)(steps=20).result()
    print(f"after 20 steps 1,000 particles are {len(neighbours):,}, with {neighbours.mean():.1f} neighbours on average")


if __name__ == "__main__":
    main()
