import json
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import observers
from poolalgo.memory import recorder
from poolalgo.memory.advice import advice
from poolalgo.memory.trace import load

MIB = 1 << 20
SAMPLE = Path(__file__).with_name("trace_v1.json")  # Never regenerate it: it stands for files that users have kept.


@pytest.fixture
def saved(tmp_path):
    def saved(recording):
        recording.save(tmp_path / "trace.json")
        return json.loads((tmp_path / "trace.json").read_text())

    return saved


def test_a_trace_has_each_allocation_and_the_holders_at_the_peak(pool, saved):
    before = pa.empty(MIB, "u1")
    with pool.record(lines=True) as recording, pa.Stream("side"):
        with pa.tag("grid"):
            grid, line = pa.empty(4 * MIB, "u1"), sys._getframe().f_lineno
        del grid
        pa.empty(4 * MIB, "u1")
        pa.current_stream().synchronize()
    pa.empty(8 * MIB, "u1")
    trace = saved(recording)
    assert (trace["format"], trace["version"], trace["device"]) == ("poolalgo-trace", 1, str(pool.device))
    assert [(a["size"], a["stream"], a["tag"], a["line"], a["hit"]) for a in trace["allocations"]] == [
        (4 * MIB, "side", "grid", f"{__file__}:{line}", False),
        (4 * MIB, "side", "untagged", f"{__file__}:{line + 2}", True),
    ]
    assert 0 < trace["allocations"][0]["time"] == trace["peak_time"] < trace["allocations"][1]["time"]
    assert trace["peak"] == 4 * MIB + before.nbytes
    assert [(holder["tag"], holder["size"]) for holder in trace["holders"]] == [("grid", 4 * MIB), ("untagged", MIB)]
    assert [sum(sample["by_tag"].values()) // MIB for sample in trace["timeline"]] == [1, 5, 1, 5, 1, 1]
    assert trace["sizes"][-1] == {"size": 4 * MIB, "count": 2, "hits": 1, "most_held": 1}
    assert [(g["size"] >= 4 * MIB, g["line"]) for g in trace["growth"]] == [(True, f"{__file__}:{line}")]
    assert [(wait["line"], wait["count"]) for wait in trace["waits"]] == [(f"{__file__}:{line + 3}", 1)]


def test_lines_are_left_out_unless_asked_for(pool, saved):
    with pool.record() as recording:
        pa.empty(10, "u1")
        assert [allocation["line"] for allocation in saved(recording)["allocations"]] == [""]


def test_a_long_run_takes_bounded_memory_and_keeps_its_spike(pool, saved, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SAMPLES", 128)

    def churn(rounds):
        for index in rounds:
            with pa.tag(f"request {index}"):
                pa.empty(256 + index % 7 * 256, "u1")

    with pool.record(lines=True) as recording:
        with pa.tag("spike"):
            pa.empty(MIB, "u1")
        tracemalloc.start()
        try:
            churn(range(1500))
            early = tracemalloc.get_traced_memory()[0]
            churn(range(1500, 7500))
            late = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert late - early < 100_000  # One kept record an allocation would be over a megabyte.
    trace = saved(recording)
    assert sum(entry["count"] for entry in trace["sizes"]) == 7501
    assert (len(trace["allocations"]), trace["allocations"][-1]["tag"]) == (1000, "request 7499")
    assert len(trace["timeline"]) <= 128
    assert {"spike": MIB} in [sample["by_tag"] for sample in trace["timeline"]]


def test_tags_past_the_bound_are_summed(pool, saved):
    kept = []
    with pool.record() as recording:
        for index in range(300):
            with pa.tag(str(index)):
                kept.append(pa.empty(256, "u1"))
        kept.clear()
    trace = saved(recording)
    assert {"tag": "(other)", "stream": "(other)", "line": "", "size": 44 * 256} in trace["holders"]
    assert max(len(sample["by_tag"]) for sample in trace["timeline"]) == 33
    assert trace["timeline"][-1]["by_tag"] == {}


def test_threads_and_graphs_balance(pool, saved):
    x = pa.arange(1000)

    def work():
        for _ in range(200):
            pa.empty(1000, "u1")

    with pool.record() as recording:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        graph = pa.capture(lambda: pa.transform(lambda x: x + 1, pa.transform(lambda x: x + 1, x)))
        for thread in threads:
            thread.join()
        stats = pool.stats()
    trace = saved(recording)
    assert (trace["peak"], trace["timeline"][-1]["by_tag"]) == (stats.peak, stats.by_tag)
    graph.close()


def test_an_error_or_a_closed_pool_still_leaves_a_trace(pool, saved):
    before = observers.active
    with pytest.raises(KeyError), pool.record() as recording:
        pa.empty(MIB, "u1")
        pool.close()
        raise KeyError
    assert (saved(recording)["peak"], observers.active) == (MIB, before)
    with pytest.raises(pa.StateError, match="closed"):
        pool.record()


def growing_sizes():
    kept = []
    for index in range(1, 30):
        scratch = pa.empty(index * MIB, "u1")
        kept.append(pa.empty(index * 50_000, "u1"))
        del scratch


def gaps():
    blocks = [pa.empty(MIB, "u1") for _ in range(40)]
    del blocks[::2]
    pa.current_pool().trim()
    blocks += [pa.empty(2 * MIB, "u1") for _ in range(10)]


def small_blocks_on_new_streams():
    for stream in [pa.Stream() for _ in range(100)]:
        with stream:
            blocks = [pa.empty(size, "u1") for size in (900, 1000, 16_000, 16_000)]
            blocks.clear()


def random_traffic():
    random, streams, live = np.random.default_rng(3), [pa.Stream() for _ in range(3)], {}
    for _ in range(600):
        live[random.integers(12)] = pa.empty(int(2 ** random.uniform(4, 23)), "u1", stream=streams[random.integers(3)])


def algorithms():
    x = pa.asarray(np.random.default_rng(0).random(200_000, np.float32))
    pa.capture(lambda: pa.sort(pa.select(x, lambda x: x < 0.5))).replay(2)
    pa.sort(x)


@pytest.mark.parametrize("workload", [growing_sizes, gaps, small_blocks_on_new_streams, random_traffic, algorithms])
def test_the_advised_pool_serves_the_run_again_with_no_growth(workload):
    with pa.configure() as pool, pool.record() as recording:
        workload()
        first = pool.stats()
    assert first.driver_allocations > 1
    assert ("bins=[1024, 16384]" in recording.advice()) == (workload is small_blocks_on_new_streams)
    with eval(recording.advice(), {"pa": pa}) as pool:
        before = pool.stats()
        workload()
        after = pool.stats()
    assert (after.reserved, after.driver_allocations) == (before.reserved, before.driver_allocations)
    assert after.reserved <= 3 * first.peak + 8 * MIB


@pytest.mark.gpu
def test_advice_makes_room_for_what_goes_straight_to_rmm():
    import rmm

    with pa.configure() as pool, pool.record() as recording:
        rmm.DeviceBuffer(size=20 * MIB)
    with eval(recording.advice(), {"pa": pa}) as pool:
        assert rmm.DeviceBuffer(size=20 * MIB).size <= pool.stats().limit


def test_version_1_still_opens():
    trace = load(SAMPLE)
    assert (trace.peak, trace.growths, trace.timeline[2].by_tag) == (3 * MIB, 2, {"grid": 2 * MIB, "halo": MIB})
    assert [(holder.tag, holder.line) for holder in trace.holders] == [("grid", "sim.py:4"), ("halo", "sim.py:7")]
    assert advice(trace) == 'pa.configure("4MiB", staging="128MiB")'


def test_a_trace_that_an_editor_saved_or_a_later_release_added_to_opens(tmp_path):
    text = json.dumps(json.loads(SAMPLE.read_text()) | {"later": [1]}, indent=2).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "trace.json").write_bytes(text.encode(encoding))
        assert load(tmp_path / "trace.json") == load(SAMPLE)


def test_a_trace_cut_anywhere_says_so(tmp_path):
    whole = json.dumps(json.loads(SAMPLE.read_text()), separators=(",", ":"))
    for length in range(1, len(whole), 7):
        (tmp_path / "trace.json").write_text(whole[:length])
        with pytest.raises(pa.ArgumentError, match="is cut short"):
            load(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\x93NUMPY\xff\xfe", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b'{"traceEvents": []}', "not a poolalgo trace"),
        (b"[1]", "not a poolalgo trace"),
        ({"version": 2, "peak": "new"}, "version 2, newer than this poolalgo's 1: upgrade"),
        ({"version": None}, "version is missing"),
        ({"peak": -1}, "trace.peak cannot be -1"),
        ({"seconds": float("nan")}, "trace.seconds cannot be NaN"),
        ({"holders": [{"tag": "a"}]}, r"trace.holders\[0\].stream is missing"),
        ({"timeline": [{"time": 0, "reserved": 0, "by_tag": {"a": "b"}}]}, r"by_tag\['a'\] cannot be \"b\""),
    ],
    ids=range(11),
)
def test_what_is_no_trace_gets_its_cause(tmp_path, content, cause):
    if isinstance(content, dict):
        content = json.dumps(json.loads(SAMPLE.read_text()) | content).encode()
    (tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(pa.ArgumentError, match=cause):
        load(tmp_path / "trace.json")
