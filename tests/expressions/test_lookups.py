"""Tables, loops and special functions in traced functions."""

import gc
import inspect

import numpy as np
import pytest
import scipy.sparse
import scipy.special

import poolalgo as pa
from tests.support import assert_same, on_device, vector_of

pytestmark = pytest.mark.usefixtures("pool")

RNG = np.random.default_rng(0)


def applied(fn, *columns):
    return pa.to_host(pa.transform(fn, *on_device(columns)))


@pytest.mark.parametrize(("items", "indices"), [("f4", "i8"), ("?", "u1"), ("f2", "u8"), ("i8", "i2")])
def test_gather(items, indices):
    table, at = RNG.normal(size=100).round().astype(items), RNG.integers(0, 50, 3001).astype(indices)
    for given, seen in (
        (pa.asarray(table), table),
        (pa.asarray(table)[::-2], table[::-2]),
        (vector_of(table, 200), table),
    ):
        assert_same(applied(lambda i, given=given: pa.gather(given, i), at), seen[at])


def test_gather_of_several_columns_and_of_a_fixed_index():
    a, b, at = RNG.normal(size=9), np.arange(9), RNG.integers(0, 9, 50)
    bank, two = vector_of((a, b), 20), pa.asarray(np.int32(2))
    assert_same(applied(lambda i: pa.gather(bank, i), at), (a[at], b[at]))
    assert_same(applied(lambda i: i + pa.gather(bank[1], 3) + pa.gather(bank[1], two), at), at + 5)


@pytest.mark.parametrize("bad", [np.int64(-1), np.int8(5), np.uint64(2**63 + 1)])
def test_a_bad_index_is_a_fault_with_its_line_and_gives_zero(bad):
    table, out = vector_of(np.arange(1, 6), 9), pa.full(3, 9)

    def fn(i):
        return pa.gather(table, i)

    pa.transform(fn, pa.asarray(np.array([4, bad, 0], bad.dtype)), out=out)
    line = inspect.getsourcelines(fn)[1] + 1
    with pytest.raises(pa.DeviceFault, match=f"gather: index {min(int(bad), 2**63 - 1)} .* length 5 .*line {line}"):
        pa.to_host(out)
    assert pa.to_host(out).tolist() == [5, 0, 1]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("keys", "queries"), [("f4", "f8"), ("i4", "f4"), ("u8", "i8"), ("i1", "u8")])
def test_searchsorted(keys, queries, side):
    x = RNG.integers(0 if queries[0] == "u" else -3, 23, 200).astype(queries)
    x[:1] = np.nan if queries[0] == "f" else 0
    for n in (*range(10), 1000):
        table = np.sort(RNG.integers(0 if keys[0] == "u" else -2, 20, n)).astype(keys)
        table[n - 1 :] = np.nan if keys[0] == "f" else 21
        on = vector_of(table, n + 3)
        expected = np.searchsorted(table.astype("f8"), x.astype("f8"), side)
        assert_same(applied(lambda x, on=on: pa.searchsorted(on, x, side=side), x), expected)


@pytest.mark.parametrize("ends", [{}, {"left": -7, "right": 9.5}])
def test_interp(ends):
    x = np.concatenate([RNG.uniform(-1, 11, 3000), np.arange(11), [np.nan, np.inf, -np.inf]])
    tables = [
        (np.sort(RNG.uniform(0, 10, 57)), RNG.normal(size=57)),
        (np.array([3.0]), np.array([2.0])),
        (np.array([0.0, 2, 2, 5, 7, 9]), np.array([1, 2, 3, np.inf, np.inf, 0])),
    ]
    for points, heights in tables:
        xp, fp = on_device((points, heights))
        found = applied(lambda x, xp=xp, fp=fp: np.interp(x, xp, fp, **ends), x)
        np.testing.assert_allclose(found, np.interp(x, points, heights, **ends), rtol=1e-14, atol=1e-15)


def test_interp_refuses_tables_that_do_not_match():
    x, xp = pa.zeros(3), pa.arange(4.0)
    with pytest.raises(pa.ArgumentError, match="4 points and 3 values"):
        pa.transform(lambda v: np.interp(v, xp, x), x)
    short = vector_of(np.zeros(3), 4)
    with pytest.raises(pa.DeviceFault, match="interp: one argument has 4 rows"):
        pa.to_host(pa.transform(lambda v: np.interp(v, xp, short), x))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("name", ["erf", "erfc", "expit"])
def test_special_functions(name, dtype):
    fn, x = getattr(scipy.special, name), np.linspace(-8, 8, 1001).astype(dtype)
    found, expected = applied(fn, x), fn(x)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=40 * np.finfo(expected.dtype).eps, atol=1e-37)


def test_a_table_that_is_also_out_is_read_as_it_was():
    n = 50_000
    x, at = pa.arange(n), pa.arange(n)[::-1]
    pa.transform(lambda i, own: pa.gather(x, i) + own, at, x, out=x)
    assert_same(pa.to_host(x), np.full(n, n - 1))
    v = vector_of(np.arange(n))
    pa.select(v, lambda i: pa.gather(v, n - 1 - i) % 2 == 0, out=v)
    assert_same(pa.to_host(v), np.arange(1, n, 2))
    with pytest.raises(pa.ArgumentError, match="overlap"):
        pa.transform(lambda i: pa.gather(x, i), at[:9], out=x[1:10])


def test_a_count_that_the_function_reads_changes_only_after_it():
    n, v = 300_000, vector_of(np.arange(5), 300_000)
    pa.transform(lambda i: i + v.count, pa.arange(n), out=v)
    assert_same(pa.to_host(v), np.arange(n) + 5)


def test_a_graph_holds_its_tables_and_sees_them_change():
    tables, at = [pa.arange(1000)], pa.arange(3)
    graph = pa.capture(lambda: pa.transform(lambda i: pa.gather(tables[0], i), at))
    pa.fill(tables.pop(), 7)
    gc.collect()
    others = [pa.full(1000, -1) for _ in range(4)]
    graph.replay()
    assert pa.to_host(graph.result).tolist() == [7] * 3 and others


def test_a_sparse_matrix_times_a_vector():
    matrix, x = scipy.sparse.random_array((3000, 500), density=0.014, format="csr", rng=RNG), RNG.normal(size=500)
    starts, columns, entries, on = on_device((matrix.indptr, matrix.indices, matrix.data, x))

    def row(start, stop):
        return pa.for_range(
            start, stop, lambda j, sum: sum + pa.gather(entries, j) * pa.gather(on, pa.gather(columns, j)), 0
        )

    assert_same(pa.to_host(pa.transform(row, starts[:-1], starts[1:])), matrix @ x, "close")


def test_loops_nest_carry_tuples_and_may_be_empty():
    def with_range(for_range, n):
        def outer(i, state):
            a, b, total = state
            return b, a + b, for_range(i, n, lambda j, sum: sum + i * j + a, total)

        first = for_range(0, n, outer, (0, 1, 0.5))
        return *first, for_range(n, 4, lambda j, pair: pair[::-1], (n, -n))[0]

    def in_python(start, stop, body, value):
        for j in range(start, stop):
            value = body(j, value)
        return value

    n = RNG.integers(-2, 12, 500)
    expected = tuple(map(np.array, zip(*(with_range(in_python, int(each)) for each in n), strict=True)))
    assert_same(applied(lambda n: with_range(pa.for_range, n), n), expected)


def test_a_loops_type_is_what_numpy_would_come_to():
    x = np.arange(5, dtype="f4")
    assert_same(applied(lambda x: pa.for_range(0, 3, lambda j, sum: sum + x, 0), x), 3 * x)
    assert_same(applied(lambda x: pa.for_range(0, 3, lambda j, sum: sum + j, x), x), (x + 3).astype("f8"))


def test_errors_show_the_new_forms():
    table, at, square, kept = pa.arange(9), pa.arange(3), pa.zeros((3, 3)), []
    refused = {
        r"poolalgo.gather\(table, i\)": lambda i: table[i],
        r"poolalgo.for_range\(start": lambda i: sum(j for j in range(i)),
        "index of float64": lambda i: pa.gather(table, i / 2),
        "make it with asarray": lambda i: pa.gather([1, 2], i),
        "ravel it": lambda i: pa.gather(square, i),
        "leave out out": lambda i: pa.gather(table, i, out=at),
        "give integers": lambda i: pa.for_range(0, i / 2, lambda j, x: x, 0),
        "a tuple of 2 values": lambda i: pa.for_range(0, i, lambda j, x: j, (0, 0)),
        "used after it": lambda i: pa.for_range(0, i, lambda j, x: kept.append(j + x) or x, i) + kept[-1],
    }
    for message, fn in refused.items():
        with pytest.raises((pa.ArgumentTypeError, pa.ArgumentError), match=message):
            pa.transform(fn, at)
    with pytest.raises(pa.ArgumentTypeError, match="only inside a traced function"):
        pa.for_range(0, 3, lambda j, x: x, 0)
    with pytest.raises(pa.ArgumentTypeError, match="cannot look up, draw or loop"):
        pa.reduce(at, lambda a, b: a + pa.gather(table, b), init=0)
