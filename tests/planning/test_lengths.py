"""A plan serves a range of lengths. The oracle is the plan that its planner makes afresh for one of them."""

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import devices
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.planning.values import Sizes
from tests.algorithms.shared import each, every_case, leaves
from tests.support import on_device

TABLE = every_case()


@pytest.fixture
def launches(monkeypatch):
    """Takes the place of running: for each call its scratch, its kernels, their shapes and their words."""
    backend, seen = devices.backend_for("cpu"), []

    def load(recipe, may_wait):
        def pack(values):
            at_slots = [*(slot << 48 for slot in range(200)), *values]  # Addresses change, and their slots do not.
            return [
                (source, cooperative, [eval(str(n), {"values": at_slots}) for n in (*shape, *words)])
                for source, shape, (words,), cooperative in recipe.launches
            ]

        return pack

    monkeypatch.setattr(backend, "load", load)
    monkeypatch.setattr(backend, "launch", lambda work, stream: seen.append(work))
    with pa.configure(device="cpu"):
        yield seen


@pytest.mark.parametrize("as_vectors", [False, True], ids=["arrays", "vectors"])
@pytest.mark.parametrize("case", TABLE.values(), ids=lambda case: case.name)
def test_a_plan_launches_what_a_planner_of_plain_ints_would(launches, case, as_vectors, monkeypatch):
    near = [size + step for size in (case.usual_size, *case.thresholds) if size < 100_000 for step in (9, 1, 0, -1)]
    plans = pa.current_pool()._core.plans
    for n in (*near, 40, 3, 1, 0):
        inputs = case.as_vectors(case.arguments(n), 5) if as_vectors else on_device(case.arguments(n))
        forms = each(form_of, case.call(*inputs))
        shared, kept = launches[-1], dict(plans)
        with monkeypatch.context() as patch:
            patch.setattr("poolalgo.dispatch.call.Sizes", plain_sizes)
            plans.clear()
            assert each(form_of, case.call(*inputs)) == forms
        assert launches[-1] == shared
        plans.clear()
        plans.update(kept)


def plain_sizes(lengths):
    sizes = Sizes(())
    sizes.lengths = list(lengths)
    return sizes


def form_of(result):
    return [(x.shape, x.dtype) for x in leaves(result.data if isinstance(result, pa.Vector) else result)]


def test_100000_calls_of_changing_lengths_make_few_plans(launches, monkeypatch):
    made, plan = [], PoolCall._routine_for
    monkeypatch.setattr(devices.backend_for("cpu"), "load", lambda recipe, may_wait: lambda values: None)
    monkeypatch.setattr(PoolCall, "_routine_for", lambda call, *rest: made.append(call.name) or plan(call, *rest))
    x = pa.empty(1 << 22, "f4")
    calls = [
        lambda x: pa.sort_by_key(x, x),
        lambda x: pa.select(x, lambda x: x > 0),
        lambda x: pa.top_k(x, 10),
        lambda x: pa.scan(x, out=x),
        lambda x: pa.arange(len(x)),
    ]
    for n in (2 ** np.random.default_rng(0).uniform(0, 22, 20_000)).astype(int).tolist():
        for call in calls:
            call(x[:n])
        launches.clear()
    assert max(map(made.count, set(made))) <= 24 and len(set(made)) == len(calls)


def test_a_size_is_not_used_after_planning():
    sizes = Sizes([5])
    (n,) = sizes.lengths
    assert n > 3 and not n // 2 > 4
    doubled = sizes.slot_of(2 * n)
    sizes_for = sizes.compile()
    assert [sizes_for((length,)) and sizes_for((length,))[doubled] for length in (3, 4, 9, 10)] == [None, 8, 18, None]
    with pytest.raises(AssertionError, match="host version"):
        n + 1
