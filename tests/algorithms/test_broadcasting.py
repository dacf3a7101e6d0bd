import numpy as np
import pytest

import poolalgo as pa
from poolalgo.planning import places
from tests.algorithms.shared import Case, shared_checks
from tests.support import assert_same, on_device, vector_of

SHAPES = [
    ((5, 3), (3,)),
    ((5, 1), (7,)),
    ((1,), (9,)),
    ((), (2, 3)),
    ((4,), (1, 4)),
    ((2, 1, 3, 1), (5, 1, 7)),
    ((3, 3), (3,)),
    ((2, 3, 4), (2, 1, 1)),
    ((0, 1), (1, 4)),
    ((3, 0), (1,)),
]


def numbered(shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)


def both(a, b):
    return a * 1000 + b


CASES = [
    Case(
        "transform-broadcast",
        lambda *columns, **options: pa.transform(lambda x, scale, shift: x * scale + shift, *columns, **options),
        lambda rng, n, dtype: tuple(rng.integers(0, 9, shape).astype(dtype) for shape in ((n, 7), (n, 1), (7,))),
        lambda x, scale, shift: x * scale + shift,
        dtypes=("f4", "u1"),
        rows=(0, 1),
        in_place=lambda x, scale, shift: x,
    )
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_shapes(pool, shapes):
    for a, b in (map(numbered, shapes), map(numbered, shapes[::-1])):
        x, y = on_device((a, b))
        assert_same(pa.to_host(pa.transform(both, x, y)), both(a, b))
        assert_same(pa.to_host(pa.transform(both, (x, y))), both(a, b))
        lazy = pa.mapped(both, x, pa.mapped(np.negative, y))
        assert lazy.ndim == both(a, b).ndim
        assert_same(pa.to_host(pa.reduce(lazy, axis=0)), both(a, -b).sum(0))
        assert_same(pa.to_host(pa.scan(lazy)), both(a, -b).cumsum(-1))


def test_wide_positions(pool, monkeypatch):
    monkeypatch.setattr(places, "MAX_NARROW_SIZE", 0)
    a, b = numbered((9, 1, 1000)), numbered((7, 1))
    assert_same(pa.to_host(pa.transform(both, *on_device((a, b)))), both(a, b))


def test_one_plan_tells_a_row_from_rows(pool):
    for n, m in ((4, 4), (4, 1), (1, 4), (1, 1), (5, 5), (5, 1)):
        a, b = numbered((n, 3)), numbered((m, 3))
        assert_same(pa.to_host(pa.transform(both, *on_device((a, b)))), both(a, b))


def test_nothing_is_copied(pool):
    x, row = pa.zeros((1000, 50)), pa.zeros(50)
    assert pa.prepare(pa.transform, np.add, x, row, out=x) == 0


def test_a_vector_keeps_its_rows(pool):
    a = numbered((4, 3))
    for b in (numbered((3,)), numbered((1, 3)), numbered(())):
        assert_same(pa.to_host(pa.transform(both, vector_of(a, 9), pa.asarray(b))), both(a, b))
    with pytest.raises(pa.DeviceFault, match="has 4 rows"):
        pa.to_host(pa.transform(both, vector_of(a, 4), vector_of(a[:1], 1)))
    with pytest.raises(pa.ArgumentError, match=r"Vector\.wrap"):
        pa.transform(both, pa.asarray(a), vector_of(a[0], 3))


def test_a_row_of_the_output_is_no_input(pool):
    x = pa.asarray(numbered((4, 3)))
    with pytest.raises(pa.ArgumentError, match="overlap"):
        pa.transform(np.subtract, x, x[0], out=x)


def test_a_broadcast_draw_is_made_once(pool):
    random = pa.Random(1)
    noise = pa.mapped(lambda x: x + random.uniform(), pa.zeros(5))
    found = pa.to_host(pa.transform(np.add, pa.zeros((3, 5)), noise))
    assert_same(found, np.tile(pa.to_host(pa.Random(1).uniform(size=5)), (3, 1)))


def test_parameters_of_draws_broadcast_to_the_size(pool):
    low = pa.asarray(np.array([0, 10, 20]))
    assert (pa.to_host(pa.Random(1).uniform(low, pa.transform(lambda x: x + 1, low), (50, 3))) // 10 == [0, 1, 2]).all()
    for size in (1, (), (3, 1)):
        with pytest.raises(pa.ArgumentError, match="does not broadcast to size"):
            pa.Random(1).normal(low, size=size)


def test_in_a_capture(pool):
    def step(x, row):
        centred = pa.transform(lambda x, top: x - top, x, pa.reduce(x, "max")[:, None])
        pa.transform(lambda row: row + 1, row, out=row)
        pa.transform(lambda x, row: x * row % 101, centred, row, out=x)
        pa.transform(lambda row: row * 2 % 13, row, out=row)

    a, b = numbered((300, 7)), numbered((7,))
    x, row = on_device((a, b))
    pa.capture(step, x, row).replay(3)
    for _ in range(3):
        a, b = (a - a.max(1, keepdims=True)) * (b + 1) % 101, (b + 1) * 2 % 13
    assert_same(pa.to_host((x, row)), (a, b))
