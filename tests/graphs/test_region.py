"""The record of a capture: what each entry reads and writes, and other libraries' work between ours."""

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same

DATA = np.arange(100, dtype="i4")


def entries_of(graph):
    return graph._recorded.holdings.entries


def spanned(x):
    return range(pa.pointer(x), pa.pointer(x) + x.nbytes)


def test_each_call_is_recorded_with_what_it_reads_and_writes(pool):
    x, y, limit, kept = pa.asarray(DATA), pa.empty(50, "i4"), pa.full((), 7, "i4"), pa.Vector(50, "i4")

    def step():
        kept.clear()
        pa.transform(lambda x: x + limit, x[10:60], out=y)
        pa.select(y, lambda y: y > 30, out=kept)

    graph = pa.capture(step)
    clear, transform, select = entries_of(graph)
    counts = [spanned(kept.count), spanned(kept.dropped)]
    assert (clear.reads, clear.writes) == ([], [range(counts[0].start, counts[1].stop)])
    assert (transform.reads, transform.writes) == ([spanned(x[10:60]), spanned(limit)], [spanned(y)])
    assert (select.reads, select.writes) == ([spanned(y)], [spanned(kept.data), *counts])
    assert (select.plan.name, select.plan.options) == ("select", (1,))
    assert not any(entry.is_opaque for entry in entries_of(graph))


def test_a_vector_cannot_move_while_a_graph_uses_its_data(pool):
    v = pa.Vector(10, "i4")
    with pa.capture(lambda: pa.reduce(v.data)), pytest.raises(pa.StateError, match="a graph uses"):
        v.reserve(100)
    v.reserve(100)
    assert v.capacity == 100


@pytest.mark.gpu
@pytest.mark.parametrize("turns", [1, 2, 7])
def test_other_libraries_work_keeps_its_place_between_ours(pool, turns):
    x = pa.asarray(DATA)

    def step(x, add):
        for turn in range(turns):
            x *= 3
            x ^= turn
            add(x)
        x -= 5

    graph = pa.capture(step, x, lambda x: pa.transform(lambda x: x + 1, x, out=x))
    assert [entry.is_opaque for entry in entries_of(graph)] == [True, False] * turns + [True]
    expected = DATA.copy()
    for times in (1, 3):
        graph.replay(times)
        for _ in range(times):
            step(expected, lambda x: np.add(x, 1, out=x))
        assert_same(pa.to_host(x), expected)


@pytest.mark.gpu
def test_a_library_may_fork_a_stream_before_our_call_and_join_it_after(pool):
    import cupy

    x, y, side = pa.asarray(DATA), pa.asarray(DATA), cupy.cuda.Stream(non_blocking=True)

    def step():
        main = cupy.cuda.get_current_stream()
        side.wait_event(main.record())
        with side:
            cupy.add(y, 2, out=y)
        pa.transform(lambda x: x + 1, x, out=x)
        main.wait_event(side.record())
        cupy.add(x, y, out=x)

    pa.capture(step).replay(2)
    assert_same(pa.to_host(x), 3 * DATA + 8)
