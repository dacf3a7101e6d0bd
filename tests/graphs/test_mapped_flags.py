"""A flag that is a `mapped` is computed anew wherever it is tested."""

import numpy as np
import pytest

import poolalgo as pa

pytestmark = pytest.mark.usefixtures("pool")


def counter():
    t = pa.zeros((), "i8")
    return t, lambda: pa.transform(lambda t: t + 1, t, out=t)


def below(t, end):
    return pa.mapped(lambda t: t < end, t)


def eagerly(fn):
    fn()


def captured(fn):
    pa.capture(lambda: fn() is None).replay()


@pytest.mark.parametrize("run", [eagerly, captured])
def test_cond_repeat_and_require(run):
    t, advance = counter()
    run(lambda: pa.repeat(advance, pa.mapped(lambda t: t + 50, t), while_nonzero=below(t, 7)))
    for end, expected in ((7, 7), (8, 8)):
        run(lambda end=end: pa.cond(below(t, end), advance))
        assert pa.to_host(t) == expected
    run(lambda: pa.require(below(t, 9), "fine"))
    with pytest.raises(pa.DeviceFault, match="too far"):
        run(lambda: pa.require(below(t, 8), "too far"))
        pa.to_host(t)


def test_replays_with_one_flag_another_and_none():
    t, advance = counter()
    graph = pa.capture(advance)
    for end, rounds in ((40, 40), (40, 0), (41, 1), (None, 100), (150, 9)):
        graph.replay(100, while_nonzero=end and below(t, end))
        assert pa.to_host(graph.rounds) == rounds
    pa.fill(t, 147)
    assert graph.run(100, while_nonzero=below(t, 150)) == 3
    pa.capture(lambda: graph.replay(100, while_nonzero=below(t, 155))).replay()
    assert pa.to_host(t) == 155


def test_a_flag_of_the_graphs_result_holds_until_a_round_has_run():
    x = pa.full(9, 64.0)
    graph = pa.capture(lambda: pa.reduce(pa.transform(lambda x: x / 2, x, out=x), "max"))
    assert graph.run(100, while_nonzero=pa.mapped(lambda most: most > 1, graph.result)) == 6


def test_with_growth_and_after_close(pool):
    log, before = pa.Vector(4, "i8"), pool.stats().in_use
    with pa.capture(lambda: log.append(log.count)) as graph:
        graph.replay(1, while_nonzero=below(log.count, 30))
        assert graph.run(100, while_nonzero=below(log.count, 30), grow=log) == 29
    assert pa.to_host(log).tolist() == list(range(30))
    del graph
    assert pool.stats().in_use <= before + 512


def test_a_fault_in_the_flag_ends_the_loop():
    (t, advance), table = counter(), pa.full(5, 1)
    graph = pa.capture(advance)
    with pytest.raises(pa.DeviceFault, match="index 5 .*round 5"):
        graph.run(100, while_nonzero=pa.mapped(lambda t: pa.gather(table, t), t))
    assert pa.to_host(t) == 5


@pytest.mark.parametrize("column", [lambda: pa.Vector(1, "i4"), lambda: pa.asarray(np.zeros(3))])
def test_it_must_be_one_number(column):
    with pytest.raises(pa.ArgumentError, match="give one number"):
        pa.cond(pa.mapped(abs, column()), lambda: None)
