"""Kernel's options for NVRTC. A static_assert shows that one arrived, so most of this needs no GPU."""

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends.compiler import compile_all
from tests.support import assert_same

EMPTY = "__global__ void k() {}"


@pytest.fixture
def holds(launch_of):
    def holds(condition, options, before=""):
        source = f'{before}\nstatic_assert({condition}, "it does not hold");\n{EMPTY}'
        try:
            launch_of(pa.Kernel(source, "k", options=options), 1, 1, ())
        except pa.CompileError as error:
            assert "it does not hold" in str(error)
            return False
        return True

    return holds


@pytest.mark.parametrize(
    "options", [("-DN=3",), ["-D", "N=3"], ("-D N=3",), ("--define-macro=N=3",), ("--define-macro", "N=1 + 2")]
)
def test_a_macro_in_each_spelling(holds, options):
    assert holds("N == 3", options)


def test_kernels_that_differ_only_in_options_are_compiled_apart(holds):
    assert [holds("N == 3", (f"-DN={n}",)) for n in (3, 4, 3)] == [True, False, True]


def test_macros_do_not_reach_the_description_of_the_parameters(holds):
    assert holds("N + Row + F(2) == 7", ("-DN", "-DRow=2", "-DF(x)=2*x"))


def test_a_macro_can_be_undefined_again(holds):
    assert holds("N == 1", ("-DN=3", "-UN"), "constexpr int N = 1;")


def test_an_option_replaces_our_own(holds):
    assert holds("__cplusplus == 202002", ()) and holds("__cplusplus == 201703", ("-std=c++17",))


@pytest.mark.parametrize("route", ["-I", "-include", "-D"])
def test_an_edit_to_a_header_that_an_option_leads_to_is_seen(launch_of, tmp_path, route):
    header = tmp_path / "settings.h"
    options, before = {
        "-I": ((f"-I{tmp_path}",), "#include <settings.h>"),
        "-include": (("-include", str(header)), ""),
        "-D": ((f'-DHEADER="{header}"',), "#include HEADER"),
    }[route]
    header.write_text("constexpr int n = 3;")
    launch = launch_of(pa.Kernel(f"{before}\nstatic_assert(n == 3);\n{EMPTY}", "k", options=options), 1, 1, ())
    header.write_text("constexpr int n = 4;")
    with pytest.raises(pa.CompileError, match="static assertion failed"):
        compile_all([launch.source], 90)


@pytest.mark.parametrize("option", ["--use_fast_math", "-G", "-lineinfo", "--maxrregcount=32", "-Xptxas=-O1", "-w"])
def test_the_parameters_are_still_checked(compiler, option):
    with pytest.raises(pa.ArgumentTypeError, match="holds int32.*takes float32"):
        pa.Kernel("__global__ void k(float* x) { *x = 1; }", "k", options=(option,))(1, 1, (pa.empty(1, "i4"),))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-DN=3", "options is a str: pass a tuple"),
        (None, "options is a NoneType"),
        ((3,), "each must be a str"),
        (("",), "is empty"),
        (("-DA\0",), "control character"),
        (("-I",), "'-I' needs a value"),
        (("-rdc=true",), "has to be linked"),
        (("-dlto",), "has to be linked"),
        (("-arch=compute_90",), "no cubin"),
        (("--std", "c++14"), "use c..17 or later"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(options, message):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=message):
        pa.Kernel(EMPTY, "k", options=options)


def test_what_only_the_compiler_or_the_card_can_tell_is_refused_at_the_first_call(compiler):
    with pytest.raises(pa.CompileError, match="--fast-maths"):
        pa.Kernel(EMPTY, "k", options=("--fast-maths",))(1, 1, ())
    with pytest.raises(pa.ArgumentError, match="asks for sm_75, and the GPU is sm_"):
        pa.Kernel(EMPTY, "k", options=("-arch=sm_75",))(1, 1, ())


@pytest.mark.gpu
def test_without_fused_multiply_add_the_result_is_numpys(pool):
    source = "__global__ void k(float* x) { x[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x] - ONE; }"
    data = 1 + np.random.default_rng(0).random(256, "f4") / 100
    fused, apart = pa.asarray(data), pa.asarray(data)
    pa.Kernel(source, "k", options=("-DONE=1.f",))(1, 256, (fused,))
    pa.Kernel(source, "k", options=("-DONE=1.f", "--fmad=false"))(1, 256, (apart,))
    assert_same(pa.to_host(fused), (data.astype("f8") ** 2 - 1).astype("f4"))
    assert_same(pa.to_host(apart), data * data - 1)
