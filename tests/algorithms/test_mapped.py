"""What is particular to `mapped`. The shared checks give one to every algorithm."""

import inspect

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, vector_of

pytestmark = pytest.mark.usefixtures("pool")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 30_011)).astype("f4")


def test_each_call_computes_it_from_the_columns_as_they_are_then():
    x = pa.asarray(X)
    doubled = pa.mapped(lambda x: 2 * x, x)
    assert_same(pa.to_host(doubled), 2 * X)
    pa.copy(Y, out=x)
    assert_same(pa.fetch(doubled).result(), 2 * Y)
    assert_same(pa.to_host(pa.asarray(doubled, "f8")), (2 * Y).astype("f8"))


def test_it_nests_unpacks_and_follows_a_vector():
    bank = vector_of((X, Y), len(X) + 9)
    total, difference = pair = pa.mapped(lambda x, y: (x + y, (x - y).astype("f8")), bank)
    assert (pair.dtype, pair[1].dtype, pair.ndim) == ((np.float32, np.float64), np.float64, 1)
    product = pa.mapped(lambda a, b, y: a * b + y, total, difference, bank[1])
    assert_same(pa.to_host((pair, product)), ((X + Y, (X - Y).astype("f8")), (X + Y) * (X - Y).astype("f8") + Y))
    bank.assign((X[:3], Y[:3]))
    assert_same(pa.to_host(pa.sort(total)), np.sort((X + Y)[:3]))


ONE_PASS = {
    "reduce": pa.reduce,
    "argmax": pa.argmax,
    "bincount": lambda x: pa.bincount(x, 8),
    "histogram": lambda x: pa.histogram(x, 4, (0, 8)),
    "scan": pa.scan,
    "offsets": pa.offsets,
    "select": lambda x: pa.select(x, lambda x: x > 2),
    "nonzero": pa.nonzero,
    "gather": lambda x: pa.gather(pa.empty(8, "f4"), x),
    "scatter": lambda x: pa.scatter(x, x, out=pa.empty(8, "i4"), op="max"),
    "searchsorted": lambda x: pa.searchsorted(pa.empty(8, "i4"), x),
    "reduce_by_key": lambda x: pa.reduce_by_key(pa.empty(1 << 18, "i4"), x),
    "copy": pa.copy,
    "extend": lambda x: pa.Vector(1 << 18, "i8").extend(x),
}


@pytest.mark.parametrize("name", ONE_PASS)
def test_an_algorithm_that_reads_it_once_does_not_store_it(pool, name):
    x, peaks = pa.zeros(1 << 18, "i4"), []
    for given in (x, pa.mapped(lambda x: x & 7, x)):
        pool.reset_peak()
        ONE_PASS[name](given)
        peaks.append(pool.stats().peak)
    assert peaks[1] - peaks[0] < x.nbytes / 8


@pytest.mark.parametrize("n", [30_011, 1_100_000])
@pytest.mark.parametrize(
    "fn", [lambda a, b, c: (a * b + c).astype("f4"), lambda a, b, c: np.sin(np.cos(np.exp(np.tanh(a))))]
)
def test_a_float_total_has_the_bits_of_the_stored_one(fn, n):
    columns = [pa.asarray(RNG.normal(size=n)) for _ in range(3)]
    for algorithm in (pa.reduce, pa.scan):
        assert_same(*pa.to_host((algorithm(pa.mapped(fn, *columns)), algorithm(pa.transform(fn, *columns)))))


@pytest.mark.parametrize("n", [1000, 200_000, 1_300_001])
def test_a_costly_function_selects_in_place_from_a_vector_of_any_size(n):
    keys, table = RNG.integers(0, 10**6, n), np.sort(RNG.integers(0, 10**6, 99))
    v, on_device = vector_of(keys, n + 7), pa.asarray(table)
    pa.select(v, lambda key: pa.searchsorted(on_device, key) % 3 == 0, out=v)
    assert_same(pa.to_host(v), keys[np.searchsorted(table, keys) % 3 == 0])


def test_an_output_may_be_one_of_its_columns():
    for algorithm, expected in ((pa.copy, -X), (pa.sort, np.sort(-X)), (pa.scan, None)):
        x = pa.asarray(X)
        stored = pa.to_host(algorithm(pa.transform(lambda x: -x, x))) if expected is None else expected
        assert_same(pa.to_host(algorithm(pa.mapped(lambda x: -x, x), out=x)), stored)
    v = vector_of(X, 2 * len(X))
    pa.select(pa.mapped(lambda x: -x, v), lambda x: x > 0, out=v)
    v.extend(pa.mapped(lambda x: x + 1, v))
    kept = -X[X < 0]
    assert_same(pa.to_host(v), np.concatenate([kept, kept + 1]))


def test_it_is_a_scalar_and_a_table_too():
    half, table = pa.mapped(lambda n: n / 2, pa.asarray(np.int64(5))), pa.mapped(lambda i: i * i, pa.arange(9))
    assert_same(pa.to_host(pa.full(2, half)), np.full(2, 2.5))
    assert_same(pa.to_host(pa.transform(lambda i: pa.gather(table, i) + half, pa.arange(3))), np.array([2.5, 3.5, 6.5]))


def test_a_fault_in_a_row_that_the_reader_skips_is_still_raised():
    table, indices = pa.arange(5), pa.asarray(np.array([0, 1, 2, 7]))
    items = pa.mapped(lambda i: pa.gather(table, i), indices)
    calls = [
        lambda: pa.reduce(items, segments=pa.asarray(np.array([0, 2]))),
        lambda: pa.transform(lambda a, b: a + b, vector_of(np.arange(2), 4), items),
        lambda: pa.transform(lambda a, b: b, items, indices),
        lambda: pa.Vector(2, "i8", on_overflow="drop").extend(items),
    ]
    for call in calls:
        call()
        with pytest.raises(pa.DeviceFault, match="index 7"):
            pa.current_stream().synchronize()


def test_the_padding_of_a_tile_is_no_fault():
    table, indices = pa.arange(5), pa.full(1001, 3)
    items = pa.mapped(lambda i: pa.gather(table, i - 1) - 1, indices)
    results = pa.reduce(items), pa.scan(items)[-1:], pa.select(items, lambda x: x == 1).count, pa.offsets(items)[-1:]
    assert [x.item() for x in pa.to_host(results)] == [1001] * 4
    assert pa.to_host(pa.offsets(pa.mapped(lambda i: i - 1, indices)))[-1] == 2002


def test_unequal_counts_name_its_own_line():
    total, line = pa.mapped(np.add, vector_of(X[:5], 9), vector_of(X[:6], 9)), inspect.currentframe().f_lineno
    with pytest.raises(pa.DeviceFault, match=f"mapped: one argument has 5 rows.*line {line}"):
        pa.to_host(pa.reduce(total))


def test_refusals():
    x = pa.asarray(X)
    lazy = pa.mapped(abs, x)
    for misuse in (np.asarray, len, bool, list, pa.pointer, lambda m: pa.copy(x, out=m), lambda m: pa.fill(m, 0)):
        with pytest.raises(pa.ArgumentTypeError, match="a mapped.* no memory"):
            misuse(lazy)
    with pytest.raises(pa.ArgumentTypeError, match="at least one column"):
        pa.mapped(abs)
    with pytest.raises(pa.ArgumentError, match="equally long"):
        pa.reduce(pa.mapped(np.add, x, x[1:]))
    with pytest.raises(pa.ArgumentError, match="overlap"):
        pa.copy(pa.mapped(abs, x[1:]), out=x[:-1])
    with pytest.raises(pa.ArgumentError, match="over 64 mappeds"):
        for _ in range(70):
            lazy = pa.mapped(np.add, lazy, lazy)


@pytest.mark.gpu
def test_a_kernel_refuses_it():
    with pytest.raises(pa.ArgumentTypeError, match="a mapped, which has no memory"):
        pa.Kernel("__global__ void k(const float*) {}", "k")(1, 1, (pa.mapped(abs, pa.asarray(X)),))


def test_a_step_that_assigns_another_to_its_variable_is_refused():
    x = pa.asarray(X)

    def step():
        nonlocal x
        x = pa.mapped(lambda x: x + 1, x)
        return pa.reduce(x)

    with pytest.raises(pa.StateError, match="assigns another array to x"):
        pa.capture(step).replay(2)
