"""Graph.run, growth, cancel and progress, and the exact end of unrolled loops."""

import signal
import threading
import time
import types

import numpy as np
import pytest

import poolalgo as pa
from tests.graphs.steps import add, bump, counters, number
from tests.support import assert_same, fail_each_allocation, held, vector_of

pytestmark = pytest.mark.usefixtures("pool")

ENDS = [*range(1, 40), 63, 64, 65, 100]  # Around the ends of trips of any length.
FOREVER = 10**8


def after_some_rounds(graph, action):
    """A thread that acts once the loop is under way."""

    def watch():
        deadline = time.monotonic() + 30
        while graph.progress < 3 and time.monotonic() < deadline:
            time.sleep(1e-3)
        action()

    thread = threading.Thread(target=watch)
    thread.start()
    return thread


@pytest.mark.parametrize("calls", [1, 3, 7])
def test_a_loop_ends_in_the_very_round(calls):
    t, x, left, last = counters(4)

    def step():
        for _ in range(calls):
            bump(x)
        bump(t), bump(left, -1)

    def checked():
        bump(t)
        pa.require(pa.transform(lambda t, last: t != last, t, last), "the end")
        for _ in range(calls):
            bump(x)

    plain, faulty = pa.capture(step), pa.capture(checked)

    def run(graph, end, *args, **options):
        pa.fill((t, x, left, last), (0, 0, end, end))
        graph.replay(*args, **options)

    for end in ENDS:
        for graph, times, options in ((plain, end, {}), (plain, 200, {"while_nonzero": left})):
            run(graph, end, times, **options)
            assert list(map(number, (graph.rounds, t, x))) == [end, end, calls * end] and graph.progress == end
        for options in ({}, {"while_nonzero": last}):
            run(faulty, end, 200, **options)
            with pytest.raises(pa.DeviceFault, match=rf"round {end}\)"):
                pa.to_host(x)
            assert list(map(number, (faulty.rounds, t, x))) == [end, end, calls * end]


@pytest.mark.gpu
def test_a_counted_loop_of_other_libraries_kernels_ends_in_the_very_round():
    (t,) = counters(1)
    graph = pa.capture(t.__iadd__, 1)
    assert [graph.run(end) for end in ENDS] == ENDS and number(t) == sum(ENDS)


@pytest.mark.parametrize("opaque", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_cancel_ends_the_replay_after_a_whole_round_and_the_next_one_runs(opaque):
    a, b = counters(2)
    graph = pa.capture(lambda: (a.__iadd__(1) if opaque else bump(a), bump(b)))
    thread = after_some_rounds(graph, graph.cancel)
    rounds = graph.run(FOREVER)
    thread.join()
    assert 3 <= rounds < FOREVER and [*map(number, (a, b, graph.rounds)), graph.progress] == [rounds] * 4
    graph.cancel()
    assert (graph.run(50), graph.run(1), graph.progress, number(a)) == (50, 1, 1, rounds + 51)


@pytest.mark.gpu
@pytest.mark.parametrize("opaque", [False, True])
def test_cancel_ends_the_queued_replays_and_does_not_wait(opaque):
    (t,) = counters(1)
    with pa.Stream():
        graph = pa.capture(lambda: t.__iadd__(1) if opaque else bump(t))
        with held():
            for times in (FOREVER, 1, 1, 5):
                graph.replay(times)
            graph.cancel()
            assert graph.progress == 0
            graph.replay(2)
        assert number(t) == 2


def test_ctrl_c_stops_run_after_a_whole_round():
    a, b = counters(2)
    graph = pa.capture(lambda: (bump(a), pa.repeat(lambda: bump(b), 3)))
    thread = after_some_rounds(graph, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        graph.run(FOREVER)
    thread.join()
    assert pa.current_stream().done() and 3 <= number(a) == number(graph.rounds) == number(b) / 3 < FOREVER
    assert graph.run(2) == 2


def test_the_bar_ends_at_the_rounds_that_ran(capsys):
    left = pa.asarray(70)
    assert pa.capture(bump, left, -1).run(100, while_nonzero=left, progress=True) == 70
    printed = capsys.readouterr()
    assert "70/100" in printed.err and not printed.out


def doubling(v):
    """Each round adds a copy of the items, each one more."""
    return lambda: v.extend(add(v, 1))


def population(rounds):
    return np.array([bin(n).count("1") for n in range(2**rounds)])


def single_item(capacity=2):
    v = pa.Vector(capacity, "i8")
    v.append(0)
    return v


@pytest.mark.parametrize("capacity", [1, 2, 5, 4096])
def test_a_vector_grows_between_rounds(pool, capacity):
    v, log, (t,) = single_item(capacity), pa.Vector(1, ("i8", "i8")), counters(1)

    def step(t):
        doubling(v)()
        log.append((t, v.count))
        return add(t, 1)

    graph = pa.capture(step, carry=t)
    assert graph.run(10, grow=(v, log[0], log)) == number(graph.rounds) == graph.progress == 10
    assert_same(pa.to_host((v, log)), (population(10), (np.arange(10), 2 ** np.arange(1, 11))))
    assert 1024 <= v.capacity < max(2048, capacity + 1) and log.capacity == 32
    assert graph.run(1, grow=v) == 1 and number(v.count) == 2048


def test_growth_keeps_the_flag_and_the_result_that_the_step_makes():
    v = single_item()

    def step():
        doubling(v)()
        return pa.transform(lambda n: n < 100, v.count), pa.reduce(v)

    graph = pa.capture(step)
    assert graph.run(50, while_nonzero=graph.result[0], grow=v) == 7
    assert number(graph.result[1]) == population(7).sum() and v.capacity == 128
    assert graph.run(50, while_nonzero=graph.result[0], grow=v) == 0


def test_a_carried_vector_grows():
    v = single_item()
    graph = pa.capture(lambda v: pa.sort(doubling(v)() or v), carry=v)
    graph.run(6, grow=v)
    assert_same(pa.to_host(graph.result), np.sort(population(6)))


def test_a_round_that_overflows_anyway_is_a_fault():
    v, more = single_item(4), pa.arange(1000)
    graph = pa.capture(
        lambda: (doubling(v)(), pa.cond(pa.transform(lambda n: n > 20, v.count), lambda: v.extend(more)))
    )
    with pytest.raises(pa.CapacityError, match="round 5"):
        graph.run(9, grow=v)


def test_growth_that_runs_out_of_memory_leaves_the_state_whole(pool):
    pool.close()
    pool = pa.configure("4MiB", staging="1MiB")
    v, (t,) = single_item(), counters(1)
    graph = pa.capture(lambda: (doubling(v)(), bump(t)))
    with pytest.raises(pa.OutOfMemory):
        graph.run(40, grow=v)
    rounds = number(t)
    assert 10 < rounds == number(graph.rounds)
    assert_same(pa.to_host(v), population(rounds))
    v.assign(0)
    assert graph.run(3) == 3
    assert_same(pa.to_host(v), population(3))


def test_running_out_at_each_allocation_of_a_growth_loses_and_leaks_nothing(pool):
    v = pa.Vector(64, "i8")
    v.extend(population(6))
    graph = pa.capture(doubling(v))
    pa.current_stream().synchronize()

    def grow():
        try:
            assert_same(pa.to_host(v), population(6))
            return graph.run(1, grow=v)
        finally:
            pa.current_stream().synchronize()

    assert fail_each_allocation(pool, grow) == 1
    assert_same(pa.to_host(v), population(7))


def test_a_view_that_would_go_stale_is_refused():
    v = single_item()
    data = v.data
    graph = pa.capture(lambda: (doubling(v)(), pa.reduce(data)))
    with pytest.raises(pa.StateError, match="view of a Vector"):
        graph.run(5, grow=v)
    assert pa.to_host(v).tolist() == [0, 1] and pa.pointer(v) == pa.pointer(data)


def test_what_cannot_grow_is_refused_before_any_round():
    v, wrapped, shared, (t,), hidden = single_item(), vector_of(np.arange(2)), single_item(), counters(1), []
    s = types.SimpleNamespace(hide=hidden.append)
    graph, other = pa.capture(lambda: (bump(t), s.hide(add(t, 1)), add(v, 1))[2]), pa.capture(doubling(shared))
    for options, text in (
        ({"grow": t}, "give a Vector"),
        ({"grow": wrapped}, "wraps"),
        ({"grow": shared}, "a graph uses"),
        ({"grow": graph.result}, "makes anew"),
        ({"grow": v, "while_nonzero": hidden[0]}, "has to return it"),
        ({"progress": "yes"}, "True or False"),
    ):
        with pytest.raises(pa.PoolalgoError, match=text):
            graph.run(3, **options)
    other.close()
    assert number(t) == 0


def test_an_assignment_that_only_the_second_recording_shows_is_refused():
    v, s = single_item(), types.SimpleNamespace(total=None)

    def step():
        doubling(v)()
        s.total = pa.reduce(v, init=s.total)

    with pytest.raises(pa.StateError, match=r"s\.total.*carry="):
        pa.capture(step).run(5, grow=v)
