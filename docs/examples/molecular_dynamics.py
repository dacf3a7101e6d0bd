"""Soft discs in a periodic box, with a neighbour list that is rebuilt on demand, and a log. Runs on the host too.

The list has the pairs within RADIUS + SKIN. It holds until some disc has moved half the skin, and only the device knows
when that is.
"""

import numpy as np

import poolalgo as pa

RADIUS, SKIN, STIFFNESS, DT = 1.0, 0.4, 50.0, 0.005
REACH = RADIUS + SKIN
LOG_EVERY = 100
CANDIDATES, NEIGHBOURS = 40, 16  # Room for each disc, on average.


class Discs:
    def __init__(self, position, velocity, size, max_steps):
        self.n, self.size = len(position[0]), size
        self.position, self.velocity = tuple(map(pa.asarray, position)), tuple(map(pa.asarray, velocity))
        self.listed_at, self.rebuilds = pa.copy(self.position), pa.zeros((), "i8")
        self.pairs = pa.Vector(NEIGHBOURS * self.n, ("i8", "i8"))
        self.log = pa.Vector(max_steps // LOG_EVERY, ("i8", "f8"))  # The step, and the kinetic energy.
        self.rebuild()
        self.loop = pa.capture(self.step, carry=pa.zeros((), "i8"))

    def step(self, t):
        state = self.position + self.velocity
        pa.transform(lambda x, y, u, v: (x + u * DT, y + v * DT), state, out=self.position)
        moved = pa.transform(lambda x, y, a, b: np.hypot(x - a, y - b) > SKIN / 2, self.position, self.listed_at)
        pa.cond(pa.reduce(moved, "max"), self.rebuild)

        forces = pa.transform(repulsion, self.gaps(*self.pairs))
        totals = tuple(pa.bincount(self.pairs[0], self.n, weights=force) for force in forces)
        pa.transform(lambda u, v, f, g: (u + f * DT, v + g * DT), self.velocity, totals, out=self.velocity)

        t = pa.transform(lambda t: t + 1, t)
        pa.cond(pa.transform(lambda t: t % LOG_EVERY == 0, t), lambda: self.log.append((t, self.energy())))
        return t

    def energy(self):
        return pa.reduce(pa.transform(lambda u, v: (u * u + v * v) / 2, self.velocity))

    def gaps(self, i, j):
        """From each disc `j` to the nearest image of disc `i`."""

        def nearest(gap):
            return gap - self.size * np.rint(gap / self.size)

        ends = pa.gather(self.position, i), pa.gather(self.position, j)
        return pa.transform(lambda x, y, a, b: (nearest(x - a), nearest(y - b)), *ends)

    def rebuild(self):
        """Sort the discs into cells, and try each against all in the nine cells around it."""
        width = int(self.size // REACH)

        def cell_at(x, y, dx=0, dy=0):
            column, row = (np.floor(z * (width / self.size)).astype("i8") for z in (x, y))
            return (row + dy) % width * width + (column + dx) % width

        cell = pa.transform(cell_at, self.position)
        members, sizes = pa.argsort(cell, dtype="i8"), pa.bincount(cell, width * width, dtype="i8")
        visits = pa.arange(9 * self.n)
        visitor = pa.gather(self.position, pa.transform(lambda k: k // 9, visits))
        visited = pa.transform(lambda x, y, k: cell_at(x, y, k % 3 - 1, k // 3 % 3 - 1), visitor, visits)
        visit, rank = pa.expand(pa.gather(sizes, visited), CANDIDATES * self.n, dtype="i8")
        first = pa.gather(pa.offsets(sizes), pa.gather(visited, visit))
        i, place = pa.transform(lambda k, first, rank: (k // 9, first + rank), visit, first, rank)
        j = pa.gather(members, place)
        is_near = pa.transform(lambda dx, dy, i, j: (np.hypot(dx, dy) < REACH) & (i != j), self.gaps(i, j), i, j)
        pa.select((i, j), is_near, out=self.pairs)
        pa.copy(self.position, out=self.listed_at)
        pa.transform(lambda n: n + 1, self.rebuilds, out=self.rebuilds)


def repulsion(dx, dy):
    distance = np.hypot(dx, dy)
    scale = STIFFNESS * np.maximum(RADIUS - distance, 0) / distance
    return dx * scale, dy * scale


def lattice(side):
    """Positions, velocities, and the size of the box."""
    spacing, rng = 1.1, np.random.default_rng(0)
    position = np.mgrid[:side, :side].reshape(2, -1) * spacing
    return position, rng.normal(size=position.shape), side * spacing


def main():
    with pa.configure("256MiB"):
        discs = Discs(*lattice(30), max_steps=500)
        discs.loop.run(500)
        (steps, energies), rebuilds = pa.to_host((discs.log, discs.rebuilds))
    for step, energy in zip(steps, energies, strict=True):
        print(f"step {step}: kinetic energy {energy:.1f}")
    print(f"the list was built {rebuilds} times")


if __name__ == "__main__":
    main()
