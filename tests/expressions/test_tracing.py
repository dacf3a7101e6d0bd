"""Traced functions. The oracle for values is the same expression applied to NumPy arrays."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import steps, trace

try:
    from ml_dtypes import bfloat16
except ImportError:
    bfloat16 = None

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(dtype) for dtype in ("f2", "f4", "f8", bfloat16) if dtype]
NUMBERS = [np.dtype(bool), *INTEGERS, *FLOATS]
I1, I4, F4 = np.dtype("i1"), np.dtype("i4"), np.dtype("f4")

COMPARISONS = "x < y; x <= y; x > y; x >= y; x == y; x != y"
ARITHMETIC = "x + y; x - y; x * y; x / y; x // y; x % y; x & y; x | y; x ^ y; x << y; x >> y; np.where(x, x, y)"
EXTREMES = "np.minimum(x, y); np.maximum(x, y); np.fmin(x, y); np.fmax(x, y); np.clip(x, y, 1); np.clip(x, None, y)"
UNARY = """-x; +x; abs(x); ~x; np.square(x); np.sqrt(x); np.floor(x); np.ceil(x); np.trunc(x); np.rint(x);
    np.signbit(x); np.isnan(x); np.isinf(x); np.isfinite(x); np.logical_not(x); np.bitwise_count(x); np.fabs(x)"""
OTHERS = """np.fmod(x, y); np.copysign(x, y); np.logical_and(x, y); np.logical_or(x, y); np.logical_xor(x, y);
    x * y + x; x ** (y & 63)"""
WITH_SCALARS = """x + 3; 3 - x; x * 0.1; 7 / x; x / 1000; divmod(x, 7)[0]; divmod(100, x)[1]; 1 << x; x >> 2; 5 & x;
    5 | x; 5 ^ x; x + True; x ** 2; x > 0.1; 2 >= x; np.float32(0.1) * x; np.int8(-3) < x; np.where(x > 1, 1.5, 0);
    np.where(x > 1, x, 2); np.clip(x, 1, 100); np.divmod(x, 3)[1]"""
# hypot's operands are halved because one bit of error at the greatest float is infinity.
APPROXIMATE = """np.exp(x); np.exp2(x); np.expm1(x); np.log(x); np.log2(x); np.log10(x); np.log1p(x); np.sin(x);
    np.cos(x); np.tan(x); np.arcsin(x); np.arccos(x); np.arctan(x); np.sinh(x); np.cosh(x); np.tanh(x); np.arcsinh(x);
    np.arccosh(x); np.arctanh(x); np.cbrt(x); np.arctan2(x, y); np.hypot(x / 2, y / 2); x ** y; x ** 3; 2 ** x;
    np.radians(x); np.degrees(x); np.float_power(x, y).astype(x.dtype)"""


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        wanted = [0, 1, 2, 3, 7, -1, -2, -7, limits.bits - 1, limits.bits, limits.min + 1, limits.max - 1, 2**63 - 1]
        return np.array([limits.min, limits.max, *(n for n in wanted if limits.min <= n <= limits.max)], dtype)
    ordinary = np.array([0, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, np.inf, np.nan]).astype(dtype)
    bits = f"u{dtype.itemsize}"
    least_and_greatest = np.array([1, ordinary.view(bits)[-2] - 1], bits).view(dtype)
    positive = np.concatenate([ordinary, least_and_greatest])
    return np.concatenate([positive, -positive])


def pairs(first, second):
    """Every pair of edge values, then random bit patterns, then random values of everyday size."""
    rng = np.random.default_rng(7)
    columns = []
    for dtype, grid in zip((first, second), np.meshgrid(edges(first), edges(second)), strict=True):
        noise = rng.integers(0, 2 if dtype.kind == "b" else 256, 300 * dtype.itemsize, "u1").view(dtype)
        everyday = rng.normal(0, 9, 300)
        everyday = everyday if dtype in FLOATS else everyday.astype("i8")
        with np.errstate(all="ignore"):
            noise[noise != noise] = 0  # The C library treats signalling NaNs apart.
        columns.append(np.concatenate([grid.ravel(), noise, everyday.astype(dtype)]))
    return columns


def run(fn, *columns):
    return pa.to_host(pa.transform(fn, *(pa.asarray(column) for column in columns)))


def results(expressions, x, y):
    """(text, ours, NumPy's) for each expression that NumPy allows on these types. They share one kernel."""
    functions, expected = {}, {}
    for text in map(str.strip, expressions.split(";")):
        fn = eval(f"lambda x, y: {text}")
        try:
            with np.errstate(all="ignore"):
                expected[text] = fn(x, y)
        except TypeError:
            with pytest.raises(ArgumentTypeError):
                trace(fn, (x.dtype, y.dtype), "test")
        else:
            functions[text] = fn
    found = run(lambda x, y: tuple(fn(x, y) for fn in functions.values()), x, y)
    return zip(functions, found, expected.values(), strict=True)


def assert_same(text, found, expected, *, signed_zeros=True):
    assert found.dtype == expected.dtype, text
    if found.dtype in FLOATS:
        found, expected = found.astype("f8"), expected.astype("f8")
        if signed_zeros:
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]), text)
    np.testing.assert_array_equal(found, expected, text)


@pytest.mark.usefixtures("pool")
class TestValues:
    @pytest.mark.parametrize("dtype", NUMBERS, ids=str)
    def test_exact_operations_match_numpy(self, dtype):
        loose_zeros = f"{EXTREMES}; np.sign(x)"
        floats_only = "; np.reciprocal(x)" if dtype in FLOATS else ""
        expressions = f"{COMPARISONS}; {ARITHMETIC}; {UNARY}; {OTHERS}; {loose_zeros}{floats_only}"
        for text, found, expected in results(expressions, *pairs(dtype, dtype)):
            assert_same(text, found, expected, signed_zeros=text not in loose_zeros.split("; "))

    @pytest.mark.parametrize("dtype", NUMBERS, ids=str)
    def test_scalars_and_casts_match_numpy(self, dtype):
        # Casts from float to integer that can leave the range have their own test.
        sources = dict.fromkeys(INTEGERS, "np.fmin(abs(x), 100)" if dtype in FLOATS else "x")
        casts = "; ".join(f"{sources.get(target, 'x')}.astype('{target}')" for target in NUMBERS)
        expressions = f"{WITH_SCALARS}; {casts}; x.view('u{dtype.itemsize}'); x.astype(y.dtype)"
        for text, found, expected in results(expressions, *pairs(dtype, dtype)):
            assert_same(text, found, expected)

    @pytest.mark.parametrize("names", ["i8 u8", "u8 i1", "u1 i1", "i4 f4", "f2 i2", "? u2", "f4 f8"])
    def test_mixed_types_promote_as_in_numpy(self, names):
        columns = pairs(*map(np.dtype, names.split()))
        for text, found, expected in results(f"{COMPARISONS}; {ARITHMETIC}", *columns):
            assert_same(text, found, expected)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_transcendental_functions_are_close(self, dtype):
        least = edges(dtype)[10].astype("f8")
        tolerance = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 2**-20, "float64": 2**-49}[dtype.name]
        for text, found, expected in results(APPROXIMATE, *pairs(dtype, dtype)):
            assert found.dtype == expected.dtype, text
            np.testing.assert_allclose(found.astype("f8"), expected.astype("f8"), tolerance, 4 * least, err_msg=text)

    @pytest.mark.parametrize("dtype", [I1, np.dtype("u8")], ids=str)
    def test_any_python_int_can_be_compared(self, dtype):
        def fn(x):
            return x < n, x <= n, x > n, x >= n, x == n, x != n, np.less(n, x), np.greater_equal(n, x)

        x = edges(dtype)
        for n in (-(2**70), -129, -128, -1, 0, 127, 128, 2**64 - 1, 2**64):
            for found, expected in zip(run(fn, x), fn(x.astype(object)), strict=True):
                assert_same(str(n), found, expected)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_float_to_integer_saturates(self, dtype):
        with np.errstate(over="ignore"):
            limits = np.array([sign * 2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]).astype(dtype)
        x = np.concatenate([pairs(dtype, dtype)[0], limits, (limits.view(f"u{dtype.itemsize}") - 1).view(dtype)])
        for target, found in zip(INTEGERS, run(lambda x: tuple(x.astype(t) for t in INTEGERS), x), strict=True):
            low, high = np.iinfo(target).min, np.iinfo(target).max
            assert found.tolist() == [int(min(max(v, low), high)) if v == v else 0 for v in x.astype("f8").tolist()]

    def test_negative_integer_powers_round_towards_zero(self):
        x = np.array([-128, -2, -1, 0, 1, 2], "i1")
        odd, even, reciprocal = run(lambda x: (x**-3, x**-128, np.reciprocal(x)), x)
        assert odd.tolist() == reciprocal.tolist() == [0, 0, -1, 0, 1, 0]
        assert even.tolist() == [0, 0, 1, 0, 1, 0]

    def test_a_tie_between_zeros_gives_the_second(self):
        x = np.array([0.0, -0.0], "f4")
        for found in run(lambda x: tuple(f(x, -x) for f in (np.minimum, np.maximum, np.fmin, np.fmax)), x):
            assert_same("tie", found, -x)

    def test_common_scalar_powers_are_exact(self):
        x = pairs(F4, F4)[0]
        with np.errstate(all="ignore"):
            cases = {2.0: x * x, 1.0: x, 0.5: np.sqrt(x), -1.0: 1 / x, 0.0: np.ones_like(x)}
        for exponent, expected in cases.items():
            assert_same(str(exponent), run(lambda x, e=exponent: x**e, x), expected)

    def test_constants_zero_dimensional_arrays_and_loose_bounds(self):
        x = np.arange(-3, 4, dtype="i1")
        step = pa.asarray(np.array(2, "i2"))
        found = run(lambda x: (7, 0.5, np.uint8(3), step, step - x, step < x, x.clip(-999, 999)), x)
        expected = (7, 0.5, np.uint8(3), np.int16(2), np.int16(2) - x, x > 2, x)
        for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_same(str(position), ours, np.broadcast_to(theirs, x.shape))


class TestPrograms:
    def test_a_new_scalar_value_gives_the_same_program(self):
        traced = [trace(lambda x, n=n: x > n, (I1,), "test") for n in (0, -5, 1000)]
        assert traced[0][0] is traced[1][0] is traced[2][0]
        assert len({tuple(arguments) for _, arguments in traced}) == 3

    def test_an_int_and_a_float_threshold_share_a_program(self):
        assert trace(lambda x: x > 1, (F4,), "test")[0] is trace(lambda x: x > 0.5, (F4,), "test")[0]

    def test_a_changed_closure_is_seen(self):
        def fn(x):
            return x * 2 if double else x + 2

        double = True
        first, _ = trace(fn, (F4,), "test")
        double = False
        assert trace(fn, (F4,), "test")[0] != first

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_scalars_are_rounded_as_numpy_rounds_them(self, dtype):
        for value in (0.1, -0.0, 1e-7, 1e-45, 65519.9, 65520.0, 257, 259, -3.4e38, 1e39, -math.inf, 2**70 + 1.0):
            program, arguments = trace(lambda x, value=value: x * value, (dtype,), "test")
            with np.errstate(over="ignore"):
                assert arguments == [int.from_bytes(program.dtypes[0].type(value).tobytes(), "little")]

    def test_zero_dimensional_arrays_are_read_when_evaluated(self):
        limit = np.array(0, "f4")
        program, arguments = trace(lambda x: limit < x, (F4,), "test")
        assert arguments[0] is limit
        limit[()] = 2
        assert program.evaluate([np.arange(4, dtype="f4")], arguments)[0].tolist() == [False, False, False, True]

    def test_a_numpy_scalar_on_the_left_of_a_comparison_stays_a_scalar(self):
        _, arguments = trace(lambda x: np.int32(5) < x, (I4,), "test")
        assert [type(argument) for argument in arguments] == [int]

    def test_a_torch_dtype_maps_by_name(self):
        tensor = SimpleNamespace(ndim=0, dtype="torch.float64")
        program, arguments = trace(lambda x: x + tensor, (F4,), "test")
        assert program.dtypes == (np.dtype("f8"),)
        assert arguments[0] is tensor

    def test_cupy_ufuncs_are_traced_like_numpys(self):
        cupy = pytest.importorskip("cupy")
        programs = {
            trace(lambda x, xp=xp: xp.where(x > 0, xp.sqrt(x), xp.divide(xp.clip(x, 0, 1), 2)), (F4,), "test")[0]
            for xp in (np, cupy)
        }
        assert len(programs) == 1

    def test_tuple_parameters_are_flattened_and_other_dtypes_left_out(self):
        program, arguments = trace(lambda a, b: (a[1] + b,), ((np.dtype("S3"), I1), F4), "test")
        assert program.is_tuple
        assert "const row<i8, f32>& in" in program.source
        (total,) = program.evaluate([np.array([b"abc"]), np.ones(1, I1), np.ones(1, F4)], arguments)
        assert total.tolist() == [2]

    def test_programs_that_read_different_positions_differ(self):
        text = np.dtype("S3")
        assert trace(lambda s, x: x, (text, F4), "test")[0] != trace(lambda x, s: x, (F4, text), "test")[0]

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3)])
    def test_results_are_new_arrays_of_the_columns_shape(self, shape):
        x = np.zeros(shape, F4)
        program, arguments = trace(lambda x: (x, x, x.view("u4"), 1 / x, 3), (F4,), "test")
        found = program.evaluate([x], arguments)
        assert [(type(a), a.shape, a.dtype) for a in found] == [(np.ndarray, shape, d) for d in program.dtypes]
        assert not any(np.shares_memory(a, other) for a in found[1:] for other in (x, found[0]))

    def test_the_name_is_the_same_in_another_process(self):
        script = (
            "import numpy, poolalgo.expressions as t; print(t.trace(lambda y: y * 3, (numpy.dtype('f4'),), '')[0].name)"
        )
        other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        assert other.stdout.strip() == trace(lambda x: x * 2, (F4,), "test")[0].name

    def test_threads_trace_while_the_cache_is_being_emptied(self, monkeypatch):
        def check(n):
            program, arguments = trace(lambda x: sum((x for _ in range(n % 40)), x) + n, (I4,), "test")
            return program.evaluate([np.array(1, I4)], arguments)[0] == n % 40 + 1 + n

        monkeypatch.setattr(steps, "MAX_STEPS", 16)
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(check, range(200)))


class TestErrors:
    @pytest.mark.parametrize(
        ("fn", "advice"),
        [
            (lambda x: 1 if x > 0 else 2, "numpy.where"),
            (lambda x: x > 0 and x < 1, "&"),
            (lambda x: not x, "~"),
            (lambda x: 0 < x < 1, r"\(0 < x\) & \(x < 1\)"),
            (lambda x: max(x, 0), "numpy.maximum"),
            (lambda x: math.sqrt(x), "numpy.sqrt"),
            (lambda x: math.floor(x), "numpy.floor"),
            (lambda x: round(x), "numpy.rint"),
            (lambda x: float(x), "astype"),
            (lambda x: int(x), "astype"),
            (lambda x: np.float32(x), "astype"),
            (lambda x: x[0], "one parameter for each column"),
            (lambda x: np.arange(3)[x], "gather"),
            (lambda x: [1, 2][x], "gather"),
            (lambda x: {1: 2}[x], "gather"),
            (lambda x: x + np.arange(3), "another column.*gather"),
            (lambda x: np.arange(3) * x, "another column.*gather"),
            (lambda x: x + SimpleNamespace(capacity=3), "another column.*gather"),
            (lambda x: x + "1", "a str as a number"),
            (lambda x: x * 1j, "a complex as a number"),
            (lambda x: x * np.complex64(1), "complex64"),
            (lambda x: x & 1, "no bitwise_and of float32 and a Python int"),
            (lambda x: -(x > 0), "~"),
            (lambda x: x.astype("c8"), "complex64"),
            (lambda x: x.view("u1"), r"x.view\('u4'\)"),
            (lambda x: x.sum(), "no .sum"),
            (lambda x: np.sum(x), "numpy.sum cannot be traced"),
            (lambda x: np.spacing(x), "spacing cannot be traced"),
            (lambda x: np.add.reduce(x), "add.reduce cannot be traced"),
            (lambda x: np.add(x, 1, dtype="f8"), "dtype=.*astype"),
            (lambda x: np.where(x), "both branches"),
            (lambda x: None, "returned None"),
            (lambda x: (), "empty tuple"),
            (lambda x: [x], "flat tuple"),
            (lambda x: (x, (x, x)), "flat tuple"),
            (lambda x, y: x, "1 argument; write it as lambda x0:"),
            ("x + 1", "expected a function"),
        ],
    )
    def test_what_cannot_be_traced_shows_the_form_to_use(self, fn, advice):
        with pytest.raises(ArgumentTypeError, match=f"^select: where: .*{advice}"):
            trace(fn, (F4,), "select: where")

    @pytest.mark.parametrize("fn", [lambda x, n: x + n, lambda x, n: np.where(x, x, n), lambda x, n: x.clip(n)])
    def test_arithmetic_with_an_int_that_does_not_fit_is_refused_when_warm_too(self, fn):
        trace(lambda x: fn(x, 1), (I1,), "test")
        with pytest.raises(ArgumentError, match="^test: .*300 does not fit int8"):
            trace(lambda x: fn(x, 300), (I1,), "test")

    @pytest.mark.parametrize("fn", [lambda s: s, lambda s: s + 1, lambda s: s.view("u8")])
    def test_a_column_that_is_not_a_number_cannot_be_used(self, fn):
        with pytest.raises(ArgumentTypeError, match="complex64, which can be moved but not computed with"):
            trace(fn, (np.dtype("c8"),), "test")

    @pytest.mark.parametrize("use", [lambda x, old: x + old, lambda x, old: old, lambda x, old: (old + 1, x)[1]])
    def test_a_value_from_another_trace_is_refused(self, use):
        kept = []
        trace(lambda x: kept.append(x) or use(x, x), (F4,), "test")
        with pytest.raises(ArgumentTypeError, match="from another call"):
            trace(lambda x: use(x, kept[0]), (F4,), "test")

    def test_the_functions_own_errors_pass_through(self):
        with pytest.raises(ZeroDivisionError):
            trace(lambda x: x + 1 / 0, (F4,), "test")
