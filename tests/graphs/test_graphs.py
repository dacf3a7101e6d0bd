"""prepare, capture and device loops."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from tests.graphs.steps import add, number
from tests.support import assert_same, held, on_gpu, vector_of

pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def x():
    return pa.zeros(1, "i8")


@pytest.fixture
def counter(x):
    return pa.capture(lambda: add(x, 1, out=x))


def test_prepare_loads_and_warms_without_running(pool):
    with pa.Stream():
        x = pa.asarray(np.arange(1000, dtype="u2"))
        out = pa.zeros(1000, "u2")
        scratch = pa.prepare(pa.transform, lambda x: x ^ 21, x[::-1], out=out)
        assert scratch >= x.nbytes  # For a contiguous copy of the reversed input.
        assert not pa.to_host(out).any()
        before = pool.stats()
        with held():
            pa.transform(lambda x: x ^ 21, x[::-1], out=out)
        after = pool.stats()
        assert after.allocations - before.allocations == after.cache_hits - before.cache_hits > 0
        assert_same(pa.to_host(out), np.arange(1000, dtype="u2")[::-1] ^ 21)


def test_capture_runs_nothing(x, counter):
    assert (number(x), number(counter.rounds)) == (0, 0)


def test_replay_counts_its_rounds(x, counter):
    total = 0
    for times in (None, None, 5, 5, 1, 0, 300, 1, 1):
        counter.replay(times)
        rounds = 1 if times is None else times
        total += rounds
        assert (number(x), number(counter.rounds)) == (total, rounds)


def test_replays_return_before_a_busy_stream(x):
    with pa.Stream():
        graph = pa.capture(lambda: add(x, 1, out=x))
        with held():
            futures = []
            for times in (1, 3, 3, 2000 if on_gpu() else 20, 1, 7):
                graph.replay(times=times)
                futures.append((times, pa.fetch((x, graph.rounds))))
        total = 0
        for times, future in futures:
            total += times
            assert [value.item() for value in future.result()] == [total, times]


def test_dropping_a_graph_does_not_wait(x, pool):
    graph = pa.capture(lambda: add(x, 1, out=x))
    graph.replay(times=2)
    assert number(x) == 2
    in_use = pool.stats().in_use
    with held(pa.Stream()):
        del graph
        assert pool.stats().in_use < in_use


def test_a_graphs_first_replay_does_not_wait(x):
    """Capture itself may: the driver sometimes waits for the device when it instantiates a loop."""
    with pa.Stream():
        graph = pa.capture(lambda: add(x, 1, out=x))
        with held():
            graph.replay(times=2)
        assert number(x) == 2


def test_the_result_is_rewritten_and_python_values_are_frozen(x):
    amount = 10

    def step(x):
        add(x, 1, out=x)
        return add(add(x, amount), amount)

    graph = pa.capture(step, x)
    result, amount = graph.result, 1000
    for expected in (22, 24):
        graph.replay(times=2)
        assert graph.result is result and number(result) == expected


def test_arrays_and_vectors_made_inside_start_afresh_each_round(x):
    def step():
        v = pa.Vector(4, "i8")
        v.extend(add(pa.zeros(1, "i8"), 3))
        v.extend(add(x, 1, out=x))
        return v

    graph = pa.capture(step)
    graph.replay(times=3)
    assert_same(pa.to_host(graph.result), np.array([3, 3]))


def test_an_empty_function_can_be_replayed():
    graph = pa.capture(lambda: "nothing")
    graph.replay()
    graph.replay(times=4)
    assert (graph.result, number(graph.rounds)) == ("nothing", 4)


@pytest.mark.parametrize("dtype", ["i8", "u1", "f4"])
@pytest.mark.parametrize(("start", "cap", "rounds"), [(5, 100, 5), (5, 3, 3), (0, 100, 0), (5, 1, 1), (0, 1, 0)])
def test_while_nonzero(dtype, start, cap, rounds):
    left = pa.asarray(np.array([start], dtype))
    graph = pa.capture(lambda: pa.transform(lambda n: n - 1, left, out=left))
    graph.replay(times=cap, while_nonzero=left.reshape(()))
    assert (number(graph.rounds), number(left)) == (rounds, start - rounds)


def test_negative_zero_ends_a_loop(counter):
    counter.replay(times=5, while_nonzero=pa.asarray(np.float32(-0.0)))
    assert number(counter.rounds) == 0


def test_a_loop_runs_until_its_vector_is_empty():
    work = vector_of(np.arange(6), 10)
    graph = pa.capture(lambda: add(work.count.reshape(1), -2, out=work.count.reshape(1)))
    graph.replay(times=50, while_nonzero=work)
    assert number(graph.rounds) == 3


def test_a_fault_ends_the_loop_and_the_next_replay_runs(x):
    v = pa.Vector(3, "i8")
    graph = pa.capture(lambda: v.extend(add(x, 1, out=x)))
    graph.replay(times=1000)
    with pytest.raises(pa.CapacityError):
        pa.to_host(v)
    assert (number(graph.rounds), number(v.dropped)) == (4, 1)
    v.clear()
    graph.replay(times=3)
    assert_same(pa.to_host(v), np.array([5, 6, 7]))


def test_a_replay_on_another_stream_follows_the_one_before(x, counter):
    a, b = pa.Stream(), pa.Stream()
    with held(a):
        counter.replay(times=3, stream=a)
        counter.replay(times=4, stream=b)
        assert b.done() != on_gpu()
    assert number(x, stream=b) == 7


def test_a_graph_holds_its_operands_and_temporaries(pool):
    operands = [pa.asarray(np.arange(100))]
    graph = pa.capture(lambda: add(add(operands.pop(), 1), 1))
    others = [pa.zeros(100, "i8") for _ in range(5)]
    graph.replay()
    assert_same(pa.to_host(graph.result), np.arange(100) + 2)
    assert not any(pa.to_host(other).any() for other in others)
    del others
    graph.close()
    assert_same(pa.to_host(graph.result), np.arange(100) + 2)
    del graph
    assert pool.stats().in_use == 0


def test_a_graph_that_is_dropped_while_it_runs_keeps_its_memory_that_long(pool, x):
    with pa.Stream() as stream:
        graph = pa.capture(lambda: add(add(x, 1), 1, out=x))
        with held():
            graph.replay(times=5)
            del graph
            gc.collect()
            assert (pool.stats().in_use > 256) == on_gpu()
        stream.synchronize()
    assert (number(x), pool.stats().in_use) == (10, 256)


def test_a_graph_that_its_own_function_refers_to_is_collected(pool):
    class Simulation:
        def __init__(self):
            self.x = pa.zeros(1, "i8")
            self.graph = pa.capture(self.step)

        def step(self):
            add(add(self.x, 1), 1, out=self.x)

    Simulation().graph.replay()
    pa.current_stream().synchronize()
    pool.trim()
    gc.collect()
    assert pool.stats().in_use == 0


def test_a_capture_does_not_hold_what_other_threads_allocate_meanwhile(pool, x):
    def churn():
        for _ in range(100):
            pa.empty(2**20, "u1")

    def step():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(churn).result()
        add(x, 1, out=x)

    with pa.capture(step):
        assert pool.stats().peak < 2 * 2**20


def test_a_closed_graph_or_pool_refuses_to_replay(pool, x, counter):
    with pa.capture(lambda: add(x, 1, out=x)) as graph:
        graph.replay()
    graph.close()
    pool.close()
    for closed in (graph, counter):
        with pytest.raises(pa.StateError, match="closed"):
            closed.replay()
    assert number(x) == 1


def test_reserve_is_refused_while_a_graph_uses_the_vector(x):
    v = pa.Vector(3, "i8")
    with pa.capture(v.extend, x), pytest.raises(pa.StateError, match="close the graph"):
        v.reserve(10)
    v.reserve(10)
    assert v.capacity == 10


def test_reserve_is_refused_for_a_graphs_result():
    graph = pa.capture(add, vector_of(np.arange(3), 5), 1)
    with pytest.raises(pa.StateError, match="close the graph"):
        graph.result.reserve(10)


REFUSED = {
    "to_host": lambda x, graph: pa.to_host(x),
    "fetch": lambda x, graph: pa.fetch(x),
    "upload": lambda x, graph: pa.asarray([1]),
    "trim": lambda x, graph: pa.Vector(1, "i8").trim(),
    "synchronize": lambda x, graph: pa.current_stream().synchronize(),
    "record": lambda x, graph: pa.current_stream().record(),
    "run": lambda x, graph: graph.run(1),
    "capture": lambda x, graph: pa.capture(print),
    "close": lambda x, graph: pa.current_pool().close(),
    "another stream": lambda x, graph: pa.copy(x, stream=pa.Stream()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_ends_the_capture_cleanly(pool, x, counter, name):
    before, stream = pool.stats().in_use, pa.current_stream()
    with pytest.raises(pa.StateError, match="capture"):
        pa.capture(lambda: (add(add(x, 1), 1, out=x), REFUSED[name](x, counter)))
    gc.collect()
    assert (pool.stats().in_use, pa.current_stream()) == (before, stream)
    counter.replay()
    assert number(x) == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_functions_own_error_comes_through(pool, x, error):
    def step():
        add(x, 1, out=x)
        raise error

    with pytest.raises(error):
        pa.capture(step)
    assert number(add(x, 1)) == 1


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda graph, x: graph.replay(-1), "times"),
        (lambda graph, x: graph.replay(x), "times"),
        (lambda graph, x: graph.replay(while_nonzero=x), "cap"),
        (lambda graph, x: graph.replay(2, while_nonzero=pa.zeros(2)), "one number"),
        (lambda graph, x: graph.replay(2, while_nonzero=True), "while_nonzero"),
        (lambda graph, x: pa.capture(x), "function"),
        (lambda graph, x: pa.prepare(print), "algorithm"),
        (lambda graph, x: pa.prepare(graph.replay), "algorithm"),
        (lambda graph, x: pa.prepare(graph.close), "algorithm"),
    ],
)
def test_bad_arguments_run_nothing(x, counter, call, text):
    with pytest.raises(pa.PoolalgoError, match=text):
        call(counter, x)
    assert number(x) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"share": ()}, {"kind": "async"}, {"kind": "binned"}], ids=str)
def test_cupy_kernels_and_allocations_are_recorded(pool, options):
    pool.close()
    cupy = pa.configure(staging="1MiB", **options).xp
    x = cupy.zeros(300_000, "i8")

    def step():
        x[...] = add(x * 2 + cupy.ones_like(x), 1)
        return x.sum()

    graph = pa.capture(step)
    others = [cupy.full_like(x, -1) for _ in range(4)]
    graph.replay()
    graph.replay(times=2)
    assert number(graph.result) == 14 * x.size
    assert all(bool((other == -1).all()) for other in others)


@pytest.mark.gpu
def test_an_array_freed_during_capture_stays_with_the_graph(pool):
    operands = [pa.asarray(np.arange(100))]
    graph = pa.capture(lambda: operands.pop() * 2)
    others = [pa.zeros(100, "i8") for _ in range(3)]
    graph.replay()
    assert_same(pa.to_host((graph.result, others[0])), (np.arange(100) * 2, np.zeros(100, "i8")))


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [lambda x: x.get(), lambda x: x[x > 0], lambda x: x.device.synchronize()])
def test_a_wait_by_cupy_fails_the_capture_cleanly(pool, x, counter, wait):
    before = pool.stats().in_use
    with pytest.raises(RuntimeError, match="captur"):
        pa.capture(lambda: wait(x + 1))
    gc.collect()
    assert pool.stats().in_use == before
    counter.replay()
    assert int((x + 1)[0]) == 2


@pytest.mark.gpu
def test_a_call_under_cupys_own_capture_is_refused(pool, x, counter):
    with pool.xp.cuda.Stream(non_blocking=True) as stream:
        pa.current_stream()
        stream.begin_capture()
        try:
            for call in (lambda: add(x, 1, out=x), counter.replay):
                with pytest.raises(pa.StateError, match="another library"):
                    call()
        finally:
            stream.end_capture()
    assert number(x) == 0
