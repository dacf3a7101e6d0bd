"""What many tests need: a stream that stays busy, a fresh process, and comparisons."""

import contextlib
import functools
import gc
import itertools
import os
import subprocess
import sys
import textwrap
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import poolalgo as pa

ROOT = Path(__file__).resolve().parents[1]

_HOLD = r"""
extern "C" __global__ void hold(volatile int* flags) {
  const long long start = clock64();
  while (flags[0] == 0) {
    if (clock64() - start > 16000000000ll) { flags[1] = 1; return; }  // Some seconds: a failing test must end.
    __nanosleep(1000);
  }
}
"""


def on_gpu():
    return pa.current_pool().device != "cpu"


@functools.cache
def _hold_kernel():
    import cupy

    return cupy.RawKernel(_HOLD, "hold")


@contextlib.contextmanager
def held(stream=None):
    """Keep a stream busy to the end of the block, and fail if anything in the block waited for it.

    Loading a kernel may wait, so run or prepare what the block calls beforehand. On the host nothing is ever busy.
    """
    if not on_gpu():
        yield
        return
    import cupy
    import cupyx

    flags = cupyx.zeros_pinned(2, np.int32)
    native = cupy.cuda.Stream.from_external(stream or pa.current_stream())
    _hold_kernel()((1,), (1,), (np.uint64(flags.ctypes.data),), stream=native)
    ended, thread, stack = native.record(), threading.get_ident(), []
    witness = threading.Timer(4, lambda: stack.extend(traceback.format_stack(sys._current_frames()[thread], 6)))
    witness.start()
    try:
        yield
    finally:
        witness.cancel()
        flags[0] = 1
        ended.synchronize()
        # Here, so that a check that failed because of the wait does not hide where that was.
        assert not flags[1], "something waited on the host for the busy stream:\n" + "".join(stack)


def fail_each_allocation(pool, call):
    """Fail each of the call's allocations in turn, see that nothing leaks, and return its result when none does."""
    cache = pool._core.cache
    allocate, in_use = cache.allocate, pool.stats().in_use
    for failing in itertools.count():
        sizes = itertools.chain([0] * failing, [2**56], itertools.repeat(0))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cache, "allocate", lambda size, *rest, sizes=sizes: allocate(next(sizes) or size, *rest))
            try:
                result = call()
                break
            except pa.OutOfMemory:
                pass
        if pool.stats().in_use != in_use:
            gc.collect()
        assert pool.stats().in_use == in_use
    assert failing > 0
    return result


def run_python(code, *arguments, check=True, **environment):
    """Run a script in a process of its own."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def on_device(x):
    """NumPy arrays in any nesting of tuples, as device arrays; anything else as it is."""
    if isinstance(x, tuple):
        return tuple(map(on_device, x))
    return pa.asarray(x) if isinstance(x, np.ndarray) else x


def vector_of(x, capacity=None, **options):
    """A Vector that holds `x`, an array or a tuple of them, and has random bytes in its tail."""
    columns = x if isinstance(x, tuple) else (x,)
    count, padded = len(columns[0]), []
    for column in columns:
        shape = ((count if capacity is None else capacity) - count, *column.shape[1:])
        noise = np.random.default_rng(0).bytes(int(np.prod(shape)) * column.itemsize)
        tail = np.ones(shape, bool) if column.dtype == bool else np.frombuffer(noise, column.dtype).reshape(shape)
        padded.append(pa.asarray(np.concatenate([column, tail])))
    return pa.Vector.wrap(tuple(padded) if isinstance(x, tuple) else padded[0], pa.asarray(np.int64(count)), **options)


def assert_same(actual, expected, compare="bits"):
    """Equal nesting, dtypes, shapes and bits. For floats, "values" lets NaNs and zeros differ in sign and payload,
    and "close" allows for the order of a sum as well."""
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple) and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, compare)
        return
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if compare == "bits" or not (expected.dtype.kind == "f" or expected.dtype.name == "bfloat16"):
        if actual.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(actual, expected)
            raise AssertionError(f"equal values, but other bits: {actual} and {expected}")
        return
    tolerance = {8: 1e-11, 4: 1e-4, 2: 1e-2}[expected.itemsize] if compare == "close" else 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=tolerance, atol=tolerance)
