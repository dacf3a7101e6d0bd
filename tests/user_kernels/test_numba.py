"""Kernel.from_numba: its results, what it refuses, and how it fits with streams and graphs."""

import re
import sys
import types

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends.compiler import compile_all
from tests.support import assert_same, held, on_gpu

cuda = pytest.importorskip("numba.cuda")

from poolalgo.backends.cuda import unofficial  # noqa: E402
from tests.user_kernels.numba_examples import EXAMPLES, axpy, push_below  # noqa: E402

from_numba = pa.Kernel.from_numba
pytestmark = pytest.mark.xdist_group("numba")


@pytest.fixture(autouse=True)
def card(pool, monkeypatch):
    """Numba asks the driver for the card. Without one, its launchable kernels are compiled and never loaded."""
    if not on_gpu():
        device = types.SimpleNamespace(compute_capability=(9, 0))
        monkeypatch.setattr(cuda.dispatcher, "get_current_device", lambda: device)
        monkeypatch.setattr(cuda.dispatcher._Kernel, "bind", lambda self: None)
        monkeypatch.setattr(cuda.codegen.CUDACodeLibrary, "_ensure_cc", lambda self, cc: cc or (9, 0))


def floats(*shape):
    return pa.zeros(shape or 8, "f4")


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    assert len(list(EXAMPLES[name](lambda kernel, rows, *args: from_numba(kernel).over(rows, args)))) == 1


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_launch_has_a_word_for_each_parameter_of_the_cubin(launch_of, name):
    launches = []
    next(EXAMPLES[name](lambda kernel, rows, *args: launches.append(launch_of(from_numba(kernel).over, rows, args))))
    assert launches
    for launch in launches:
        (cubin,) = compile_all([launch.source], 90)
        assert launch.source.name in cubin.symbol
        ordinals = re.findall(rb"\x04\x17\x0c\0{5}(..)", cubin.image, re.DOTALL)  # The records of its parameters.
        assert len(set(ordinals)) == len(launch.parameters)


@pytest.mark.parametrize("architecture", [80, 100, 120])
def test_a_push_compiles_for_other_cards(launch_of, architecture):
    launch = launch_of(from_numba(push_below).over, 1, (pa.Vector(8, "i4"), 1))
    (cubin,) = compile_all([launch.source], architecture)
    assert "push_below" in cubin.symbol and f".text.{cubin.symbol}\0".encode() in cubin.image


@pytest.mark.parametrize(
    ("fact", "expected"),
    [("size", 35), ("itemsize", 2), ("shape[0]", 5), ("shape[1]", 7), ("strides[0]", 28), ("strides[1]", 4)],
)
def test_numba_still_reads_an_array_from_the_parameters_that_we_give(fact, expected):
    exec(f"def read(x, out): out[0] = x.{fact}", namespace := {})
    ptx, _ = cuda.compile_ptx(namespace["read"], "void(i2[:, :], i8[::1])", cc=(9, 0))
    words = unofficial.numba_array(1000, 2, (5, 7), (28, 4)) + unofficial.numba_array(2000, 8, (1,), (8,))
    assert {words[int(index)] for index in re.findall(r"ld\.param.*_param_(\d+)\]", ptx)} == {expected, 2000}


def test_on_the_host_it_can_be_made_and_not_called(pool):
    pool.close()
    pa.configure(device="cpu")
    kernel = from_numba(axpy)
    with pytest.raises(pa.StateError, match="axpy: a Kernel needs a GPU"):
        kernel.over(8, (floats(), 1.0, floats()))
    assert kernel.name == "axpy"


def test_a_missing_numba_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(ImportError, match=r'pip install ".\[numba\]"'):
        from_numba(axpy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda function: function, "under @numba.cuda.jit.*not a function"),
        (cuda.jit(device=True), "is a device function"),
        (cuda.jit(debug=True, opt=False), "has debug=True"),
        (cuda.jit(extensions=[object()]), "has extensions"),
        (cuda.jit(link=["other.cu"]), "declare_device"),
    ],
)
def test_what_is_no_plain_kernel_is_refused(make, message):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=message):
        from_numba(make(lambda: None))


REFUSED_ARGUMENTS = {
    "too few": (lambda: (floats(), 1.0), "has 2 items, and the kernel takes 3"),
    "None": (lambda: (floats(), None, floats()), r"args\[1\] is a builtins.NoneType"),
    "list in a tuple": (lambda: (floats(), 1.0, (1, [2])), r"args\[2\]\[1\] is a builtins.list"),
    "huge int": (lambda: (floats(), 2**64, floats()), r"args\[1\] does not fit any of Numba's types"),
    "raw bytes": (lambda: (floats(), 1.0, pa.empty(8, "V4")), r"args\[2\] holds .V4"),
    "unaligned": (lambda: (pa.zeros(9, "u1")[1:].view("f4"), 1.0, floats()), r"args\[0\] is not aligned to 4"),
}


@pytest.mark.parametrize("case", REFUSED_ARGUMENTS)
def test_wrong_arguments_are_refused(compiler, case):
    make, message = REFUSED_ARGUMENTS[case]
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=f"^axpy: .*{message}"):
        from_numba(axpy)(1, 1, make())


def rows():
    return pa.Vector(8, (np.dtype("(3,)f4"), "i4"))


@pytest.mark.parametrize(
    ("line", "make", "message"),
    [
        ("v.push_back(1)", lambda: rows()[1], "grows by whole rows"),
        ("v.push_back(1)", rows, "has 2 columns, and 1 items"),
        ("v[0] = 1", rows, "has 2 columns, and 1 items"),
        ("v.push_back((1, 2), 3)", rows, "a tuple of 3 numbers"),
        ("v.push_back(1, 3)", rows, "a tuple of 3 numbers"),
        ("v.push_back(v[0])", lambda: pa.Vector(8, np.dtype("(2,2)f4")), "cannot be assigned whole"),
        ("v[0] = typo", floats, "'typo' is not defined"),
        ("return v[0]", floats, "void return type"),
        ("v.reshape(2, 4)[1, 1] = 0", floats, "not be linked(.|\n)*reshape"),
    ],
)
def test_a_kernel_that_does_not_compile_says_why(compiler, line, make, message):
    exec(f"def wrong(v): {line}", namespace := {"__name__": __name__})
    with pytest.raises(pa.CompileError, match=f"'wrong' did not compile(.|\n)*{message}"):
        from_numba(cuda.jit(namespace["wrong"]))(1, 1, (make(),))


def test_a_declared_signature_is_kept(compiler):
    @cuda.jit("void(f4[::1], i4)")
    def assign(out, value):
        out[0] = value

    with pytest.raises(pa.ArgumentTypeError, match="float64.*is declared for"):
        from_numba(assign)(1, 1, (floats(), 2.5))
    for other in (pa.zeros(8, "f8"), floats()[::2]):
        with pytest.raises(pa.CompileError, match="Known signatures"):
            from_numba(assign)(1, 1, (other, 2))


def test_what_needs_numbas_own_launch_is_refused(compiler):
    x = floats()
    interface = {"shape": (8,), "typestr": "<f4", "data": (pa.pointer(x), False), "version": 3}
    table = type("Table", (), {"__cuda_array_interface__": interface})()
    source = cuda.CUSource('extern "C" __device__ int one(int* x) { *x = 1; return 0; }', setup_callback=print)
    one = cuda.declare_device("one", "i4()", link=source)
    functions = {
        "pass it as an argument": lambda: table[0],
        "cooperative launch": lambda: cuda.cg.this_grid().sync(),
        "setup_callback": lambda: one(),
    }

    def calling(function):
        @cuda.jit
        def kernel(out):
            out[0] = function()

        return kernel

    for message, function in functions.items():
        with pytest.raises(pa.ArgumentError, match=message):
            from_numba(calling(cuda.jit(function, device=True)))(1, 1, (x,))


def test_a_block_must_fit_the_kernel(launch_of):
    kernel = from_numba(cuda.jit(launch_bounds=(64, 2))(axpy.py_func))
    args = floats(), 1.0, floats()
    assert launch_of(kernel.over, 100, args).shape == [2, 1, 1, 64, 1, 1, 0]
    with pytest.raises(pa.ArgumentError, match="can run 64 at most"):
        kernel(1, 65, args)


def read_only(x):
    if not on_gpu():
        return np.broadcast_to(x, x.shape)
    interface = x.__cuda_array_interface__ | {"data": (pa.pointer(x), True)}
    return types.SimpleNamespace(__cuda_array_interface__=interface, owner=x)


def test_a_read_only_array_can_be_read_and_not_written(launch_of):
    x = floats()
    assert [pa.pointer(x)] in launch_of(from_numba(axpy), 1, 8, (floats(), 1.0, read_only(x))).parameters
    with pytest.raises(pa.CompileError, match="readonly"):
        from_numba(axpy)(1, 8, (read_only(x), 1.0, floats()))


@pytest.mark.gpu
def test_a_host_array_is_refused():
    with pytest.raises(pa.ArgumentTypeError, match="asarray"):
        from_numba(axpy)(1, 8, (floats(), 1.0, np.zeros(8, "f4")))


@pytest.mark.gpu
def test_numbas_random_states_give_what_its_own_launch_does():
    from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = xoroshiro128p_uniform_float32(states, cuda.grid(1))

    ours, theirs = floats(256), cuda.device_array(256, "f4")
    from_numba(draw)(128, 2, (create_xoroshiro128p_states(256, seed=1), ours))
    draw[128, 2](create_xoroshiro128p_states(256, seed=1), theirs)
    assert_same(pa.to_host(ours), theirs.copy_to_host())


@pytest.mark.gpu
def test_static_and_dynamic_shared_memory():
    @cuda.jit
    def reverse(x):
        near, far, i = cuda.shared.array(64, np.float32), cuda.shared.array(0, np.float32), cuda.threadIdx.x
        near[i], far[len(far) - 1 - i] = x[i], 100 * x[i]
        cuda.syncthreads()
        x[i] = near[63 - i] + far[len(far) - 64 + i]

    x = pa.arange(64, dtype="f4")
    from_numba(reverse)(1, 64, (x,), shared_mem=80_000)
    assert_same(pa.to_host(x), 101 * np.arange(63, -1, -1, dtype="f4"))
    with pytest.raises(pa.ArgumentError, match="shared_mem is"):
        from_numba(reverse)(1, 64, (x,), shared_mem=pa.current_pool()._core.backend.shared_bytes)


@pytest.mark.gpu
def test_it_runs_on_the_given_stream_and_does_not_wait():
    with pa.Stream() as stream:
        args = floats(), 3.0, pa.full(8, 2, "f4")
        pa.prepare(from_numba(axpy).over, 8, args)
        stream.synchronize()
    with held(stream):
        from_numba(axpy).over(8, args, stream=stream)
        assert not stream.done()
    assert pa.to_host(args[0], stream=stream).tolist() == [6] * 8


@pytest.mark.gpu
def test_a_capture_records_it_even_at_its_first_call():
    fresh, total, ones = cuda.jit(axpy.py_func), floats(), pa.full(8, 1, "f4")
    graph = pa.capture(lambda: from_numba(fresh).over(8, (total, 2.0, pa.transform(lambda a, b: a + b, total, ones))))
    assert not pa.to_host(total).any()
    assert graph.run(5) == 5 and pa.to_host(total).tolist() == [3**5 - 1] * 8


@pytest.mark.gpu
def test_an_overflow_is_a_fault_and_ends_a_loop():
    ids = pa.Vector(100, "i4")
    from_numba(push_below).over(101, (ids, 101))
    with pytest.raises(pa.CapacityError, match="push_below: "):
        pa.current_stream().synchronize()
    ids = pa.Vector(100, "i4")
    with pa.capture(from_numba(push_below).over, 32, (ids, 32)) as graph:
        graph.replay(times=1000)
        with pytest.raises(pa.CapacityError, match="push_below: "):
            pa.current_stream().synchronize()
        assert pa.to_host((graph.rounds, ids.count, ids.dropped)) == (4, 100, 28)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["default stream", "own stream", "forall"])
def test_a_plain_launch_in_a_capture_is_refused_before_it_runs(how):
    y, x = floats(), pa.full(8, 1, "f4")
    stream = cuda.stream() if how == "own stream" else 0
    launch = axpy.forall(8, 1) if how == "forall" else axpy[128, 1, stream]
    args = cuda.as_cuda_array(y), 1.0, cuda.as_cuda_array(x)
    with pytest.raises(pa.StateError, match="Kernel.from_numba"):
        pa.capture(lambda: launch(*args))
    launch(*args)
    cuda.synchronize()
    assert pa.to_host(y).tolist() == [1] * 8


@pytest.mark.gpu
def test_a_plain_launch_on_the_captured_stream_is_recorded():
    y, x = floats(), pa.full(8, 1, "f4")
    args = cuda.as_cuda_array(y), 1.0, cuda.as_cuda_array(x)
    graph = pa.capture(lambda: axpy[128, 1, cuda.external_stream(pa.current_stream().__cuda_stream__()[1])](*args))
    assert graph.run(3) == 3 and pa.to_host(y).tolist() == [3] * 8


@pytest.mark.filterwarnings("ignore:Grid size")
def test_numbas_launches_can_still_be_watched(monkeypatch):
    class Seen(Exception):
        pass

    def callback(handle):
        raise Seen(handle)

    monkeypatch.setattr(cuda.dispatcher._Kernel, "launch", cuda.dispatcher._Kernel.launch)  # To be put back.
    unofficial.before_numba_launches(callback)
    kernel = cuda.jit(lambda n: None)
    for stream, handle in [(0, 0), (cuda.cudadrv.driver.Stream(2), 2)]:
        with pytest.raises(Seen) as seen:
            kernel[1, 1, stream](5)
        assert seen.value.args == (handle,)
