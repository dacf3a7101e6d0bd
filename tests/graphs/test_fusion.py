"""Fusion changes the launches of a round, and nothing that a program can see."""

import inspect

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.graphs import control, joining, recording
from tests.graphs.programs import World
from tests.support import assert_same, on_gpu, vector_of

pytestmark = pytest.mark.usefixtures("pool")

N = 100_000
X = np.random.default_rng(0).normal(size=N).astype("f4")


def without_fusion(patch):
    for module in (control, recording):
        patch.setattr(module, "fuse", lambda capture, entries: entries)
    patch.setattr(joining, "_joined", lambda first, second: None)


def kernels(graph):
    return [line.split(":")[0].strip() for line in str(graph).splitlines()[1:]]


def run(seed, how):
    """The contents of the world after two rounds, and the launches of one."""
    world = World(seed)
    if how == "eager":
        for _ in range(2):
            world.run_eagerly()
        return world.contents(), None
    with pytest.MonkeyPatch.context() as patch:
        if how == "unfused":
            without_fusion(patch)
        with pa.capture(world.step, carry=world.carry) as graph:
            graph.replay(2)
            return world.contents(), str(graph)


@pytest.mark.parametrize("group", range(40))
def test_random_programs_give_the_same_bits_fused_unfused_and_eager(group):
    for seed in range(group, 40 * (3 if on_gpu() else 15), 40):  # The GPU has to compile each program's kernels.
        expected, _ = run(seed, "eager")
        (fused, short), (unfused, long) = run(seed, "fused"), run(seed, "unfused")
        assert short.count("\n") <= long.count("\n")
        try:
            assert_same(unfused, expected)
            assert_same(fused, expected)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {short}") from error


def test_most_random_programs_have_something_to_fuse():
    pa.current_pool().close()
    pa.configure(device="cpu")
    assert sum(run(seed, "fused")[1].count("\n") < run(seed, "unfused")[1].count("\n") for seed in range(40)) > 25


def double(x):
    return x * 2


def test_a_chain_of_transforms_and_their_reader_are_one_launch_with_no_temporary(pool):
    x = pa.asarray(X)
    before = pool.stats().in_use
    graph = pa.capture(lambda: pa.reduce(pa.transform(abs, pa.transform(double, pa.transform(double, x))), "max"))
    graph.replay()
    assert kernels(graph) == ["reduce"]
    assert pa.to_host(graph.result) == abs(X * 4).max()
    assert pool.stats().in_use - before < X.nbytes / 4


def test_the_listing_names_each_call_and_its_line():
    x, flag = pa.asarray(X), pa.zeros((), "i4")

    def step():
        y = pa.transform(double, x)
        total = pa.reduce(y)
        pa.cond(flag, lambda: pa.fill(x, 1), lambda: pa.repeat(lambda: pa.fill(x, total), 2))

    at = [f"(test_fusion.py:{inspect.getsourcelines(step)[1] + line})" for line in range(4)]
    assert str(pa.capture(step)).splitlines() == [
        "a round launches",
        f"  reduce: transform {at[1]} + reduce {at[2]}",
        "  if",
        f"    fill: fill {at[3]}",
        "  else",
        "    repeat",
        f"      fill: fill {at[3]}",
    ]
    assert str(pa.capture(lambda: None)) == "a round launches nothing"


def test_a_transform_in_place_is_folded_into_the_select_that_overwrites_it():
    bank = vector_of((X, -X), N + 5)

    def step():
        x, e = bank
        pa.transform(lambda x, e: x + e * e, x, e, out=x)
        pa.select(bank, lambda x, e: x < 1, out=bank)

    graph = pa.capture(step)
    graph.replay()
    moved = X + X * X
    assert kernels(graph) == ["select"]
    assert_same(pa.to_host(bank), (moved[moved < 1], -X[moved < 1]))


def escapes(x, y):
    t = pa.transform(double, x)
    return pa.reduce(t, "max"), t


def a_view_escapes(x, y):
    t = pa.transform(double, x)
    return pa.reduce(t, "max"), t[5:9]


def is_the_users_array(x, y):
    return pa.reduce(pa.transform(double, x, out=y), "max"), y


def its_input_changes_first(x, y):
    t = pa.transform(double, x)
    pa.scan(y, out=x)
    return (pa.reduce(t, "max"),)


def is_read_in_part(x, y):
    t = pa.transform(double, x)
    return pa.reduce(t, "max"), pa.reduce(t[:9], "max")


def is_read_in_a_branch(x, y):
    t = pa.transform(double, x)
    pa.cond(total := pa.reduce(t, "max"), lambda: pa.scan(t, "max", out=y))
    return total, y


def is_a_table(x, y):
    t = pa.transform(double, x)
    return pa.reduce(t, "max"), pa.reduce(pa.mapped(lambda y: pa.gather(t, 3), y), "max")


def is_costly_and_read_twice(x, y):
    t = pa.transform(lambda x: np.sin(x) * 0 + x * 2, x)
    return pa.reduce(t, "max"), pa.reduce(t, "min")


KEPT = [
    escapes,
    a_view_escapes,
    is_the_users_array,
    its_input_changes_first,
    is_read_in_part,
    is_read_in_a_branch,
    is_a_table,
    is_costly_and_read_twice,
]


@pytest.mark.parametrize("step", KEPT)
def test_a_transform_is_still_stored_if_it(step):
    graph = pa.capture(step, pa.asarray(X), pa.zeros(N, "f4"))
    graph.replay()
    assert kernels(graph)[0] == "transform"
    assert pa.to_host(graph.result[0]) == 2 * X.max()
    assert_same(pa.to_host(graph.result), pa.to_host(step(pa.asarray(X), pa.zeros(N, "f4"))))


def test_a_cheap_transform_is_folded_into_each_of_its_readers():
    x = pa.asarray(X)
    graph = pa.capture(lambda: [(t := pa.transform(double, x)) is None, pa.reduce(t, "max"), pa.reduce(t, "min")][1:])
    graph.replay()
    assert kernels(graph) == ["reduce", "reduce"]
    assert pa.to_host(tuple(graph.result)) == (2 * X.max(), 2 * X.min())


@pytest.mark.gpu
def test_what_another_library_may_read_is_still_written():
    x, y = pa.asarray(X), pa.zeros(N, "f4")

    def step(keeps):
        t = pa.transform(double, x)
        total = pa.reduce(t, "max")
        t = t if keeps else x
        pa.fill(y, 0)
        y[:] += t
        return total

    for keeps, first, expected in ((True, "transform", 2 * X), (False, "reduce", X)):
        graph = pa.capture(step, keeps)
        graph.replay()
        assert kernels(graph)[0] == first and kernels(graph)[-1] == "other libraries' work"
        assert_same(pa.to_host(y), expected)


def test_neighbouring_transforms_fills_and_count_updates_are_one_kernel():
    x, y, z, steps = pa.asarray(X), pa.zeros(N, "f4"), pa.empty(7, "i2"), pa.zeros((), "i8")
    log = pa.Vector(9, "i8")

    def step():
        pa.fill(y, 3)
        pa.transform(lambda x, y: x + y, x, y, out=x)
        pa.transform(lambda x, y: x * y, x, y, out=y)
        pa.fill(z, 4)
        log.append(steps)
        pa.transform(lambda t: t + 1, steps, out=steps)

    graph = pa.capture(step)
    graph.replay(2)
    assert len(kernels(graph)) == 1
    assert_same(pa.to_host((x, y, z, log)), (X + 3 + 3, (X + 3 + 3) * 3, np.full(7, 4, "i2"), np.arange(2)))


@pytest.mark.parametrize(("n", "launches"), [(200, 1), (N, 2)])
def test_a_step_that_depends_on_other_threads_shares_a_kernel_only_within_one_block(n, launches):
    x, y = pa.asarray(X[:n]), pa.empty(n, "f4")

    def step():
        pa.transform(double, x, out=x)
        pa.copy(x[::-1], out=y)

    graph = pa.capture(step)
    graph.replay(2)
    assert len(kernels(graph)) == launches
    assert_same(pa.to_host(y), 4 * X[:n][::-1])


def test_faults_keep_their_lines():
    table, a, b = pa.arange(5), vector_of(np.arange(9), 20), vector_of(np.arange(9), 20)

    def step():
        t = pa.transform(lambda a, b: a + b, a, b)
        t = pa.transform(lambda i: pa.gather(table, i), t)
        return pa.reduce(t)

    graph, first = pa.capture(step), inspect.getsourcelines(step)[1]
    assert kernels(graph) == ["reduce"]
    graph.replay()
    with pytest.raises(pa.DeviceFault, match=rf"gather: index \d+ .* length 5 .*line {first + 2}, round 1"):
        pa.to_host(graph.result)
    a.assign([1, 1])
    graph.replay()
    with pytest.raises(
        pa.DeviceFault, match=rf"transform: one argument has 2 rows .* has 9.*line {first + 1}, round 1"
    ):
        pa.to_host(graph.result)


def test_a_transform_that_overflows_is_not_folded():
    x = vector_of(X)

    def step():
        return pa.reduce(pa.transform(double, x, out=pa.Vector(9, "f4")), "max")

    graph = pa.capture(step)
    graph.replay()
    with pytest.raises(pa.CapacityError, match="transform: a Vector of capacity 9"):
        pa.to_host(graph.result)


def test_one_column_of_a_temporary_vector_may_be_replaced():
    x = vector_of(X, N + 1)

    def step():
        first, _ = pa.transform(lambda x: (x + 1, x + 2), x)
        pa.fill(first, 0)

    assert pa.capture(step).run(2) == 2


def test_a_draw_does_not_move_past_a_reader_of_its_generators_state():
    x, random = pa.zeros(N), pa.Random(1)

    def step():
        t = pa.transform(lambda x: random.uniform(), x)
        return pa.scan(random.state), pa.reduce(t)

    graph = pa.capture(step)
    graph.replay()
    assert pa.to_host(graph.result[0]).tolist() == [1, 2]


def test_a_long_chain_is_cut_into_kernels_that_compile_quickly():
    x = pa.arange(N)

    def step():
        for _ in range(40):
            pa.transform(lambda x: x + 1, x, out=x)

    graph = pa.capture(step)
    graph.replay()
    assert len(kernels(graph)) == 3
    assert_same(pa.to_host(x), np.arange(N) + 40)
