"""Which wait raises a fault, and what it says."""

import contextlib
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import ledger
from tests.support import held, run_python

pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def table():
    table = pa.asarray([10, 20])
    pa.to_host(look_up(table, 0))
    return table


def look_up(table, index, stream=None):
    return pa.gather(table, pa.asarray([index], stream=stream), stream=stream)


def finish():
    """Let all work end, with no wait of ours."""
    pa.current_pool()._core.backend.synchronize()


def raising(index):
    return pytest.raises(pa.DeviceFault, match=f"^gather: index {index} ")


def test_a_future_never_raises_a_later_fault(table):
    good, bad = pa.fetch(look_up(table, 0)), pa.fetch(look_up(table, 7))
    finish()
    assert good.result().tolist() == [10]
    with raising(7):
        bad.result()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_future_raises_its_own_fault_every_time(table, order):
    with held():
        futures = [pa.fetch(look_up(table, index)) for index in (7, 8)]
    for which in order * 2:
        with raising(7 + which):
            futures[which].result()
    assert pa.to_host(look_up(table, 1)).tolist() == [20]


def test_a_truncated_result_is_never_returned():
    v = pa.Vector(2, "i8")
    v.extend([1, 2, 3])
    future = pa.fetch(v)
    for _ in range(2):
        with pytest.raises(pa.CapacityError, match="capacity 2 overflowed with 3 items"):
            future.result()


def test_only_the_thread_with_bad_indices_gets_faults(table):
    def work(thread):
        raised = 0
        with pa.Stream().unordered():
            for _ in range(100):
                try:
                    pa.to_host(look_up(table, 9 if thread == 2 else 1))
                except pa.DeviceFault:
                    raised += 1
        return raised

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [0, 0, 100, 0]


def test_a_polling_thread_raises_each_fault_once(table, pool):
    raised, seen, stop = [], threading.Semaphore(0), threading.Event()
    bad = pa.full(1 << 18, 5)

    def poll():
        while not stop.wait(1e-5):
            try:
                pool.check()
            except pa.DeviceFault as error:
                raised.append(error)
                seen.release()

    with ThreadPoolExecutor(1) as thread:
        polling = thread.submit(poll)
        try:
            for _ in range(74):
                pa.gather(table, bad)
                assert seen.acquire(timeout=20)
            pa.current_stream().synchronize()
        finally:
            stop.set()
        polling.result()
    assert len(raised) == 74


def counting_graph(length):
    """Each round adds 1 to `t` and looks it up, so round `length` is the first to fault."""
    t, table = pa.zeros(1, "i8"), pa.arange(length)

    def step():
        pa.transform(lambda t: t + 1, t, out=t)
        pa.gather(table, t)

    return t, pa.capture(step)


def test_a_fault_stops_the_replays_that_were_queued_and_their_futures_raise():
    t, graph = counting_graph(50)
    with held():
        futures = [graph.replay(times=100) or pa.fetch(t) for _ in range(4)]
    for future in futures:
        with pytest.raises(pa.DeviceFault, match="index 50 .* round 50"):
            future.result()
    assert pa.to_host((t, graph.rounds)) == (50, 0)
    pa.copy([0], out=t)
    graph.replay(times=3)
    assert pa.to_host((t, graph.rounds)) == (3, 3)


@pytest.mark.parametrize("pause", [finish, lambda: None], ids=["ended", "queued"])
@pytest.mark.parametrize("fetches", [False, True])
def test_single_rounds_stop_too(pause, fetches):
    t, graph = counting_graph(3)
    futures = []
    for _ in range(6):
        graph.replay()
        futures += [pa.fetch(t)] if fetches else []
        pause()
    assert [future.result()[0] for future in futures[:2]] == [1, 2][: len(futures)]
    with pytest.raises(pa.DeviceFault, match="index 3 .* round 1") as raised:
        pa.current_stream().synchronize()
    assert not hasattr(raised.value, "__notes__") and pa.to_host(t) == 3


def test_closing_a_graph_raises_its_fault_and_no_other_streams(table):
    look_up(table, 7, other := pa.Stream())
    (_, good), (_, bad) = counting_graph(9), counting_graph(2)
    good.replay(5)
    good.close()
    bad.replay(5)
    with raising(2):
        bad.close()
    with raising(7):
        other.synchronize()


def test_the_message_has_the_call_the_line_the_round_the_value_and_the_bound():
    t, short, long = pa.zeros(1, "i8"), pa.arange(10), pa.arange(99)
    lines = []

    def step():
        pa.transform(lambda t: t + 2, t, out=t)
        pa.gather(long, t)
        pa.gather(short, t), lines.append(sys._getframe().f_lineno)
        pa.gather(long, t)

    pa.capture(step).replay(20)
    for where in (f"line {lines[0]}, round 5", f"line {lines[0]}"):
        with pytest.raises(pa.DeviceFault) as raised:
            pa.to_host(t)
        expected = f"gather: index {10 + 2 * ('round' not in where)} is negative or too large for length 10"
        assert str(raised.value) == f'{expected} ("{__file__}", {where})'
        step() if "round" in where else None


def test_one_wait_behind_several_faults_lists_them_all(table):
    for index in range(2, 15):
        look_up(table, index)
        pa.current_stream().record()
    with raising(2) as raised:
        pa.current_stream().synchronize()
    *notes, rest = raised.value.__notes__
    assert ([int(re.search(r"index (\d+)", note)[1]) for note in notes], rest) == ([*range(3, 12)], "and 3 more faults")


def test_a_new_stream_does_not_inherit_the_fault_of_a_dropped_one(table, pool):
    look_up(table, 7, pa.Stream())
    finish()
    for _ in range(3):
        assert pa.to_host(look_up(table, 0, stream := pa.Stream()), stream=stream) == 10
    with raising(7):
        pool.check()


def test_work_that_nobody_waits_for_takes_bounded_room(table, pool):
    faults, streams = pool._core.backend.faults, [pa.Stream() for _ in range(3 * ledger.MAX_OPEN)]
    before = faults._records
    for turn in range(2000):
        look_up(table, 0, stream := streams[turn % len(streams)])
        stream.record() if turn % 3 else None
        finish()
    assert faults._records - before < 4 * ledger.MAX_OPEN and len(faults._open) <= ledger.MAX_OPEN


def test_a_span_that_another_thread_closes_during_a_call_is_not_lost(table, pool, monkeypatch):
    backend, bad = pool._core.backend, pa.asarray([7])
    launch = backend.launch
    with monkeypatch.context() as patch:
        patch.setattr(backend, "launch", lambda *work: pa.current_stream().synchronize() or launch(*work))
        pa.gather(table, bad)
    with raising(7):
        pa.current_stream().synchronize()


def test_a_fault_that_nobody_waited_for_is_printed_at_exit():
    done = run_python("import poolalgo as pa\nkept = pa.gather(pa.arange(3), pa.asarray([7]))")
    assert re.fullmatch(r'poolalgo: no wait raised this fault: gather: index 7 .*"<string>", line 2\)\n', done.stderr)


@pytest.mark.gpu
def test_cudas_own_order_with_the_default_stream_counts_as_a_wait(table):
    import cupy

    blocking, apart = cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    look_up(table, 7, blocking), look_up(table, 8, apart)
    with raising(7):
        pa.current_stream().synchronize()
    look_up(table, 9)
    with raising(9):
        pa.to_host(table, stream=blocking)
    with raising(8):
        pa.to_host(table, stream=apart)


@pytest.mark.gpu
def test_every_call_after_an_illegal_address_says_that_the_context_is_lost():
    done = run_python(
        """
        import numpy as np, poolalgo as pa
        pool, x = pa.configure(staging="4MiB"), pa.arange(9)
        graph = pa.capture(pa.sort, x)
        pa.Kernel("__global__ void k(int* x) { *x = 1; }", "k")(1, 1, (np.uint64(8),))
        calls = [
            lambda: pa.to_host(x), lambda: pa.sort(x), lambda: pa.empty(1 << 28), lambda: pa.asarray([1]), pa.Stream,
            lambda: pa.fetch(x), graph.replay, lambda: pa.capture(pa.sort, x), pool.close, pa.configure,
        ]
        for call in calls:
            try:
                print("returned", call())
            except Exception as error:
                print(type(error).__name__, "context is lost" in str(error) or error)
        """
    )
    assert done.stdout.splitlines() == ["CudaError True"] * 10


class Model:
    """The rules, on sets. Faults with no point of their stream between them are one, known by the first."""

    def __init__(self):
        self.before, self.fetched, self.newest, self.raised = {}, {}, {}, set()

    def fault(self, stream, index):
        if stream not in self.newest:
            self.newest[stream] = index
            self.before[stream] = self.before.get(stream, frozenset()) | {index}

    def point(self, stream):
        self.newest.pop(stream, None)
        return self.before.get(stream, frozenset())

    def follow(self, stream, point):
        self.before[stream] = self.before.get(stream, frozenset()) | point

    def fetch(self, stream):
        point = self.point(stream)
        own, self.fetched[stream] = point - self.fetched.get(stream, frozenset()) - self.raised, point
        return point, own

    def wait(self, point, own=frozenset()):
        due = own | (point - self.raised)
        self.raised |= due
        return due

    def unraised(self):
        return frozenset().union(*self.before.values()) - self.raised

    def checked(self, index):
        self.raised.add(index)
        self.newest = {stream: first for stream, first in self.newest.items() if first != index}


def reported(wait):
    """The bad indices that a wait tells of, the one that it raises first."""
    try:
        wait()
    except pa.DeviceFault as error:
        return [int(n) for n in re.findall(r"index (\d+)", "\n".join([str(error), *getattr(error, "__notes__", ())]))]
    return []


@pytest.mark.parametrize("seed", range(12))
def test_drawn_programs_raise_what_the_model_says(table, pool, monkeypatch, seed):
    monkeypatch.setattr(ledger, "MAX_LISTED", 1000)
    rng, model, waits, names = np.random.default_rng(seed), Model(), [], iter(range(10**6))
    streams = [(next(names), pa.current_stream()), *((next(names), pa.Stream()) for _ in range(3))]

    def step(index):
        (a, stream), (b, other) = (streams[i] for i in rng.choice(4, 2, replace=False))
        match rng.choice(["good", "bad", "bad", "wait", "with", "record", "fetch", "read", "read", "check", "new"]):
            case "good":
                look_up(table, 1, stream)
            case "bad":
                look_up(table, index, stream)
                model.fault(a, index)
            case "wait":
                stream.wait(other)
                model.follow(a, model.point(b))
            case "with":
                with other.unordered(), stream:
                    look_up(table, index)
                model.follow(a, model.point(b))
                model.fault(a, index)
                model.follow(b, model.point(a))
            case "record":
                waits.append((stream.record().synchronize, model.point(a), frozenset()))
            case "fetch":
                waits.append((pa.fetch(table, stream=stream).result, *model.fetch(a)))
            case "read" if waits:
                wait, point, own = waits[rng.integers(max(len(waits) - 6, 0), len(waits))]
                found = reported(wait)
                assert sorted(found) == sorted(model.wait(point, own)) and (not own or found[0] in own)
            case "check":
                finish()
                found = reported(pool.check)
                assert len(found) == bool(model.unraised()) and set(found) <= model.unraised()
                model.checked(*found) if found else None
            case "new":
                streams[rng.integers(1, 4)] = next(names), pa.Stream()

    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        for index in range(2, 400):
            threads[rng.integers(3)].submit(step, index).result()
    assert len(model.raised) > 20 and sorted(reported(pool.close)) == sorted(model.unraised())


def test_check_leaves_a_record_whose_words_have_not_all_arrived(pool):
    pa.gather(pa.arange(3), pa.asarray([7]))
    backend = pool._core.backend
    backend.synchronize()
    record = backend.current_stream().spans[None].record
    kind_and_site = record.kind_and_site
    record.clear()
    record.kind_and_site, record.value = kind_and_site, 7
    pool.check()
    record.bound, record.round, record.run = 3, 0, 0
    with pytest.raises(pa.DeviceFault, match="index 7 .* length 3"):
        pool.check()
