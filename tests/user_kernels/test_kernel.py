"""Kernel: what it takes, what it refuses, and how it fits with streams and graphs."""

import ctypes
import functools
from pathlib import Path

import numpy as np
import pytest

import poolalgo as pa
from tests.support import assert_same, held, on_gpu, vector_of

SOURCE = (Path(__file__).parent / "kernels" / "arguments.cu").read_text()
SETTINGS = np.dtype([("letter", "i1"), ("scale", "f8"), ("pair", "i2", 2)], align=True)


@functools.cache
def kernel(name):
    return pa.Kernel(SOURCE, name)


add = kernel("add<float>")


def test_on_the_host_it_can_be_made_and_not_called():
    pa.configure(device="cpu")
    with pytest.raises(pa.StateError, match="nothing: a Kernel needs a GPU"):
        pa.Kernel("__global__ void nothing() {}", "nothing")(1, 1, ())


def test_get_include_has_the_headers():
    assert {"sort.cuh", "vector.cuh"} <= {path.name for path in Path(pa.get_include(), "poolalgo").iterdir()}


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (Path("a.cu"), "a", "read_text"),
        ("", None, "as str"),
        ("", " ", "does not name"),
        ("a", SOURCE, "does not name"),
        ("\0", "a", "NUL"),
    ],
)
def test_bad_source_or_name(source, name, message):
    with pytest.raises(pa.PoolalgoError, match=message):
        pa.Kernel(source, name)


def test_a_compile_error_shows_the_users_line(compiler):
    with pytest.raises(pa.CompileError, match=r'kernel.cu\(3\): error: identifier "typo"(.|\n)*\*x = typo;'):
        pa.Kernel("// One.\n__global__ void f(int* x) {\n  *x = typo;\n}", "f")(1, 1, (None,))
    with pytest.raises(pa.CompileError, match='"g" is undefined'):
        pa.Kernel("__global__ void f() {}", "g")(1, 1, ())


def test_a_const_vector_cannot_be_pushed_to(compiler):
    source = "#include <poolalgo/vector.cuh>\n__global__ void f(poolalgo::vector<const int> v) { v.push_back(1); }"
    with pytest.raises(pa.CompileError, match="cannot be pushed to"):
        pa.Kernel(source, "f")(1, 1, (pa.Vector(1, "i4"),))


def floats(*shape):
    return pa.zeros(shape or 8, "f4")


def rows(*dtypes):
    return pa.Vector(8, dtypes or (np.dtype("(3,)f4"), "i4"))


REFUSED = {
    "too few": ("add<float>", lambda: (floats(), None, 1), "has 3 items, and the kernel takes 4"),
    "too many": ("add<float>", lambda: (floats(), None, 1, 8, 8), "has 5 items"),
    "no tuple": ("add<float>", floats, "pass a tuple"),
    "wide scalar": ("add<float>", lambda: (floats(), None, np.float64(1), 8), r"args\[2\] is a NumPy float64"),
    "narrow scalar": ("add<float>", lambda: (floats(), None, 1, np.int16(8)), "pass a Python int or a numpy.int32"),
    "int bits for a float": ("add<float>", lambda: (floats(), None, np.int32(1), 8), "takes a float32 by value"),
    "float for an int": ("add<float>", lambda: (floats(), None, 1, 8.0), r"args\[3\] is a float"),
    "int too large": ("add<float>", lambda: (floats(), None, 1, 2**31), "out of range"),
    "float too large": ("add<float>", lambda: (floats(), None, 1e300, 8), "out of range"),
    "array for a value": ("add<float>", lambda: (floats(), None, floats(), 8), "by value"),
    "float for a pointer": ("add<float>", lambda: (floats(), 1.5, 1, 8), r"args\[1\] is a builtins.float, not an"),
    "list for a pointer": ("add<float>", lambda: ([1.0], None, 1, 8), "asarray"),
    "negative address": ("add<float>", lambda: (-8, None, 1, 8), "out of range for an address"),
    "wide items": ("add<float>", lambda: (pa.zeros(8, "f8"), None, 1, 8), "holds float64.*takes float32"),
    "other items": ("add<float>", lambda: (pa.zeros(8, "i4"), None, 1, 8), "holds int32"),
    "mask for floats": ("add<float>", lambda: (pa.zeros(8, bool), None, 1, 8), "holds bool"),
    "strided": ("add<float>", lambda: (floats()[::2], None, 1, 4), "not contiguous"),
    "reversed": ("add<float>", lambda: (floats()[::-1], None, 1, 4), "not contiguous"),
    "transposed": ("add<float>", lambda: (floats(2, 4).T, None, 1, 8), "not contiguous"),
    "Vector for a pointer": ("add<float>", lambda: (pa.Vector(8, "f4"), None, 1, 8), "is a Vector.*a pointer"),
    "tuple for a pointer": ("add<float>", lambda: ((floats(),), None, 1, 8), "is a tuple.*a pointer"),
    "unaligned": ("append", lambda: (rows(), floats()[1:]), "not aligned to 16"),
    "array for a vector": ("append_id", lambda: (pa.zeros(8, "i4"),), "is an array.*Vector.wrap"),
    "None for a vector": ("append_id", lambda: (None,), "NoneType"),
    "column alone": ("append_id", lambda: (rows()[1],), "grows by whole rows"),
    "too many columns": ("append_id", lambda: (rows(),), "has 2 columns"),
    "narrow rows": ("append", lambda: (rows("f4", "i4"), floats()), r"args\[0\]\[0\] holds float32, 4 bytes"),
    "bytes for rows": ("append_id", lambda: (pa.Vector(8, "u1"),), "holds uint8"),
    "two counts": ("append", lambda: ((rows()[0], rows()[1]), floats()), "is a tuple.*one Vector"),
    "short tuple": ("combine", lambda: ((pa.zeros(8, "f8"), floats()),), "has 2 columns.*with 3"),
    "Vector for a tuple": ("combine", lambda: (rows("f8", "i2", "f4"),), "is a Vector.*tuple of pointers"),
    "packed record": ("echo", lambda: (None, 0, 0, 0, 0, np.zeros((), "i1,f8,2i2"), 0j), "24 bytes.*align=True"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_wrong_arguments_are_refused(compiler, case):
    name, make, message = REFUSED[case]
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=f"^{name}: .*{message}"):
        pa.Kernel(SOURCE, name)(1, 1, make())


@pytest.mark.parametrize(
    ("grid", "block", "shared", "message"),
    [
        (0, 1, 0, "grid is 0"),
        ((1, 65536), 1, 0, r"grid\[1\] is 65536"),
        ((), 1, 0, "grid has 0 dimensions"),
        ((2.5,), 1, 0, r"grid\[0\] is a float"),
        (1, [1, 1, 1, 1], 0, "block has 4 dimensions"),
        (1, (1, 1, 65), 0, r"block\[2\] is 65"),
        (1, (64, 32), 0, "block has 2048 threads"),
        (1, 1, -1, r"shared_mem is -1, and must lie between 0 and \d{5,6}$"),
        (1, 1, 2**20, "shared_mem is 1048576"),
    ],
)
def test_wrong_launch_shapes_are_refused(compiler, grid, block, shared, message):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=message):
        pa.Kernel(SOURCE, "add<float>")(grid, block, (floats(), None, 1, 8), shared_mem=shared)


HUNGRY = """
__global__ void hungry(unsigned* x, int rounds) {
  unsigned held[100];
  for (int i = 0; i < 100; ++i) held[i] = x[i * 1024 + threadIdx.x];
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 1; i < 100; ++i) held[i] += held[i - 1];
  }
  for (int i = 0; i < 100; ++i) x[i * 1024 + threadIdx.x] = held[i];
}
"""


@pytest.mark.gpu
def test_a_kernel_gives_up_registers_for_a_block_that_has_no_room_for_them():
    given = np.random.default_rng(0).integers(0, 100, (100, 1024), "u4")
    x = pa.asarray(given)
    with pytest.raises(pa.ArgumentError, match="block has 1024 threads"):
        pa.Kernel(HUNGRY, "hungry", options=("-maxrregcount=128",))(1, 1024, (x, 2))
    pa.Kernel(HUNGRY, "hungry")(1, 1024, (x, 2))
    assert_same(pa.to_host(x), given.cumsum(0, dtype="u4").cumsum(0, dtype="u4"))


@pytest.mark.gpu
def test_what_only_the_driver_knows_is_refused():
    with pytest.raises(pa.ArgumentError, match="can run 64 at most"):
        kernel("shape")(1, 65, (None, 1))
    with pytest.raises(pa.ArgumentError, match=r"args\[1\] \(0x8\) is not memory"):
        add(1, 8, (floats(), 8, 1, 8))
    with pytest.raises(pa.ArgumentTypeError, match="asarray"):
        add(1, 8, (np.zeros(8, "f4"), None, 1, 8))


@pytest.mark.gpu
def test_a_kernel_with_no_parameters(capfd):
    pa.Kernel('extern "C" __global__ void greet() { printf("hello"); }', "greet")((1,), (2,), ())
    pa.current_pool().close()  # Waits for the device, which flushes its output.
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "hellohello"


@pytest.mark.gpu
@pytest.mark.parametrize("as_numpy", [False, True])
def test_values_arrive_in_their_parameters_types(as_numpy):
    out, record = pa.zeros(9, "f8"), np.array([(65, 0.1, (3, -4))], SETTINGS)
    values = True, -7, 2.5, 2**63, record, 1 - 2j
    if as_numpy:
        values = np.True_, np.int8(-7), np.float32(2.5), np.uint64(2**63), record[0], np.array([1.0, -2.0])
    kernel("echo")((1,), (1,), (out, *values))
    assert list(pa.to_host(out)) == [1, -7, 2.5, 2**63, 65, 0.1, -4, 1, -2]


@pytest.mark.gpu
def test_each_call_has_its_own_values_and_addresses():
    out = floats(100, 4)
    for index in range(100):
        add(1, 4, (out[index], None, index, 1 + index % 4))
    assert_same(pa.to_host(out), np.array([[i * (j <= i % 4) for j in range(4)] for i in range(100)], "f4"))


@pytest.mark.gpu
def test_pointers_in_every_form():
    x = floats()
    forms = [x, x.reshape(2, 4), x.view("u1"), pa.pointer(x), np.uint64(pa.pointer(x))]
    for form in forms + ([x.data] if on_gpu() else []):
        add([1], np.int64(8), [form, pa.copy(x), 1, 8])
    add(1, 8, (floats(0), floats(0), 1, 0))
    assert list(pa.to_host(x)) == [len(forms) + on_gpu()] * 8


@pytest.mark.gpu
def test_a_tuple_arrives_in_order():
    out = pa.zeros(3, "f8")
    kernel("combine")(1, 3, ((out, pa.asarray(np.int16([10, 20, 30])), pa.asarray(np.float32([1, 2, 3]))),))
    assert list(pa.to_host(out)) == [9, 18, 27]


@pytest.mark.gpu
def test_a_vector_of_wide_rows_before_and_after_it_moves():
    vector, source = rows(), np.arange(24, dtype="f4").reshape(6, 4)
    for capacity in (8, 12):
        vector.reserve(capacity)
        kernel("append")(1, 6, (vector, pa.asarray(source)))
    assert sorted(np.column_stack(pa.to_host(vector)).tolist()) == sorted(2 * source.tolist())


@pytest.mark.gpu
def test_three_dimensions_and_much_shared_memory():
    out = pa.zeros(6, "u4")
    kernel("shape")((2, 3, 4), (5, 6, 2), (out, 20_000), shared_mem=80_000)
    assert list(pa.to_host(out)) == [2, 3, 4, 5, 6, 2]


@pytest.mark.gpu
def test_prepare_loads_and_does_not_run(pool):
    fresh, x = pa.Kernel(SOURCE, "add<short>"), pa.zeros(8, "i2")
    with pa.Stream():
        assert pa.prepare(fresh, 1, 8, (x, None, 5, 8)) == 0
        with held():
            fresh(1, 8, (x, None, 3, 4))
        assert list(pa.to_host(x)) == [3] * 4 + [0] * 4


@pytest.mark.gpu
def test_a_graph_holds_the_operands_and_freezes_the_values(pool):
    total, operands = floats(), [pa.full(8, 2, "f4"), 10]

    def step():
        part = pa.empty(8, "f4")
        add(1, 8, (part, operands[0], operands[1], 8))
        pa.transform(lambda a, b: a + b, total, part, out=total)

    with pa.capture(step) as graph:
        assert not pa.to_host(total).any()
        operands[:] = None, 0
        others = [pa.full(8, -1, "f4") for _ in range(4)]
        graph.replay(times=5)
        assert list(pa.to_host(total)) == [60] * 8
        assert (np.array(pa.to_host(tuple(others))) == -1).all()


@pytest.mark.gpu
def test_an_overflow_ends_a_device_loop(pool):
    ids = pa.Vector(100, "i4")
    kernel("append_id")(1, 32, (ids,))
    with pa.capture(kernel("append_id"), 1, 32, (ids,)) as graph:
        graph.replay(times=1000)
        with pytest.raises(pa.CapacityError, match="append_id: "):
            pa.current_stream().synchronize()
        assert pa.to_host((graph.rounds, ids.count, ids.dropped)) == (3, 100, 28)


@pytest.mark.gpu
@pytest.mark.parametrize("foreign", [False, True])
def test_memory_freed_while_a_kernel_on_another_stream_needs_it(pool, foreign):
    a, b = pa.Stream(), pool.xp.cuda.Stream(non_blocking=True) if foreign else pa.Stream()
    with a:
        out, ones = floats(), pa.full(8, 1, "f4")
        add(1, 8, (out, pa.full(8, 7, "f4"), 0, 8))
        a.synchronize()
        with held(b):
            add(1, 8, (out, ones, 1, 8), stream=b)
            del ones
            others = [pa.full(8, 9, "f4") for _ in range(4)]
        a.wait(b)
        assert list(pa.to_host(out)) == [2] * 8
        assert len({pa.pointer(x) for x in others}) == 4


@pytest.mark.parametrize(
    ("pointee", "shape", "dtype"),
    [("double3", (8, 3), "f4"), ("double3", (24,), "f4"), ("float2", (8, 2), "f2"), ("double2", (8,), "f4,f4")],
)
def test_rows_that_are_narrower_than_the_struct_are_refused(compiler, pointee, shape, dtype):
    with pytest.raises(pa.ArgumentTypeError, match="bytes at a time"):
        pa.Kernel(f"__global__ void k({pointee}* x) {{}}", "k")(1, 1, (pa.empty(shape, dtype),))


@pytest.mark.gpu
@pytest.mark.parametrize(("pointee", "shape", "dtype"), [("double3", (8, 3), "f8"), ("uint4", (8, 64), "f2")])
def test_a_struct_may_cover_a_row_or_part_of_one(pool, pointee, shape, dtype):
    x = pa.full(shape, 1, dtype)
    pa.Kernel(f"__global__ void k({pointee}* x) {{ x->x = 0; }}", "k")(1, 1, (x,))
    assert pa.to_host(x)[0, [0, 2]].tolist() == [0, 1]


@pytest.mark.parametrize("n", [0, 1, 256, 257, 10**9])
def test_over_has_enough_threads_and_no_block_to_spare(launch_of, n):
    blocks, *flat_grid, threads, j, k, shared = launch_of(add.over, n, (None, None, 1, 0)).shape
    assert (flat_grid, j, k, shared) == ([1, 1], 1, 1, 0)
    assert (blocks - 1) * threads < max(n, 1) <= blocks * threads


def test_over_a_vector_covers_all_that_it_could_hold(launch_of):
    ids = pa.Vector(1000, "i4")
    for capacity in (1000, 5000):
        ids.reserve(capacity)
        blocks, _, _, threads, *_ = launch_of(kernel("double_rows").over, ids, (ids,)).shape
        assert 0 <= blocks * threads - capacity < threads


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: -1, "is -1"),
        (lambda: 2.0, "is a float"),
        (lambda: 2**50, "is 1125"),
        (floats, "is a nd.*pass a Vector"),
    ],
)
def test_over_refuses_other_rows(compiler, make, message):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=f"^add<float>: rows {message}"):
        add.over(make(), (None, None, 1, 0))


@pytest.mark.gpu
def test_over_an_int_on_a_given_stream(pool):
    with pa.Stream() as stream:
        out = floats(1000)
        pa.prepare(add.over, 777, (out, None, 2, 777))
    with held(stream):
        add.over(777, (out, None, 2, 777), stream=stream)
    assert list(pa.to_host(out, stream=stream)) == [2] * 777 + [0] * 223


@pytest.mark.gpu
def test_over_keeps_to_the_kernels_launch_bounds(pool):
    source = "__global__ void __launch_bounds__(48) k(int* seen) { if (blockIdx.x * blockDim.x + threadIdx.x < 100) "
    seen = pa.zeros((), "i4")
    pa.Kernel(source + "atomicAdd(seen, 1); }", "k").over(100, (seen,))
    assert pa.to_host(seen) == 100


@pytest.mark.gpu
def test_over_a_vector_follows_its_count_and_its_growth_in_a_loop(pool):
    ids, more = pa.Vector(600, "i4"), vector_of(np.ones(200, "i4"))

    def step():
        kernel("double_rows").over(ids, (ids,))
        ids.extend(more)

    assert pa.capture(step).run(8, grow=ids) == 8
    assert_same(pa.to_host(ids), np.repeat(2 ** np.arange(7, -1, -1, dtype="i4"), 200))
