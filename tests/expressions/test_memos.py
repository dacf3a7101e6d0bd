"""A function is traced again whenever that could give anything new."""

import types
import weakref

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.expressions import steps, tracer

pytestmark = pytest.mark.usefixtures("pool")
X = np.array([1, 2, 3], "i4")


def applied(fn):
    return pa.to_host(pa.transform(fn, pa.asarray(X)))


def defined(source, **names):
    exec(source, names)
    return names["fn"]


@pytest.fixture
def traces(monkeypatch):
    """Each function that is really run."""
    seen, real = [], tracer.trace
    monkeypatch.setattr(tracer, "trace", lambda fn, *rest: seen.append(fn) or real(fn, *rest))
    return seen


def test_a_function_of_constants_is_run_once(traces):
    step = np.float32(0.5)
    for _ in range(3):
        assert applied(lambda x, k=2: np.minimum(x * step + k, 3).astype("f4")).tolist() == [2.5, 3, 3]
    assert len(traces) == 1


@pytest.mark.parametrize("where", ["global", "closure", "default", "keyword"])
def test_a_new_value_is_seen_even_if_it_is_equal(where):
    as_global = defined("fn = lambda x: x * k", k=None)
    for k in (1, 1.0, True, 0.0, -0.0, np.int64(2), np.float32(2)):
        as_global.__globals__["k"] = k
        fn = {
            "global": as_global,
            "closure": lambda x: x * k,  # noqa: B023
            "default": lambda x, k=k: x * k,
            "keyword": lambda x, *, k=k: x * k,
        }[where]
        assert applied(fn).tobytes() == (X * k).tobytes()


@pytest.mark.parametrize(
    "source",
    [
        "fn = lambda x: x + state.sign",
        "fn = lambda x: x + items[0]",
        "fn = lambda x: x + read()",
        "fn = lambda x: (lambda: x + state.sign)()",
        "def fn(x):\n from sys import changing\n return x + changing",
    ],
)
def test_what_changes_behind_a_name_is_seen(source, monkeypatch):
    state, items = types.ModuleType("state"), [0]
    fn = defined(source, state=state, items=items, read=lambda: items[0])
    for k in range(3):
        state.sign = items[0] = k
        monkeypatch.setattr("sys.changing", k, raising=False)
        assert applied(fn).tolist() == (X + k).tolist()


@pytest.mark.filterwarnings("ignore:.*draws a random number on the host")
def test_numpys_random_numbers_are_drawn_again():
    assert len({applied(lambda x: x * np.random.random())[0] for _ in range(3)}) == 3


def test_side_effects_are_repeated():
    flag = None

    def on_closure(x):
        nonlocal flag
        flag = True
        return x

    on_global = defined("def fn(x):\n global flag\n flag = True\n return x")
    for _ in range(3):
        flag = on_global.__globals__["flag"] = False
        applied(on_closure), applied(on_global)
        assert flag and on_global.__globals__["flag"]


def test_an_array_that_a_function_used_is_not_kept():
    def use(k):
        assert applied(lambda x: x + k).tolist() == [8, 9, 10]
        return weakref.ref(k)

    array = use(pa.full((), 7, "i4"))
    assert array() is None


def test_memos_are_bounded(monkeypatch):
    monkeypatch.setattr(steps, "MAX_STEPS", 4)
    steps.roots.clear()
    for k in range(10):
        assert applied(defined(f"fn = lambda x: x + {k}")).tolist() == (X + k).tolist()
        assert sum(len(root.memos) for root in steps.roots.values()) <= 4
