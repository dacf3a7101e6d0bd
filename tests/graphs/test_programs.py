"""Random nested programs give the same bits in NumPy, eagerly and captured."""

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, on_gpu

ITEMS, CAPACITY, ARRAYS, MAX_DEPTH = 33, 48, 3, 3
KINDS = "mix scan sort rotate fill tally append prune clear extend cond cond repeat until replay".split()  # noqa: SIM905


def draw(rng, depth=0):
    """A list of statements. Each is a kind, three small numbers, and the lists inside it."""

    def statement():
        kind = rng.choice(KINDS if depth < MAX_DEPTH else KINDS[: KINDS.index("cond")])
        inner = {"cond": rng.integers(1, 3), "repeat": 1, "until": 1, "replay": 1}.get(kind, 0)
        return kind, *map(int, rng.integers(ARRAYS, size=3)), [draw(rng, depth + 1) for _ in range(inner)]

    return [statement() for _ in range(rng.integers(1, 7 - 2 * min(depth, 2)))]


def times_of(k, inner):
    """Enough for several trips where the body is short."""
    return [0, 2, 19 if not any(statement[-1] for statement in inner[0]) else 3][k]


def in_numpy(program, s):
    x, t = s["arrays"], s["t"]
    for kind, i, j, k, inner in program:
        if kind == "mix":
            x[i] = (x[j] * 5 + x[k] + t[0]) % 1009
        elif kind == "scan":
            x[i] = np.cumsum(x[j]) % 1009
        elif kind == "sort":
            x[i] = np.sort(x[j])
        elif kind == "rotate":
            x[i] = x[j][x[k] % ITEMS]
        elif kind == "fill":
            x[i] = np.concatenate([np.full(5, t[0]), x[i][5:]])
        elif kind == "tally":
            t[0] = (t[0] + x[i].sum() + sum(s["rows"]) + 1) % 997
        elif kind in ("append", "extend"):
            s["rows"] = [*s["rows"], *([t[0]] if kind == "append" else x[i][x[i] % 7 == k])][:CAPACITY]
        elif kind in ("prune", "clear"):
            s["rows"] = [row for row in s["rows"] if row % 3 != k and kind == "prune"]
        elif kind == "cond":
            holds = bool(s["rows"]) if k == 0 else (t[0] + x[i][j]) % 2 == 0
            in_numpy(inner[0] if holds else inner[1] if inner[1:] else [], s)
        else:
            rounds, times = 0, t[0] % 4 if kind == "repeat" and j == 0 else times_of(k, inner)
            while rounds < times and (kind != "until" or t[0] % 5):
                in_numpy(inner[0], s)
                rounds += 1
            t[0] += rounds


class Device:
    def __init__(self, start, embeds):
        self.arrays, self.t = [pa.asarray(x.copy()) for x in start], pa.full((), 1)
        self.rows, self.embeds, self.graphs = pa.Vector(CAPACITY, "i8", on_overflow="drop"), embeds, {}

    def prepare(self, program):
        """Capture the bodies that are replayed, the innermost first."""
        for kind, *_, inner in program:
            for body in inner:
                self.prepare(body)
            if kind == "replay" and self.embeds:
                self.graphs[id(inner[0])] = pa.capture(self.run, inner[0])

    def run(self, program):
        for statement in program:
            self.statement(*statement)

    def statement(self, kind, i, j, k, inner):
        x, t, rows = self.arrays, self.t, self.rows
        bodies = [lambda body=body: self.run(body) for body in inner]
        if kind == "mix":
            pa.transform(lambda a, b: (a * 5 + b + t) % 1009, x[j], x[k], out=x[i])
        elif kind == "scan":
            pa.transform(lambda a: a % 1009, pa.scan(x[j]), out=x[i])
        elif kind == "sort":
            pa.sort(x[j], out=x[i])
        elif kind == "rotate":
            pa.gather(x[j], modulo(x[k], ITEMS), out=x[i])
        elif kind == "fill":
            pa.fill(x[i][:5], t)
        elif kind == "tally":
            pa.transform(lambda t, a, b: (t + a + b + 1) % 997, t, pa.reduce(x[i]), pa.reduce(rows), out=t)
        elif kind == "append":
            rows.append(t)
        elif kind == "extend":
            rows.extend(pa.select(x[i], lambda a: a % 7 == k))
        elif kind == "prune":
            pa.select(rows, lambda row: row % 3 != k, out=rows)
        elif kind == "clear":
            rows.clear()
        elif kind == "cond":
            pa.cond(rows if k == 0 else pa.transform(lambda t, a: (t + a) % 2 == 0, t, x[i][j, ...]), *bodies)
        else:
            pa.transform(lambda t, rounds: t + rounds, t, self.loop(kind, j, times_of(k, inner), inner[0]), out=t)

    def loop(self, kind, j, times, body):
        if graph := self.graphs.get(id(body)):
            graph.replay(times)
            return graph.rounds
        if kind != "until":
            return pa.repeat(lambda: self.run(body), modulo(self.t, 4) if kind == "repeat" and j == 0 else times)
        flag = modulo(self.t, 5)
        return pa.repeat(lambda: (self.run(body), modulo(self.t, 5, out=flag)), times, while_nonzero=flag)


def modulo(x, n, **options):
    return pa.transform(lambda x: x % n, x, **options)


def ending(x, add, picks):
    """What the step returns: for each array, one of them as it is, or one of two new sums."""
    choices = [*x, *(add(x[picks[i] % ARRAYS], x[i]) for i in range(2))]
    return tuple(choices[pick] for pick in picks)


@pytest.mark.parametrize("seed", range(40))
def test_captured_and_eager_runs_agree_with_numpy(pool, seed):
    rng = np.random.default_rng(seed)
    program, picks, start = (
        draw(rng),
        rng.integers(ARRAYS + 2, size=ARRAYS),
        list(rng.integers(1000, size=(ARRAYS, ITEMS))),
    )
    replays = [1, 2, 35 if on_gpu() or not any(statement[-1] for statement in program) else 3]
    model, eager, looped = {"arrays": list(start), "t": [1], "rows": []}, Device(start, False), Device(start, True)

    def step(device):
        device.run(program)
        return ending(device.arrays, lambda a, b: pa.transform(lambda a, b: (a + b) % 1009, a, b), picks)

    looped.prepare(program)
    graph = pa.capture(lambda *arrays: step(looped), carry=tuple(looped.arrays))
    for times in replays:
        graph.replay(times)
        for _ in range(times):
            eager.arrays = list(map(pa.copy, step(eager)))
            in_numpy(program, model)
            model["arrays"] = list(ending(model["arrays"], lambda a, b: (a + b) % 1009, picks))
        expected = tuple(model["arrays"]), np.int64(model["t"][0]), np.array(model["rows"], "i8")
        for device in (eager, looped):
            assert_same(pa.to_host((tuple(device.arrays), device.t, device.rows)), expected)
