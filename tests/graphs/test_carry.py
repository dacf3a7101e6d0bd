"""Carrying state from round to round: carry=, and the assignments that a graph cannot repeat."""

import dataclasses
import functools
import pickle
import types
import weakref

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends.faults import place_of
from tests.graphs.steps import add, bump, counters, number
from tests.support import assert_same, vector_of

pytestmark = pytest.mark.usefixtures("pool")

A, B = np.arange(40) * 7 % 11, np.arange(40) % 5


def calls_of(graph):
    return [place_of(site)[0] for entry in graph._recorded.holdings.entries for site in entry.sites]


def mix(a, b):
    return pa.transform(lambda a, b: a * 3 + b, a, b)


def with_a_later_reader(a, b):
    new = add(a, 1)
    return new, mix(new[::-1], b)


def with_the_old_value_read_later(a, b):
    return add(a, 1), mix(b, a)


# Each has the step, the same in NumPy, and how many copies it needs.
STEPS = {
    "in place": (lambda a, b: (add(a, 1, out=a), b), lambda a, b: (a + 1, b), 0),
    "new arrays": (lambda a, b: (add(a, 1), pa.scan(b, "xor")), lambda a, b: (a + 1, np.bitwise_xor.accumulate(b)), 0),
    "one call": (lambda a, b: pa.transform(lambda a, b: (b, a + b), a, b), lambda a, b: (b, a + b), 0),
    "a later reader": (with_a_later_reader, lambda a, b: (a + 1, (a + 1)[::-1] * 3 + b), 0),
    "the old value later": (with_the_old_value_read_later, lambda a, b: (a + 1, b * 3 + a), 1),
    "a swap": (lambda a, b: (b, a), lambda a, b: (b, a), 3),
    "a shift": (lambda a, b: (mix(a, b), a), lambda a, b: (a * 3 + b, a), 2),
    "a reversed view": (lambda a, b: (a[::-1], add(b[::-1], 1)), lambda a, b: (a[::-1], b[::-1] + 1), 3),
    "one result twice": (lambda a, b: (mix(a, b),) * 2, lambda a, b: (a * 3 + b,) * 2, 1),
    "a look-up in itself": (lambda a, b: (pa.gather(a, b), b), lambda a, b: (a[b], b), 1),
    "a sort of itself": (lambda a, b: (pa.sort(a), b), lambda a, b: (np.sort(a), b), 1),
    "a sort of another": (lambda a, b: (pa.sort(mix(a, b)), b), lambda a, b: (np.sort(a * 3 + b), b), 0),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_round_is_a_parallel_assignment(name):
    step, model, copies = STEPS[name]
    carry, expected = (pa.asarray(A.copy()), pa.asarray(B.copy())), (A, B)
    graph = pa.capture(step, carry=carry)
    assert graph.result is carry and sum(name in ("carry", "copy") for name in calls_of(graph)) == copies
    assert_same(pa.to_host(carry), expected)
    for times in (1, 4):
        graph.replay(times)
        for _ in range(times):
            expected = model(*expected)
        assert_same(pa.to_host(carry), expected)


def test_a_result_may_be_a_mapped():
    carry = pa.asarray(A.copy()), pa.asarray(B.copy())
    pa.capture(lambda a, b: pa.mapped(lambda a, b: (b, a + b), a, b), carry=carry).replay(2)
    assert_same(pa.to_host(carry), (A + B, A + 2 * B))


def test_the_carry_comes_before_the_arguments():
    (t,) = counters(1)
    graph = pa.capture(add, 5, carry=t)
    assert (graph.run(3), number(graph.result), calls_of(graph)) == (3, 15, ["transform"])


def test_a_result_that_the_program_keeps_is_still_written():
    (t,), kept = counters(1), []
    graph = pa.capture(lambda t: kept.append(add(t, 1)) or kept[0], carry=t)
    graph.replay(3)
    assert (number(t), number(kept[0])) == (3, 3)


def test_a_strided_or_unaligned_carry():
    x = pa.arange(20)
    pa.capture(lambda a, b: (add(a, 100), add(b, 1)), carry=(x[1:9], x[10::2])).replay(2)
    expected = np.arange(20)
    expected[1:9] += 200
    expected[10::2] += 2
    assert_same(pa.to_host(x), expected)


def test_memory_that_served_another_array_meanwhile():
    x = pa.arange(20)

    def step(x):
        total = pa.reduce(add(x, 1))
        pa.fill(pa.empty(30, "i8"), 0)
        return pa.transform(lambda i: i + total, pa.arange(20), out=pa.empty(20, "i8"))

    pa.capture(step, carry=x).replay()
    assert_same(pa.to_host(x), np.arange(20) + 210)


@pytest.mark.parametrize("wraps", [False, True])
def test_a_vector_is_carried_with_its_count(wraps):
    v = vector_of((A, B), 64) if wraps else pa.Vector(64, ("i8", "i8"))
    v.assign((A, B))

    def step(v):
        return pa.select(pa.transform(lambda a, b: (a - b, b), v), lambda a, b: a > 0)

    graph = pa.capture(step, carry=v)
    graph.replay(3)
    assert_same(pa.to_host(v), ((A - 3 * B)[A > 3 * B], B[A > 3 * B]))
    assert ("carry" in calls_of(graph)) == wraps


def test_a_vector_that_is_selected_from_itself_needs_no_copy():
    v, (limit,) = pa.Vector(5000, "i8"), counters(1)
    v.extend(np.arange(5000) % 100)
    graph = pa.capture(lambda v, limit: (pa.select(v, lambda x: x > limit), add(limit, 10)), carry=(v, limit))
    graph.replay(4)
    assert_same(pa.to_host(v), np.tile(np.arange(31, 100), 50))
    assert calls_of(graph) == ["select", "transform"]


def test_a_result_that_does_not_fit_its_vector_is_a_fault():
    graph = pa.capture(lambda v: pa.nonzero(pa.full(9, 1)), carry=pa.Vector(4, "i8"))
    with pytest.raises(pa.CapacityError):
        graph.run(2)


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (lambda a, v: (a[:3], v), r"carry\[0\] is an array of int64 with shape \(4,\).*shape \(3,\)"),
        (lambda a, v: (add(a, 0.5), v), "returned an array of float64"),
        (lambda a, v: (a, a), r"carry\[1\] is a Vector of int64"),
        (lambda a, v: (v, v), "returned a Vector"),
        (lambda a, v: (a, None), "None"),
        (lambda a, v: a, "carry has 2 items"),
        (lambda a, v: None, "returned None"),
    ],
)
def test_a_result_of_another_form_is_refused(step, text):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=text):
        pa.capture(step, carry=(pa.arange(4), pa.Vector(4, "i8")))


@pytest.mark.parametrize(
    ("carry", "text"),
    [
        (lambda x: (x, x), "shares memory"),
        (lambda x: (x[:3], x[2:]), "shares memory"),
        (lambda x: 3, "not an array"),
        (lambda x: [x], "not an array"),
        (lambda x: pa.Vector(3, ("i8", "i8"))[0], "one column"),
    ],
)
def test_a_bad_carry_is_refused(carry, text):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=text):
        pa.capture(lambda *items: items, carry=carry(pa.arange(4)))


def test_columns_of_one_array_may_be_carried():
    x = pa.asarray(np.arange(6).reshape(3, 2))
    pa.capture(lambda a, b: (b, a), carry=(x[:, 0], x[:, 1])).replay(3)
    assert pa.to_host(x).tolist() == [[1, 0], [3, 2], [5, 4]]


# Assignments


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object

    def step(self):
        self.x = add(self.x, 1)


class Nested:
    def __init__(self, x):
        self.parts = {"first": [Slotted(x)]}

    def __call__(self):
        self.parts["first"][0].step()


def in_a_closure(x):
    def step():
        nonlocal x
        x = add(x, 1)

    return step


def in_a_global(x):
    scope = {"__name__": "script", "add": add, "position": x}
    exec("def move():\n    global position\n    position = add(position, 1)\nstep = lambda: move()", scope)
    return scope["step"]


def in_a_generator(x):
    def steps(x):
        while True:
            x = add(x, 1)
            yield

    simulation = steps(x)
    return lambda: next(simulation)


def by_a_swap(x):
    s = types.SimpleNamespace(old=x, new=pa.copy(x))

    def step():
        add(s.old, 1, out=s.new)
        s.old, s.new = s.new, s.old

    return step


def by_a_shift(x):
    s = types.SimpleNamespace(last=pa.copy(x), now=pa.copy(x))

    def step():
        s.last, s.now = s.now, add(x, 1)

    return step


def of_a_vector(x):
    s = types.SimpleNamespace(v=pa.select(x, lambda x: x >= 0))
    return functools.partial(lambda s: setattr(s, "v", add(s.v, 1)), s)


def by_cupy(x):
    s = types.SimpleNamespace(x=x)
    return lambda: setattr(s, "x", s.x + 1)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda x: Slotted(x).step, r"self\.x"),
        (Nested, r"parts\['first'\]\[0\]\.x"),
        (in_a_closure, "to x,"),
        (in_a_global, "to position,"),
        (in_a_generator, "to x,"),
        (by_a_swap, r"s\.old, s\.new"),
        (by_a_shift, r"s\.now"),
        (of_a_vector, r"\.v,"),
        pytest.param(by_cupy, r"s\.x", marks=pytest.mark.gpu),
    ],
)
def test_an_assignment_that_a_second_round_would_need_is_refused(make, name):
    graph = pa.capture(make(pa.zeros(3, "i8")))
    for repeat in (graph.replay, graph.run, lambda times: pa.capture(graph.replay, times)):
        with pytest.raises(pa.StateError, match=f"{name}.*carry="):
            repeat(5)
    assert number(graph.rounds) == 0


def test_two_graphs_may_take_turns():
    x = pa.zeros(3, "i8")
    step = by_a_swap(x)
    graphs = pa.capture(step), pa.capture(step)
    for graph in graphs * 3:
        with pytest.warns(RuntimeWarning, match=r"s\.old.*carry=") as caught:
            graph.replay()
    assert pa.to_host(x).tolist() == [6, 6, 6] and caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_assignments_that_need_no_repeating_are_allowed():
    s = types.SimpleNamespace(x=pa.zeros(3, "i8"), spare=pa.zeros(3, "i8"), total=pa.zeros((), "i8"))
    s.view = s.x[1:]

    def step():
        for _ in range(2):
            s.x, s.spare = add(s.x, 1, out=s.spare), s.x
        s.view, s.total, s.new = s.x[1:], pa.reduce(s.x), pa.copy(s.x)

    pa.capture(step).replay(5)
    assert (number(s.total), pa.to_host(s.new).tolist()) == (30, [10, 10, 10])


# Values that no round has written


@pytest.mark.parametrize("as_vector", [False, True])
def test_a_flag_that_the_graph_makes_is_true_until_a_round_has_written_it(as_vector):
    (t,) = counters(1)
    del [pa.zeros(n, "i8") for n in (1, 1, 1, 2, 2)][:]

    def step():
        bump(t)
        flag = pa.transform(lambda t: t < 11, t)
        return pa.nonzero(flag.reshape(1)) if as_vector else flag

    loop = pa.capture(step)
    loop.replay(0)
    assert [loop.run(100, while_nonzero=loop.result) for _ in range(2)] == [11, 0]


def test_a_vector_that_the_graph_makes_is_empty_before_any_round():
    x, s = pa.arange(1, 3), types.SimpleNamespace()
    del [pa.full(2, 2) for _ in range(9)][:]

    def step():
        s.made = pa.Vector(2, "i8")
        return {"found": pa.nonzero(x)}

    found = pa.capture(step).result["found"]
    assert [len(rows) for rows in pa.to_host((found, s.made))] == [0, 0] and number(found.dropped) == 0


@pytest.mark.parametrize("read", [bool, int, lambda x: bool(x > 0), lambda x: x.item()])
@pytest.mark.parametrize("value", [lambda t, v: t, lambda t, v: add(t, 1), lambda t, v: v.count])
def test_python_cannot_read_a_device_value_in_the_step(read, value):
    v = pa.Vector(1, "i8")
    with pytest.raises(pa.StateError, match="cond"):
        pa.capture(lambda t: add(t, 1) if read(value(t, v)) else t, carry=pa.zeros((), "i8"))


def test_a_vector_is_no_truth_value():
    with pytest.raises(TypeError, match="cond"):
        pa.capture(bool, pa.Vector(1, "i8"))


def test_after_the_capture_a_result_is_an_ordinary_array(pool):
    x = pa.arange(4)
    graph = pa.capture(lambda: (total := pa.reduce(x), pa.transform(lambda x: total - x, x)))
    graph.run(1)
    total, rest = graph.result
    rest += 1
    assert (int(total), total.item(), bool(total), (rest * 2).tolist()) == (6, 6, True, [14, 12, 10, 8])
    assert type(rest + 1) is type(pickle.loads(pickle.dumps(rest))) is pool.xp.ndarray
    assert repr(rest) == "array([7, 6, 5, 4])"


def test_a_vectors_old_counts_may_be_carried_on():
    v, (count, dropped) = pa.Vector(2, "i8", on_overflow="drop"), counters(2)
    v.extend([1, 2, 3, 4, 5])
    pa.capture(lambda v, *_: (pa.nonzero(pa.full(1, 1)), v.count, v.dropped), carry=(v, count, dropped)).replay()
    assert list(map(number, (v.count, count, dropped))) == [1, 2, 3]


def test_looking_for_assignments_runs_none_of_the_users_code():
    class Hostile:
        def __getattribute__(self, name):
            raise AssertionError(name)

        __eq__ = __repr__ = __iter__ = __getattribute__
        __hash__ = object.__hash__

    (t,), endless = counters(1), [[object() for _ in range(1000)] for _ in range(100)]
    endless.append(endless)
    graph = pa.capture(lambda *_: bump(t), Hostile(), {Hostile(): Hostile()}, endless, weakref.proxy(Hostile()))
    assert graph.run(3) == number(t) == 3
