"""Numba kernels, each with its arguments and a check of its results against NumPy.

An example launches through the `run` that it is given, and then yields. So without a GPU it can still be compiled.
"""

import collections
import enum
import math

import numpy as np
from numba import cuda

import poolalgo as pa
from tests.support import assert_same, vector_of

EXAMPLES = {}
Pair = collections.namedtuple("Pair", ["scale", "table"])


class Mode(enum.Enum):
    ADD, SUBTRACT = 3, 4


def example(function):
    EXAMPLES[function.__name__] = function
    return function


@cuda.jit
def axpy(y, a, x):
    i = cuda.grid(1)
    if i < len(y):
        y[i] += a * x[i]


@cuda.jit
def push_below(ids, n):
    i = cuda.grid(1)
    if i < n:
        ids.push_back(i)


@cuda.jit
def copy_2d(out, x, facts):
    i = cuda.grid(1)
    if i < x.size:
        row, column = divmod(i, x.shape[1])
        out[row, column] = x[row, column]
        facts[0], facts[1], facts[2], facts[3] = x.itemsize, x.strides[0], x.strides[1], x.ndim


@example
def lengths_and_numbers_change_between_calls(run):
    x, y = pa.arange(700, dtype="f4"), pa.zeros(700, "f4")
    for n, a in [(700, 2.0), (300, -1.0), (1, 7), (0, 9.0)]:
        run(axpy, n, y[:n], a, x[:n])
    yield
    assert_same(pa.to_host(y), np.arange(700, dtype="f4") * np.repeat(np.float32([8, 1, 2]), [1, 299, 400]))


@example
def arrays_of_any_layout(run):
    data = np.arange(48, dtype="i2").reshape(6, 8)
    x, found = pa.asarray(data), []
    for view in (lambda x: x, lambda x: x.T, lambda x: x[::-2, 1::3]):
        out, facts = pa.zeros(view(data).shape, "i2"), pa.zeros(4, "i8")
        run(copy_2d, data.size, out, view(x), facts)
        found.append((view(data), out, facts))
    yield
    for expected, out, facts in found:
        assert pa.to_host(out).tolist() == expected.tolist()
        assert pa.to_host(facts).tolist() == [2, *expected.strides, 2]


@example
def numbers_of_every_kind(run):
    @cuda.jit
    def echo(out, large, a, b, c, d, e, f, g, mode, half):
        out[0], out[1], out[2], out[3], out[4], out[5] = a, b, c, d, e, f
        out[6], out[7] = mode == Mode.SUBTRACT, np.float32(half)
        large[()] = g

    numbers = True, -7, np.int8(-3), np.float32(2.5), 1 - 2j, np.complex64(3 + 4j)
    out, large = pa.zeros(8, "c16"), pa.zeros((), "u8")
    run(echo, 1, out, large, *numbers, 2**64 - 1, Mode.SUBTRACT, np.float16(0.25))
    yield
    assert pa.to_host(out).tolist() == [*numbers, 1, 0.25] and pa.to_host(large) == 2**64 - 1


@example
def tuples_records_and_device_functions(run):
    @cuda.jit(device=True)
    def look_up(pair, i):
        return pair.scale * math.sqrt(pair.table[i].energy)

    @cuda.jit(fastmath=True, lineinfo=True, max_registers=32, launch_bounds=64)
    def fill(outs, pair):
        i = cuda.grid(1)
        if i < len(pair.table):
            outs[0][i], outs[1][0][i] = look_up(pair, i), pair.table[i].id + outs[1][1]

    table = np.zeros(100, np.dtype([("id", "i2"), ("energy", "f8")], align=True))
    table["id"], table["energy"] = np.arange(100), np.arange(100) ** 2
    roots, ids = pa.zeros(100, "f8"), pa.zeros(100, "i4")
    run(fill, 100, (roots, (ids, 5)), Pair(3, pa.asarray(table)))
    yield
    np.testing.assert_allclose(pa.to_host(roots), 3 * np.arange(100), rtol=1e-6)
    assert_same(pa.to_host(ids), np.arange(5, 105, dtype="i4"))


@example
def numbers_take_a_declared_signatures_types(run):
    @cuda.jit(["void(f4[:], f4)", "void(i8[::1], i1)"])
    def assign(out, value):
        out[0] = value

    narrow, whole = pa.zeros(1, "f4"), pa.zeros(1, "i8")
    run(assign, 1, narrow, 0.1)
    run(assign, 1, whole, -5)
    yield
    assert pa.to_host(narrow)[0] == np.float32(0.1) and pa.to_host(whole)[0] == -5


@example
def linked_code_and_float16(run):
    source = 'extern "C" __device__ int triple(float* result, float x) { *result = 3 * x; return 0; }'
    triple = cuda.declare_device("triple", "f4(f4)", link=cuda.CUSource(source))

    @cuda.jit
    def apply(x):
        i = cuda.grid(1)
        if i < len(x):
            x[i] = triple(np.float32(x[i] + x[i]))

    x = pa.asarray(np.arange(9, dtype="f2"))
    run(apply, 9, x)
    yield
    assert_same(pa.to_host(x), 6 * np.arange(9, dtype="f2"))


@example
def a_vector_has_its_count_as_its_length(run):
    @cuda.jit
    def square(v, facts):
        i = cuda.grid(1)
        if i < len(v) - 1:
            v[i] *= v[np.uint32(i)]
        facts[0], facts[1] = len(v), v[-1]

    v, facts = vector_of(np.arange(300, dtype="i4"), 1000), pa.zeros(2, "i8")
    tail = pa.to_host(v.data[300:])
    run(square, v, v, facts)
    yield
    assert pa.to_host(v).tolist() == [i * i for i in range(299)] + [299]
    assert pa.to_host(facts).tolist() == [300, 299]
    assert_same(pa.to_host(v.data[300:]), tail)


@example
def rows_of_several_columns_are_read_written_and_pushed(run):
    @cuda.jit(lineinfo=True)
    def split(bank, ids, odd):
        i = cuda.grid(1)
        if i < len(bank):
            position, number = bank[i]
            if ids[i] % 2:
                odd.push_back(position, number)
            bank[i] = (position[2], position[1], position[0]), -number

    positions, numbers = np.arange(1500, dtype="f4").reshape(500, 3), np.arange(500, dtype="i2")
    bank, odd = vector_of((positions, numbers), 600), pa.Vector(600, (np.dtype("(3,)f8"), "i8"))
    run(split, bank, bank, bank[1], odd)
    yield
    assert_same(pa.to_host(bank), (positions[:, ::-1].copy(), -numbers))
    assert sorted(np.column_stack(pa.to_host(odd)).tolist()) == np.column_stack((positions, numbers))[1::2].tolist()


@example
def a_row_of_one_wide_column_is_a_view(run):
    @cuda.jit
    def trace(matrices):
        i = cuda.grid(1)
        if i < len(matrices):
            matrix = matrices[i]
            matrix[0, 0] += matrices[i][1, 1]

    data = np.arange(40, dtype="f4").reshape(10, 2, 2)
    matrices = vector_of(data, 12)
    run(trace, matrices, matrices)
    yield
    data[:, 0, 0] = np.trace(data, axis1=1, axis2=2)
    assert_same(pa.to_host(matrices), data)


@example
def pushes_past_the_capacity_are_dropped(run):
    @cuda.jit
    def push_thrice(ids, fitted):
        i = cuda.grid(1)
        if i < len(fitted):
            for k in range(i % 4):
                fitted[i, k] = ids.push_back(3 * i + k)

    room, fitted = pa.full(120, -1, "i4"), pa.zeros((400, 3), bool)
    ids = pa.Vector.wrap(room[:100], pa.zeros((), "i8"), on_overflow="drop")
    run(push_thrice, 400, ids, fitted)
    yield
    assert pa.to_host((ids.count, ids.dropped)) == (100, 500)
    assert sorted(pa.to_host(ids)) == np.flatnonzero(pa.to_host(fitted)).tolist()
    assert (pa.to_host(room[100:]) == -1).all()
