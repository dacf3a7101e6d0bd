from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import poolalgo as pa
from poolalgo.algorithms import indexing
from tests.algorithms import data
from tests.algorithms.shared import Case, each, leaves, shared_checks
from tests.support import assert_same, on_device, vector_of

UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def mixed(rng, n, dtype):
    return data.anything(rng, n, dtype), data.anything(rng, 3 * n, "i2").reshape(n, 3), data.anything(rng, n, "f8")


def into_a_copy(op=None):
    def call(start, values, indices, out=None, stream=None):
        return pa.scatter(values, indices, out=pa.copy(start, out=out, stream=stream), op=op, stream=stream)

    return call


def assigned(start, values, indices):
    result = each(np.copy, start)
    for column, rows in zip(leaves(result), leaves(values), strict=True):
        column[indices] = rows
    return result


def combined(ufunc, start, values, indices):
    result = start.copy()
    with np.errstate(all="ignore"):
        ufunc.at(result, indices, values)
    return result


def skewed(rng, n, length):
    return (rng.random(n) ** 6 * length).astype("i8")


CASES = [
    Case(
        "gather",
        pa.gather,
        lambda rng, n, dtype: (data.anything(rng, 500, dtype), rng.integers(0, 500, n)),
        lambda table, indices: table[indices],
        dtypes=("i8", "f4", "f2", "?", "c16", "S3"),
        thresholds=(1024,),
        rows=(1,),
        in_place=lambda table, indices: indices,
    ),
    Case(
        "gather-rows",
        pa.gather,
        lambda rng, n, dtype: (mixed(rng, 500, dtype), rng.integers(0, 500, n)),
        lambda table, indices: each(lambda column: column[indices], table),
        rows=(1,),
    ),
    Case(
        "scatter",
        into_a_copy(),
        lambda rng, n, dtype: (
            data.anything(rng, n + 9, dtype),
            data.anything(rng, n, dtype),
            rng.permutation(n + 9)[:n],
        ),
        assigned,
        dtypes=("i4", "f8", "u1", "c16"),
        thresholds=(1024,),
        rows=(1, 2),
    ),
    Case(
        "scatter-rows",
        into_a_copy(),
        lambda rng, n, dtype: (mixed(rng, n + 9, dtype), mixed(rng, n, dtype), rng.permutation(n + 9)[:n]),
        assigned,
        rows=(1, 2),
    ),
    Case(
        "scatter-sum",
        into_a_copy("sum"),
        lambda rng, n, dtype: (data.modest(rng, 2000, dtype), data.modest(rng, n, dtype), skewed(rng, n, 2000)),
        lambda *arguments: combined(np.add, *arguments),
        dtypes=("i4", "i8", "u1", "i2", "f4", "f8", "?"),
        thresholds=(1024,),
        rows=(1, 2),
        compare="close",
    ),
]
TestShared = shared_checks(CASES)


@pytest.mark.parametrize("dtype", data.INTEGERS)
def test_indices_of_any_integer_dtype(pool, dtype):
    table, indices = np.arange(70_000), np.array([0, 5, min(np.iinfo(dtype).max, 69_999)], dtype)
    assert_same(pa.to_host(pa.gather(*on_device((table, indices)))), table[indices])


@pytest.mark.parametrize(("dtype", "bad"), [("i8", -1), ("i8", 300), ("i1", -1), ("i8", 2**32), ("u8", 2**64 - 1)])
def test_a_bad_index_is_a_fault_and_gathers_zeros(pool, dtype, bad):
    result = pa.gather(pa.arange(1, 301), pa.asarray(np.array([2, bad, 0], dtype)))
    with pytest.raises(pa.DeviceFault, match=f"gather: index {min(bad, 2**63 - 1)} "):
        pa.to_host(result)
    assert pa.to_host(result).tolist() == [3, 0, 1]


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize(("shape", "op"), [((), None), ((3,), None), ((), "sum")])
def test_a_bad_index_is_a_fault_and_scatters_nothing(pool, bad, shape, op):
    guarded = pa.zeros((6, *shape), "i4")
    pa.scatter(pa.full((3, *shape), 7, "i4"), pa.asarray(np.array([0, bad, 3])), out=guarded[1:5], op=op)
    with pytest.raises(pa.DeviceFault, match=f"scatter: index {bad} "):
        pa.to_host(guarded)
    assert (pa.to_host(guarded).T == [0, 7, 0, 0, 7, 0]).all()


@pytest.mark.parametrize("is_spread", [True, False])
@pytest.mark.parametrize(("dtype", "index_dtype"), [("f4", "i8"), ("u1", "i4"), ("f2", "u4"), ("i8", "u2")])
def test_a_scatter_that_outgrows_the_cache(pool, monkeypatch, dtype, index_dtype, is_spread):
    monkeypatch.setattr(pool._core.backend, "cache_bytes", 64 << 10)
    monkeypatch.setattr(indexing, "_scatter_in_windows", spy := mock.Mock(wraps=indexing._scatter_in_windows))
    rng, n = np.random.default_rng(0), 400_003 // np.dtype(dtype).itemsize
    indices = (rng.permutation(n) if is_spread else np.arange(n))[: n - 99].astype(index_dtype)
    values, expected = rng.integers(1, 200, len(indices)).astype(dtype), np.zeros(n + 2, dtype)
    expected[indices[1:] + 1], indices[0] = values[1:], n
    guarded = pa.zeros(n + 2, dtype)
    pa.scatter(*on_device((values, indices)), out=guarded[1:-1])
    with pytest.raises(pa.DeviceFault, match=f"scatter: index {n} "):
        pa.to_host(guarded)
    assert_same(pa.to_host(guarded), expected)
    assert spy.called


def test_a_vector_is_indexed_only_up_to_its_count(pool):
    table = vector_of(np.arange(4), 10)
    assert pa.to_host(pa.gather(table, pa.full(1, 3))).tolist() == [3]
    assert pa.to_host(pa.scatter(9, pa.full(1, 3), out=table)).tolist() == [0, 1, 2, 9]
    for call in (
        lambda: pa.gather(table, pa.full(1, 4)),
        lambda: pa.scatter(9, pa.full(1, 4), out=table),
        lambda: pa.gather(pa.empty(0, "i8"), pa.full(1, 4)),
    ):
        with pytest.raises(pa.DeviceFault, match="index 4"):
            pa.to_host(call())


def test_gather_with_2d_indices(pool):
    rng = np.random.default_rng(0)
    table, indices = mixed(rng, 50, "i4"), rng.integers(0, 50, (400, 3))
    assert_same(pa.to_host(pa.gather(on_device(table), vector_of(indices, 500))), each(lambda x: x[indices], table))


def test_many_columns_with_the_indices_as_the_first_out(pool):
    order = np.random.default_rng(0).permutation(3000)
    table, indices = tuple(np.arange(3000) * c for c in range(2, 7)), pa.asarray(order)
    out = pa.gather(on_device(table), indices, out=(indices, *(pa.empty(3000, "i8") for _ in range(4))))
    assert_same(pa.to_host(out), each(lambda x: x[order], table))


def test_out_may_be_any_input(pool):
    order = np.random.default_rng(0).permutation(5000)
    x = pa.asarray(order)
    assert_same(pa.to_host(pa.gather(x, x, out=x)), order[order])
    x = pa.asarray(order)
    assert_same(pa.to_host(pa.scatter(pa.arange(5000), x, out=x)), np.argsort(order))
    x = pa.arange(5000)
    assert_same(pa.to_host(pa.scatter(x, pa.asarray(order), out=x)), np.argsort(order))


def test_scatter_into_a_strided_view_keeps_the_rest(pool):
    x = pa.arange(8)
    pa.scatter(pa.full(2, -1), pa.asarray(np.array([0, 2])), out=x[::-2])
    assert pa.to_host(x).tolist() == [0, 1, 2, -1, 4, 5, 6, -1]


def test_the_row_that_wins_stays_whole(pool):
    n, indices = 20_000, np.random.default_rng(0).integers(0, 50, 20_000)
    numbers = np.arange(n)
    values = numbers.astype("i4"), np.repeat(numbers.astype("i2"), 37).reshape(n, 37), numbers.astype("f8")
    out = pa.zeros(50, "i4"), pa.zeros((50, 37), "i2"), pa.zeros(50, "f8")
    winners, wide, last = pa.to_host(pa.scatter(on_device(values), pa.asarray(indices), out=out))
    assert (indices[winners] == np.arange(50)).all()
    assert (wide == winners[:, None]).all() and (last == winners).all()


def test_scalars_are_broadcast(pool):
    indices = pa.asarray(np.array([2, 0, 2]))
    assert pa.to_host(pa.scatter(7, indices, out=pa.zeros((3, 2), "i8"))).tolist() == [[7, 7], [0, 0], [7, 7]]
    assert pa.to_host(pa.scatter(pa.full((), 5), indices, out=pa.zeros(3, "i8"))).tolist() == [5, 0, 5]
    assert pa.to_host(pa.scatter(1, indices, out=pa.zeros(3, "i8"), op="sum")).tolist() == [1, 0, 2]
    pair = pa.zeros(3, "i8"), pa.zeros(3, "f4")
    assert [x.tolist() for x in pa.to_host(pa.scatter((1, 0.5), indices, out=pair))] == [[1, 0, 1], [0.5, 0, 0.5]]
    assert [x.tolist() for x in pa.to_host(pa.scatter(3, indices, out=pair))] == [[3, 0, 3], [3, 0, 3]]


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("prod", "i4"),
        ("min", "i8"),
        ("max", "u4"),
        ("min", "f4"),
        ("max", "f2"),
        ("and", "i4"),
        ("or", "u8"),
        ("xor", "i4"),
    ],
)
def test_named_ops(pool, op, dtype):
    rng = np.random.default_rng(0)
    start, values, indices = data.anything(rng, 3000, dtype), data.anything(rng, 9000, dtype), skewed(rng, 9000, 3000)
    result = pa.scatter(*on_device((values, indices)), out=pa.asarray(start), op=op)
    assert_same(pa.to_host(result), combined(UFUNCS[op], start, values, indices), "values")


@pytest.mark.parametrize("dtype", ["i4", "i8", "u1"])
def test_runs_of_equal_indices(pool, dtype):
    rng = np.random.default_rng(0)
    start, values = data.anything(rng, 256, dtype), data.anything(rng, 50_001, dtype)
    indices = data.runs(rng, 50_001, "u1").astype("i8")
    result = pa.scatter(*on_device((values, indices)), out=pa.asarray(start), op="sum")
    assert_same(pa.to_host(result), combined(np.add, start, values, indices))


def test_a_function_as_op(pool):
    rng = np.random.default_rng(0)
    values, indices = rng.integers(-1000, 1000, 9000), skewed(rng, 9000, 3000)
    result = pa.scatter(*on_device((values, indices)), out=pa.zeros(3000, "i8"), op=lambda a, b: a + b + 1)
    assert_same(pa.to_host(result), np.bincount(indices, values + 1, 3000).astype("i8"))


def test_an_op_combines_each_item_of_each_column(pool):
    rng = np.random.default_rng(0)
    values, indices = (rng.integers(0, 9, (500, 3), "i4"), rng.integers(0, 9, 500)), rng.integers(0, 7, 500)
    start = np.ones((7, 3), "i4"), np.ones(7, "i8")
    result = pa.scatter(*on_device((values, indices)), out=on_device(start), op="sum")
    assert_same(pa.to_host(result), tuple(combined(np.add, *pair, indices) for pair in zip(start, values, strict=True)))


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16])
def test_16_bit_floats_add_up_in_float32(pool, dtype):
    ones, indices = pa.asarray(np.ones(4096, dtype)), pa.zeros(4096, "i8")
    result = pa.scatter(ones, indices, out=pa.asarray(np.zeros(2, dtype)), op="sum")
    assert pa.to_host(result).astype("f4").tolist() == [4096, 0]


def test_values_take_the_dtype_of_out(pool):
    result = pa.scatter(pa.full(3, 90, "i1"), pa.zeros(3, "i8"), out=pa.zeros(1, "i8"), op="sum")
    assert pa.to_host(result).tolist() == [270]


def test_refusals(pool):
    x, i = pa.zeros(4, "f4"), pa.arange(4)
    for error, message, call in [
        (pa.ArgumentTypeError, "indices has dtype float32", lambda: pa.gather(x, x)),
        (pa.ArgumentTypeError, "indices has dtype bool", lambda: pa.gather(x, pa.zeros(4, bool))),
        (pa.ArgumentError, "table is 0-d", lambda: pa.gather(pa.zeros(()), i)),
        (pa.ArgumentTypeError, "out is None", lambda: pa.scatter(x, i, out=None)),
        (pa.ArgumentError, "equally long", lambda: pa.scatter(x[:3], i, out=pa.zeros(4, "f4"))),
        (pa.ArgumentError, "2 columns", lambda: pa.scatter((x, x), i, out=x)),
        (pa.ArgumentError, "rows must be alike", lambda: pa.scatter(x, i, out=pa.zeros((4, 2), "f4"))),
        (pa.ArgumentTypeError, "float32 into int64", lambda: pa.scatter(x, i, out=i)),
        (pa.ArgumentError, "no value of int64", lambda: pa.scatter(0.5, i, out=pa.zeros(4, "i8"))),
        (pa.ArgumentError, "op='mean' is unknown", lambda: pa.scatter(x, i, out=x, op="mean")),
        (pa.ArgumentTypeError, "cannot combine", lambda: pa.scatter(x, i, out=x, op="xor")),
        (pa.ArgumentTypeError, "one column", lambda: pa.scatter((x, i), i, out=(x, i), op=np.add)),
        (pa.ArgumentTypeError, "must return one", lambda: pa.scatter(x, i, out=x, op=lambda a, b: (a, b))),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_past_32_bits(pool):
    n = 2**32 + 5
    table, indices = pa.zeros(n, "u1"), pa.asarray(np.array([n - 1, 2**31 + 1, 1]))
    pa.scatter(pa.asarray(np.array([7, 8, 9], "u1")), indices, out=table)
    assert pa.to_host(pa.gather(table, indices)).tolist() == [7, 8, 9]
    result = pa.gather(pa.arange(1, 11, dtype="u1"), table)
    assert pa.to_host(result[-6:]).tolist() == [1, 1, 1, 1, 1, 8]
    counts = pa.scatter(1, table, out=pa.zeros(10, "i8"), op="sum")
    assert pa.to_host(counts).tolist() == [n - 3, 0, 0, 0, 0, 0, 0, 1, 1, 1]
