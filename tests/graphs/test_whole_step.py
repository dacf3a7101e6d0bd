"""Draws, look-ups, fusion, a branch, a carry and growth, all in one program."""

import numpy as np

import poolalgo as pa
from tests.support import assert_same


def test_a_branching_transport_step_agrees_with_numpy(pool):
    x0, e0, depth = np.zeros(200), np.linspace(0.1, 0.9, 200), 125.0
    table = np.linspace(0, 1, 30), 1 + np.linspace(0, 1, 30) ** 2
    energies, cross_sections = map(pa.asarray, table)
    random = pa.Random(seed=1)
    bank = pa.Vector(500, ("f8", "f8"))
    bank.extend((x0, e0))
    log = pa.Vector(10_000, ("i8", "i8"))

    def fly(x, e):
        return x + random.exponential() / np.interp(e, energies, cross_sections)

    def step(t):
        x, e = bank
        pa.transform(fly, x, e, out=x)
        pa.select(bank, lambda x, e: x < depth, out=bank)
        bank.extend(pa.select(bank, lambda x, e: random.uniform() < 0.02))
        pa.cond(pa.mapped(lambda t: t % 100 == 0, t), lambda: log.append((t, bank.count)))
        return pa.transform(lambda t: t + 1, t)

    loop = pa.capture(step, carry=pa.zeros((), "i8"))
    rounds = loop.run(1_000_000, while_nonzero=bank, grow=bank, progress=True)

    twin, x, e, counts = pa.Random(seed=1), x0, e0, []
    while len(x):
        x = x + pa.to_host(twin.exponential(size=len(x))) / np.interp(e, *table)
        x, e = x[x < depth], e[x < depth]
        splits = pa.to_host(twin.uniform(size=len(x))) < 0.02
        x, e = np.append(x, x[splits]), np.append(e, e[splits])
        counts.append(len(x))
    assert rounds == len(counts) == pa.to_host(loop.result) and bank.capacity >= 4000
    assert_same(pa.to_host(log), (np.arange(0, rounds, 100), np.array(counts[::100])))
    first_launch = str(loop).splitlines()[1]
    assert "transform (" in first_launch and "select (" in first_launch
