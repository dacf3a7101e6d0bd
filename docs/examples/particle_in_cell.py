"""Two beams of electrons that run through each other, by particle-in-cell, with no CUDA C++. Runs on the host too.

Space is a ring, in units of a cell. A step shares each particle's charge between the two nearest nodes, sums the charge
to get the field, and pushes the particles with the field at their places. A ripple grows until it traps the beams.
"""

import numpy as np

import poolalgo as pa

CELLS, DT, SPEED = 64, 0.1, 6.0


def two_beams(n):
    even = (np.arange(n) + 0.5) * CELLS / n
    return (even + 0.01 * np.sin(2 * np.pi * even / CELLS)) % CELLS, SPEED * (-1.0) ** np.arange(n)


def place(x):
    """The node to the left, and the shares of that node and the next."""
    left = np.floor(x)
    return left.astype("i4") % CELLS, 1 - (x - left), x - left


def field_of(x, nodes):
    node, left_share, right_share = pa.mapped(place, x)
    own, passed_on = (pa.bincount(node, CELLS, weights=share) for share in (left_share, right_share))
    electrons = pa.mapped(lambda i, own: own + pa.gather(passed_on, (i - 1) % CELLS), nodes, own)
    charge = pa.mapped(lambda electrons: 1 - electrons * (CELLS / len(x)), electrons)
    sums = pa.scan(charge)
    total = pa.reduce(sums)
    return pa.transform(lambda sum, charge: (CELLS * sum - total) / CELLS - charge / 2, sums, charge)


def step(x, v, nodes, energies):
    field = field_of(x, nodes)
    energies.append(pa.reduce(pa.mapped(lambda e: e * e / 2, field)))

    def push(x, v):
        node, left_share, right_share = place(x)
        v = v - DT * (left_share * pa.gather(field, node) + right_share * pa.gather(field, (node + 1) % CELLS))
        return (x + DT * v) % CELLS, v

    return pa.transform(push, x, v)


def build(x, v, max_steps):
    """The loop, whose result is the particles, and the log of the field's energy."""
    energies = pa.Vector(max_steps, "f8")
    return pa.capture(step, pa.arange(CELLS), energies, carry=(pa.asarray(x), pa.asarray(v))), energies


def main(particles=20_000, steps=300):
    with pa.configure():
        loop, energies = build(*two_beams(particles), steps)
        loop.replay(steps)
        log = pa.to_host(energies)
        print(f"the field's energy grew from {log[0]:.1e} to {log.max():.1e} in {log.argmax()} steps")


if __name__ == "__main__":
    main()
