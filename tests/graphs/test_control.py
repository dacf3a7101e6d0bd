"""cond, repeat and require, and a replay inside a capture."""

import gc
import types

import numpy as np
import pytest

import poolalgo as pa
from tests.graphs.steps import add, bump, captured, counters, eagerly, is_multiple, number
from tests.support import assert_same, held, on_gpu, vector_of

pytestmark = pytest.mark.usefixtures("pool")
both_ways = pytest.mark.parametrize("run", [eagerly, captured])


@both_ways
def test_cond_takes_one_side_in_each_round(run):
    t, thirds, others, sixths = counters(4)

    def on_thirds():
        bump(thirds)
        pa.cond(is_multiple(t, 2), lambda: bump(sixths))

    def step():
        bump(t)
        assert pa.cond(is_multiple(t, 3), on_thirds, lambda: bump(others)) is None

    run(step, 20)
    assert list(map(number, (thirds, others, sixths))) == [6, 14, 3]


@both_ways
@pytest.mark.parametrize(
    ("flag", "holds"),
    [
        (np.float32(-0.0), False),
        (np.float16("nan"), True),
        (np.uint8(0), False),
        (np.int64(2**40), True),
        ([True], True),
    ],
)
def test_what_counts_as_true(run, flag, holds):
    (ran,), flag = counters(1), pa.asarray(flag)
    run(lambda: pa.cond(flag, lambda: bump(ran)), 1)
    assert number(ran) == holds


@both_ways
def test_a_side_that_clears_its_flag_does_not_start_the_other(run):
    flag, thens, elses = counters(3)
    run(lambda: pa.cond(flag, lambda: (bump(thens), bump(flag, -1)), lambda: (bump(elses), bump(flag, 2))), 9)
    assert (number(thens), number(elses)) == (6, 3)


@both_ways
def test_a_branch_may_allocate_and_use_vectors(run):
    (t,), work, log = counters(1), vector_of(np.arange(3), 10), pa.Vector(10, "i8")

    def drain():
        log.append(pa.reduce(pa.sort(add(work, t))))
        pa.select(work, lambda x: x > t, out=work)

    run(lambda: (pa.cond(work, drain), bump(t)), 5)
    assert pa.to_host(log).tolist() == [3, 5, 4]


@both_ways
def test_empty_branches_and_bodies(run):
    t, rounds = counters(2)
    run(lambda: (pa.cond(t, lambda: None, lambda: None), pa.copy(pa.repeat(lambda: None, 19), out=rounds), bump(t)), 2)
    assert (number(t), number(rounds)) == (2, 19)


@both_ways
@pytest.mark.parametrize("times", [0, 1, 2, 15, 16, 17, 40])
@pytest.mark.parametrize("kind", [None, "i8", "i2", "u4"])
def test_repeat_counts_its_rounds(run, times, kind):
    x, rounds = counters(2)
    given = times if kind is None else pa.asarray(np.array(times, kind))
    run(lambda: pa.copy(pa.repeat(lambda: bump(x), given), out=rounds), 3)
    assert (number(x), number(rounds)) == (3 * times, times)


@both_ways
def test_repeat_reads_its_cap_once_and_takes_a_negative_one_as_none(run):
    times, rounds = pa.asarray(3), pa.Vector(3, "i8")
    run(lambda: rounds.append(pa.repeat(lambda: bump(times, -2), times)), 2)
    assert pa.to_host(rounds).tolist() == [3, 0]


@both_ways
@pytest.mark.parametrize("cap", [1, 8, 21])
def test_repeat_ends_on_its_flag_in_the_very_round(run, cap):
    (t, left), rounds = counters(2), pa.Vector(30, "i8")

    def step():
        pa.copy(t, out=left)
        rounds.append(pa.repeat(lambda: bump(left, -1), cap, while_nonzero=left))
        bump(t)

    run(step, 30)
    assert pa.to_host(rounds).tolist() == [min(t, cap) for t in range(30)]


@both_ways
def test_loops_and_branches_nest(run):
    t, hits = counters(2)

    def level(depth):
        if depth == 0:
            return bump(hits)
        bump(t)
        pa.cond(is_multiple(t, 2), lambda: pa.repeat(lambda: level(depth - 1), 2), lambda: level(depth - 1))

    def model(depth, t=0, hits=0):
        if depth == 0:
            return t, hits + 1
        t += 1
        for _ in range(2 - t % 2):
            t, hits = model(depth - 1, t, hits)
        return t, hits

    run(lambda: level(4), 2)
    assert (number(t), number(hits)) == model(4, *model(4))


def test_an_inner_loop_keeps_what_its_body_frees():
    total, parts = pa.zeros(4, "i8"), []

    def body():
        pa.transform(lambda a, b: a + b, total, parts.pop(), out=total)
        pa.full(4, 1000)

    def step():
        parts.append(pa.arange(4))
        pa.repeat(body, 3)

    captured(step, 1)
    assert pa.to_host(total).tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("nest", [lambda flag, fn: pa.cond(flag, fn), lambda flag, fn: pa.repeat(fn, flag)])
@pytest.mark.parametrize(
    ("escape", "text"),
    [
        (lambda s: setattr(s, "new", add(s.a, 1)), r"assigns to s\.new"),
        (lambda s: setattr(s, "a", add(s.a, 1)), r"assigns to s\.a"),
        (lambda s: setattr(s, "a", s.b), r"assigns to s\.a"),
        (lambda s: s.hide(add(s.a, 1)), "leaves a new array behind"),
    ],
)
def test_nothing_that_a_branch_makes_or_assigns_outlasts_it(pool, nest, escape, text):
    s = types.SimpleNamespace(a=pa.zeros(3), b=pa.zeros(3), hide=[].append)
    (flag,) = counters(1)
    with pytest.raises(pa.StateError, match=text):
        pa.capture(lambda: nest(flag, lambda: escape(s)))


def test_garbage_in_a_branch_is_no_escape():
    (x,) = counters(1)

    def branch():
        cycle = [add(x, 2)]
        cycle.append(cycle)
        pa.copy(cycle[0], out=x)

    captured(lambda: pa.cond(is_multiple(x, 2), branch), 3)
    assert number(x) == 6


def test_a_step_may_go_on_after_a_branch_that_raised():
    t, x = counters(2)

    def step():
        with pytest.raises(ZeroDivisionError):
            pa.cond(t, lambda: (bump(x), 1 / 0))
        bump(t)

    captured(step, 3)
    assert (number(t), number(x)) == (3, 0)


def test_cond_and_repeat_run_their_functions_on_the_given_stream():
    stream, seen = pa.Stream(), []
    flag = pa.full((), 1, stream=stream)
    pa.cond(flag, lambda: seen.append(pa.current_stream()), stream=stream)
    assert number(pa.repeat(lambda: seen.append(pa.current_stream()), flag, stream=stream), stream=stream) == 1
    assert seen == [stream, stream]


def test_a_counted_repeat_does_not_wait():
    (x,) = counters(1)
    with pa.Stream():
        pa.repeat(lambda: bump(x), 1)
        with held():
            pa.repeat(lambda: bump(x), 3)
        assert number(x) == 4


@pytest.mark.parametrize("room", [0, 1, 15, 16, 17, 43, 50])
def test_a_fault_ends_the_inner_loop_in_its_round_and_the_outer_one_after_that(room):
    log, (after, inner) = pa.Vector(room, "i8"), counters(2)
    graph = pa.capture(lambda: (pa.copy(pa.repeat(lambda: log.append(1), 22), out=inner), bump(after)))
    graph.replay(9)
    outer = room // 22 + 1
    with pytest.raises(pa.CapacityError, match=f"round {outer}"):
        pa.to_host(log)
    assert list(map(number, (graph.rounds, after, inner, log.dropped))) == [outer, outer, room % 22 + 1, 1]


def test_a_fault_in_a_branch_is_noted_only_if_it_runs():
    (t,), table, bad = counters(1), pa.arange(3), pa.asarray([7])
    graph = pa.capture(lambda: (bump(t), pa.cond(is_multiple(t, 5), lambda: pa.gather(table, bad))))
    assert graph.run(4) == 4
    with pytest.raises(pa.DeviceFault, match="index 7.*round 1"):
        graph.run(100)
    assert number(t) == 5


@both_ways
def test_require(run):
    (t,), text = counters(1), 'too late: {t} "\\n */ \N{SNOWMAN}'

    def step():
        bump(t)
        pa.require(pa.transform(lambda t: t < 4, t), text)

    run(step, 3)
    assert number(t) == 3
    run(step, 1)
    with pytest.raises(pa.DeviceFault) as raised:
        pa.to_host(t)
    assert str(raised.value).startswith(f'require: {text} ("{__file__}", line')


def test_a_graph_keeps_the_text_of_its_require():
    from poolalgo.backends import faults

    graph = pa.capture(pa.require, pa.Vector(1, "i8"), "no work is left")
    faults.text.cache_clear()
    with pytest.raises(pa.DeviceFault, match="no work is left.*round 1"):
        graph.run(10)


def test_a_replay_inside_a_capture_is_an_inner_loop(pool):
    x, left, t = counters(3)
    inner = pa.capture(lambda: (bump(x), pa.copy(add(left, -1), out=left)))
    inner.replay()

    def step(inner):
        bump(t)
        pa.copy(t, out=left)
        inner.replay(100, while_nonzero=left)
        inner.replay()

    outer = pa.capture(step, inner)
    outermost = pa.capture(outer.replay, 2)
    outer.replay(3)
    inner.replay()
    assert list(map(number, (x, inner.rounds))) == [1 + (2 + 3 + 4) + 1, 1]
    inner.close(), outer.close()
    noise = [pa.full(1, -1) for _ in range(20)]
    outermost.replay()
    assert (number(x), number(outer.rounds), sum(map(number, noise))) == (11 + 5 + 6, 2, -20)
    del inner, outer, outermost, noise
    gc.collect()
    assert pool.stats().in_use == 3 * 256


def test_an_inner_graph_and_the_outer_one_run_in_turn():
    (x,), a, b = counters(1), pa.Stream(), pa.Stream()
    inner = pa.capture(bump, x)
    outer = pa.capture(inner.replay, 3)
    with held(a):
        outer.replay(stream=a)
        inner.replay(stream=b)
        assert b.done() != on_gpu()
    assert number(x, stream=b) == 4


@both_ways
@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: pa.cond(True, print), "host knows"),
        (lambda x: pa.cond(pa.zeros(2), print), "one number"),
        (lambda x: pa.cond(x, None), "then is a NoneType"),
        (lambda x: pa.cond(x, print, 3), "otherwise is a int"),
        (lambda x: pa.repeat(x, 3), "body"),
        (lambda x: pa.repeat(print, -1), "times"),
        (lambda x: pa.repeat(print, 2.0), "times"),
        (lambda x: pa.repeat(print, pa.zeros(())), "one integer"),
        (lambda x: pa.repeat(print, 2, while_nonzero=[1]), "while_nonzero"),
        (lambda x: pa.require(x, 3), "must be a str"),
        (lambda x: pa.require(None, "text"), "flag"),
    ],
)
def test_bad_arguments(run, call, text):
    (x,) = counters(1)
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=text):
        run(lambda: call(x), 1)


@pytest.mark.gpu
@both_ways
def test_kernels_and_cupy_inside_branches_and_loops(run):
    source = """
        #include <poolalgo/vector.cuh>
        __global__ void push(poolalgo::vector<long long> log, const long long* t) { log.push_back(*t); }
    """
    push, (t,), log, x = pa.Kernel(source, "push"), counters(1), pa.Vector(100, "i8"), pa.zeros(5, "i8")

    def double():
        x[...] = x * 2 + 1

    def step():
        t[...] += 1
        pa.cond(t % 2 == 0, lambda: pa.repeat(lambda: push(1, 1, (log, t)), 2), lambda: pa.repeat(double, 3))

    run(step, 5)
    assert_same(pa.to_host((log, x)), (np.array([2, 2, 4, 4]), np.full(5, 2**9 - 1)))
