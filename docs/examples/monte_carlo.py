"""Monte Carlo transport through a slab, with no CUDA C++. Runs on the host too.

In each round a particle flies to its next collision, over a distance that depends on its energy. There it is absorbed,
or it scatters and loses some energy. The tally counts the scatterings at each depth.
"""

import numpy as np

import poolalgo as pa

DEPTH, CELLS = 64.0, 64
ABSORBED = 0.01  # The share of collisions.
LEAST_KEPT = 0.9  # The share of its energy that a particle keeps at a collision.
ENERGIES = np.geomspace(1e-4, 1, 256)
CROSS_SECTIONS = 0.5 + 0.1 / np.sqrt(ENERGIES) + 0.3 * np.sin(9 * np.log(ENERGIES)) ** 2  # Made up, with resonances.


class Slab:
    def __init__(self, particles, seed=1):
        self.random, self.table = pa.Random(seed), (pa.asarray(ENERGIES), pa.asarray(CROSS_SECTIONS))
        self.bank = pa.Vector(particles, ("f8", "f8", "f8"))  # Depth, direction and energy.
        self.bank.extend(source(particles))
        self.tally = pa.zeros(CELLS, "i8")
        self.loop = pa.capture(self.step)

    def fly(self, x, direction, energy):
        return x + direction * self.random.exponential() / np.interp(energy, *self.table)

    def scatter(self, energy):
        return self.random.uniform(-1, 1), energy * self.random.uniform(LEAST_KEPT, 1)

    def survives(self, x, direction, energy):
        return (x >= 0) & (x < DEPTH) & (self.random.uniform() >= ABSORBED)

    def step(self):
        x, direction, energy = self.bank
        pa.transform(self.fly, self.bank, out=x)
        pa.transform(self.scatter, energy, out=(direction, energy))
        pa.select(self.bank, self.survives, out=self.bank)
        cell = pa.transform(lambda x: (x * (CELLS / DEPTH)).astype("i4"), x)
        pa.transform(np.add, self.tally, pa.bincount(cell, CELLS), out=self.tally)


def source(particles):
    """They start in the middle, evenly in all directions."""
    return np.full(particles, DEPTH / 2), np.linspace(-1, 1, particles), np.ones(particles)


def main(particles=20_000):
    with pa.configure():
        slab = Slab(particles)
        print(slab.loop)
        rounds = slab.loop.run(10_000, while_nonzero=slab.bank)
        print(f"the last of {particles:,} particles ended in round {rounds}")
        print("scatterings, by eighths of the slab:", pa.to_host(slab.tally).reshape(8, -1).sum(axis=1))


if __name__ == "__main__":
    main()
