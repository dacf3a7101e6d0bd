import functools
import os
import re
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import WorkerPlugin

import poolalgo as pa
from poolalgo import distributed as pad
from poolalgo.distributed import exchange
from tests.algorithms import data
from tests.distributed.clusters import ROWS, UNEVEN, check, chunk_sizes, chunked, of_unknown_sizes, stable_order

pytestmark = pytest.mark.xdist_group("dask")

KEYS = {
    "uniform": lambda rng, n: rng.random(n, "f4"),
    "skewed": lambda rng, n: rng.zipf(2.5, n).astype("f4"),
    "equal": lambda rng, n: np.full(n, 7, "f4"),
    "ascending": lambda rng, n: np.arange(n, dtype="f4"),
    "zeros and NaNs": lambda rng, n: rng.choice(np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -1], "f4"), n),
}


def make_keys(kind, n=ROWS):
    return KEYS[kind](np.random.default_rng(0), n)


def check_pairs(scheduler, keys, chunks=UNEVEN, descending=False):
    positions, order = np.arange(len(keys)), stable_order(keys, descending)
    result = pad.sort_by_key(chunked(keys, chunks), chunked(positions, chunks), descending=descending)
    check(scheduler, result, (keys[order], order))
    return result


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("kind", KEYS)
def test_sort_is_stable_and_its_chunks_are_even(client, kind, descending):
    keys, _ = check_pairs(client, make_keys(kind), descending=descending)
    sizes = chunk_sizes(client, keys)
    assert len(sizes) == len(UNEVEN) and max(sizes) < 1.15 * ROWS / len(UNEVEN)


@pytest.mark.parametrize("chunks", [(0,), (0, 0, 0), (5,), (0, 1, 0), (1, 1, 1, 1)])
def test_fewer_rows_than_chunks(client, chunks):
    check_pairs(client, make_keys("uniform", sum(chunks)), chunks)


@pytest.mark.parametrize("dtype", ["i1", "u8", data.FLOATS[-1]])
def test_sort_of_keys_alone(client, dtype):
    keys = data.anything(np.random.default_rng(1), ROWS, dtype)
    with np.errstate(invalid="ignore"):
        order = stable_order(keys.astype("f8") if data.is_float(dtype) else keys)
    check(client, pad.sort(chunked(keys)), keys[order])


def test_tuples_rows_and_chunks_that_differ(client):
    rng = np.random.default_rng(2)
    first, second, rows = make_keys("skewed"), rng.integers(0, 9, ROWS).astype("f4"), rng.random((ROWS, 3))
    order = np.lexsort([second, first])
    result = pad.sort_by_key((chunked(first), chunked(second, 999)), (da.from_array(rows, (600, 2)), da.arange(ROWS)))
    check(client, result, ((first[order], second[order]), (rows[order], order)))


def test_unknown_chunk_sizes(client):
    keys, positions = make_keys("skewed"), np.arange(ROWS)
    order, unknown = stable_order(keys), of_unknown_sizes(chunked(keys))
    check(client, pad.sort_by_key(unknown, chunked(positions)), (keys[order], order))
    with pytest.raises(pa.ArgumentError, match="compute_chunk_sizes"):
        dask.compute(pad.sort_by_key(unknown, chunked(positions, UNEVEN[::-1])), scheduler=client)


def test_input_is_left_as_it_was(pool):
    keys = make_keys("uniform")
    source = chunked(keys.copy()).persist(scheduler="sync")
    check("threads", pad.sort(source), np.sort(keys))
    check("sync", source, keys)


def test_many_chunks_travel_in_rounds(client):
    check_pairs(client, make_keys("skewed"), ROWS // (exchange.FAN_OUT + 3))


@pytest.mark.parametrize("kind", ["skewed", "ascending", "equal"])
def test_no_task_gathers_the_rows_in_any_round(pool, monkeypatch, kind):
    monkeypatch.setattr(exchange, "FAN_OUT", 3)
    keys, _ = check_pairs("sync", make_keys(kind, 2000), 100)
    graph = dict(keys.dask)
    joined = dask.get(graph, [key for key in graph if "-join-" in key[0]])
    assert len(joined) >= 40 and max(len(bundle[0]) for bundle in joined) <= 300


def test_tasks_do_not_grow_with_the_square_of_the_chunks():
    assert len(pad.sort(da.zeros(400, chunks=1)).dask) < 400 * 50


def test_sorts_more_than_all_pools_hold(client):
    client.register_plugin(pad.PoolPlugin("4MiB", staging="1MiB"))
    keys = make_keys("uniform", 2**20)
    order = np.argsort(keys, kind="stable")
    check(client, pad.sort_by_key(chunked(keys, 2**15), da.arange(2**20, chunks=2**15)), (keys[order], order))
    stats = pad.cluster_stats(client)
    assert stats.total.limit < keys.nbytes + order.nbytes and stats.total.in_use < 2**18
    assert all(worker.peak > 2**15 * 12 for worker in stats.workers.values())


def test_a_chunk_that_does_not_fit_is_told_a_size_that_does(client):
    client.register_plugin(pad.PoolPlugin("2MiB", staging="1MiB"))
    keys = make_keys("uniform", 3 * 2**17)
    with pytest.raises(pa.OutOfMemory, match=r"sort: a chunk of 1\.5 MiB .* 2 MiB shared by 2 threads") as caught:
        pad.sort(chunked(keys, -1)).compute(scheduler=client)
    assert pad.cluster_stats(client).total.in_use < 2**18
    rows = int(re.search(r"rechunk\((\d+)\)", str(caught.value))[1])
    check(client, pad.sort(chunked(keys, -1).rechunk(rows)), np.sort(keys))


class DieOnce(WorkerPlugin):
    """The first worker to begin `step` dies, with all the runs and pieces that it holds."""

    name = "die-once"

    def __init__(self, step, marker):
        self.step, self.marker = step, marker

    def transition(self, key, start, finish, **options):
        if finish == "executing" and self.step in str(key):
            try:
                self.marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_is_killed_during_the_sort(client, tmp_path):
    before = set(client.run(os.getpid).values())
    client.register_plugin(DieOnce("sort-by-key-part", tmp_path / "died"))
    try:
        check_pairs(client, make_keys("skewed"))
        client.wait_for_workers(2, timeout=120)
    finally:
        client.unregister_worker_plugin(DieOnce.name)
    assert len(set(client.run(os.getpid).values()) - before) == 1
    assert [stats.limit for stats in pad.cluster_stats(client).workers.values()] == [2**24] * 2


def grouped(keys, values, combine):
    groups = {}
    for at in stable_order(keys):
        groups.setdefault("nan" if np.isnan(keys[at]) else float(keys[at]), []).append(at)
    totals = [functools.reduce(combine, values[places].tolist()) for places in groups.values()]
    return keys[[places[0] for places in groups.values()]], np.array(totals)


@pytest.mark.parametrize("kind", KEYS)
def test_group_reduce_joins_equal_keys_from_all_chunks(client, kind):
    keys, values = make_keys(kind), np.random.default_rng(3).integers(0, 2**40, ROWS)
    check(client, pad.group_reduce(chunked(keys), chunked(values)), grouped(keys, values, int.__add__))


@pytest.mark.parametrize(("op", "combine"), [("max", max), (lambda a, b: b, lambda a, b: b)], ids=["max", "last"])
def test_group_reduce_meets_values_in_order(client, op, combine):
    keys, values = make_keys("skewed"), np.random.default_rng(4).permutation(ROWS)
    check(client, pad.group_reduce(chunked(keys), chunked(values), op), grouped(keys, values, combine))


def test_group_reduce_keeps_partial_totals_wide(client):
    keys, chunks = np.zeros(4, "f4"), (2, 2)
    values = np.array([60000, 60000, -60000, -59904], "f2"), np.full(4, 100, "i1")
    result = pad.group_reduce(chunked(keys, chunks), tuple(chunked(column, chunks) for column in values))
    check(client, result, (keys[:1], (np.array([96], "f2"), np.array([400]))))


@pytest.mark.parametrize("kind", KEYS)
def test_unique(client, kind):
    keys = make_keys(kind)
    distinct, counts = grouped(keys, np.ones(ROWS, "i8"), int.__add__)
    check(client, pad.unique(chunked(keys), return_counts=True), (distinct, counts))
    check(client, pad.unique(chunked(keys)), distinct)


def test_unique_rows(client):
    rows = np.random.default_rng(0).integers(0, 9, (2, ROWS))
    distinct, counts = np.unique(rows, axis=1, return_counts=True)
    check(client, pad.unique(tuple(map(chunked, rows)), return_counts=True), (tuple(distinct), counts))


def test_group_reduce_of_nothing(client):
    keys, values = np.zeros(0, "f4"), np.zeros(0, "i8")
    check(client, pad.group_reduce(chunked(keys, (0, 0)), chunked(values, (0,))), (keys, values))
