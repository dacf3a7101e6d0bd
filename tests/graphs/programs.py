"""Random steps for the tests of fusion. A seed fixes a step's calls, however it is run."""

import contextlib
import itertools
import random

import numpy as np

import poolalgo as pa
from tests.support import on_gpu

F4 = np.float32


class World:
    """What outlasts a round. Values with one `tag` have equally many rows, so they can be matched."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed, self.n = seed, int(rng.choice([6, 200, 9000, 70_000]))
        self.arrays = [pa.asarray(rng.normal(size=self.n).astype(F4)) for _ in range(3)]
        self.numbers = [pa.asarray(F4(x)) for x in rng.normal(size=2)]
        self.bank = pa.Vector(self.n, (F4, F4), on_overflow="drop")
        self.vectors = [pa.Vector(room, F4, on_overflow="drop") for room in (self.n, self.n // 2)]
        for _ in range(2):  # The second overflows, so that `dropped` has something to keep or to lose.
            self.bank.extend(tuple(x[: self.n * 2 // 3] for x in self.arrays[:2]))
            self.vectors[0].extend(self.arrays[2][: self.n * 2 // 3])
        self.random = pa.Random(seed)
        self.carry = (self.arrays[0], self.vectors[0]) if seed % 3 == 0 else None
        self.escaped = []

    def step(self, *carried):
        self.escaped.clear()
        writer = Writer(self, random.Random(self.seed))
        writer.write(writer.rng.randint(2, 9))
        for x, _ in writer.temporaries:
            if writer.rng.random() < 0.15:
                self.escaped.append(writer.rng.choice([x, x, x.count]) if isinstance(x, pa.Vector) else x)
        return self.carry and tuple(map(writer.next_for, self.carry))

    def run_eagerly(self):
        result = self.step()
        changed = [
            (pa.copy(new), old) for new, old in zip(result or (), self.carry or (), strict=True) if new is not old
        ]
        for new, old in changed:
            pa.copy(new, out=old)

    def contents(self):
        vectors = self.bank, *self.vectors
        everything = *self.arrays, *self.numbers, *vectors, *(x.dropped for x in vectors), self.random.state
        return pa.to_host((*everything, *self.escaped))


class Writer:
    def __init__(self, world, rng, depth=0):
        self.world, self.rng, self.depth, self.tags = world, rng, depth, itertools.count()
        self.temporaries, self.lazy = [], []
        self.forget_counts()

    def forget_counts(self):
        self.tag_of = {id(x): next(self.tags) for x in (self.world.bank, *self.world.vectors)}
        self.lazy.clear()

    def stored(self):
        """Every column that can be written, with its tag."""
        world, half = self.world, self.world.n // 2
        a, b, _ = world.arrays
        return [
            *((x, "all") for x in world.arrays),
            *((x, "half") for x in (a[:half], a[half:], a[1 : half + 1], b[::2], b[::-1][:half])),
            *((x, "one") for x in world.numbers),
            *((x, self.tag_of[id(world.bank)]) for x in world.bank),
            *((x, self.tag_of[id(x)]) for x in world.vectors),
            *self.temporaries,
        ]

    def pick(self, accept=lambda tag: True, written=False):
        """Mostly one of the latest, as in real programs."""
        recent = [pair for pair in self.temporaries[-2:] + self.lazy[-1:] * (not written) if accept(pair[1])]
        every = [pair for pair in self.stored() + self.lazy * (not written) if accept(pair[1])]
        return self.rng.choice(recent if recent and self.rng.random() < 0.7 else every)

    def like(self, tag, written=False):
        return self.pick(lambda other: other == tag, written)[0]

    def rows(self):
        return self.pick(lambda tag: tag != "one")

    def function(self):
        world, table = self.world, self.rng.choice(self.world.arrays)
        number = self.like("one")
        return self.rng.choice(
            [
                lambda x, y: x * 0.5 + y * 0.25,
                lambda x, y: y - 0.125,
                lambda x, y: x * 0.75,
                lambda x, y: np.clip(x + number, -4, 4),
                lambda x, y: x * 0.5 + world.random.uniform(-1, 1, dtype=F4),
                lambda x, y: pa.gather(table, abs(x * 50).astype("i8") % world.n),
                lambda x, y: ((x + world.bank.count) % 3).astype(F4),
                lambda x, y: x * 0.5 + (pa.gather(world.random.state, 1) % 3).astype(F4),
            ]
        )

    def write(self, calls):
        kinds = [self.transform] * 6 + [self.select] * 2 + [self.pair, self.mapped, self.total, self.total, self.scan]
        kinds += [self.fill, self.copy, self.extend, self.sort, self.scatter, self.forget, self.foreign]
        for _ in range(calls):
            with contextlib.suppress(pa.ArgumentError):  # An overlap, which is refused in every way of running.
                self.rng.choice(kinds + [self.control] * (self.depth < 2))()

    def deliver(self, call, tag):
        """Into a new array, one with the same rows, or a whole Vector."""
        choice = self.rng.random()
        if choice < 0.55:
            self.temporaries.append((call(None), tag))
        elif choice < 0.9 and any(other == tag for _, other in self.stored()):
            call(self.like(tag, written=True))
        elif tag != "one":
            call(vector := self.rng.choice(self.world.vectors))
            keeps_rows = isinstance(tag, int) and vector.capacity == self.world.n
            self.recount(vector, tag if keeps_rows else next(self.tags))

    def recount(self, vector, tag):
        self.tag_of[id(vector)] = tag
        self.lazy.clear()

    def transform(self):
        (x, tag), fn = self.pick(), self.function()
        y = self.like(tag)
        self.deliver(lambda out: pa.transform(fn, x, y, out=out), tag)

    def pair(self):
        (x, tag), fn = self.pick(), self.function()
        y, out = self.like(tag), self.rng.choice([None, self.world.bank])
        if out is None or not isinstance(tag, int):
            self.temporaries += [(z, tag) for z in pa.transform(lambda x, y: (fn(x, y), x - y), x, y)]
        else:
            pa.transform(lambda x, y: (y, fn(x, y)), x, y, out=out)
            self.recount(out, tag)

    def mapped(self):
        x, tag = self.pick()
        self.lazy.append((pa.mapped(self.function(), x, self.like(tag)), tag))

    def select(self):
        (x, tag), fn, bank = self.rows(), self.function(), self.world.bank
        if (choice := self.rng.random()) < 0.4:
            where = self.rng.choice([lambda x, y: fn(x, y) > -0.7, pa.mapped(lambda x: x < 1, bank[0])])
            pa.select(bank, where, out=bank)
            self.recount(bank, next(self.tags))
        elif choice < 0.6:
            pa.select((x, self.like(tag)), lambda x, y: x > -1, out=bank)
            self.recount(bank, next(self.tags))
        else:
            mask = pa.transform(lambda x: x > -0.5, self.like(tag))
            self.deliver(lambda out: pa.select(x, mask, out=out), next(self.tags))

    def total(self):
        x, _ = self.rows()
        self.deliver(lambda out: pa.reduce(pa.transform(lambda x: x * 0.001, x), out=out), "one")

    def scan(self):
        x, tag = self.rows()
        self.deliver(lambda out: pa.scan(pa.transform(lambda x: x * 0.001, x), out=out), tag)

    def sort(self):
        x, tag = self.rows()
        self.deliver(lambda out: pa.sort(x, out=out), tag)

    def copy(self):
        x, tag = self.pick()
        self.deliver(lambda out: pa.copy(x, out=out), tag)

    def fill(self):
        pa.fill(self.pick(written=True)[0], self.rng.choice([0.5, self.like("one")]))

    def extend(self):
        vector, (x, tag) = self.rng.choice(self.world.vectors), self.pick()
        if self.rng.random() < 0.3 and not any(x is lazy for lazy, _ in self.lazy):
            vector.clear()
        self.recount(vector, next(self.tags))
        vector.append(x) if tag == "one" else vector.extend(x)

    def scatter(self):
        x, _ = self.rows()
        places = pa.transform(lambda x: abs(x * 9).astype("i8") % self.world.n, x)
        pa.scatter(x, places, out=self.like("all", written=True), op="max")

    def forget(self):
        """So that its memory is used again."""
        if self.temporaries:
            self.temporaries.pop(self.rng.randrange(len(self.temporaries)))

    def foreign(self):
        x, target = self.like("all", written=True), self.rng.choice(self.world.arrays)
        if on_gpu():  # On the host, NumPy's work is not recorded.
            target += x * F4(0.125)

    def control(self):
        seed, outer = self.rng.random(), [pair for pair in self.temporaries if not isinstance(pair[1], int)]
        flag = self.rng.choice([pa.mapped, pa.transform])(lambda x: x > 0, self.like("one"))

        def body():
            inner = Writer(self.world, random.Random(seed), self.depth + 1)
            inner.temporaries += outer
            inner.write(3)

        pa.cond(flag, body) if self.rng.random() < 0.6 else pa.repeat(body, 2, while_nonzero=flag)
        self.forget_counts()

    def next_for(self, carried):
        is_vector = isinstance(carried, pa.Vector)
        fitting = [x for x, tag in self.temporaries if (isinstance(tag, int) if is_vector else tag == "all")]
        return fitting[-1] if fitting else carried
