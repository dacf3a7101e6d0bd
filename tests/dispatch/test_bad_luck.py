"""Bad luck gives a right result or a clear error, and leaves the pool usable."""

import gc
import re
import signal
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import compiler, observers
from tests.support import assert_same, fail_each_allocation, held, on_gpu, run_python

DATA = np.arange(1000, dtype="i4")
SOURCE = compiler.Source('extern "C" __global__ void seven(int* x) { *x = 7; }', "seven")


def double(x, **options):
    return pa.transform(lambda x: x * 2, x, **options)


def assert_usable():
    assert_same(pa.to_host(double(pa.asarray(DATA))), 2 * DATA)


def interrupt(*arguments):
    raise KeyboardInterrupt


ALLOCATING = {
    "Vector": lambda x, v: pa.Vector(10, ("i4", "f4")),
    "wrap": lambda x, v: pa.Vector.wrap(x, pa.zeros((), "i8")),
    "extend": lambda x, v: pa.Vector(5, ("i4", "f4")).extend(([1], [2])),
    "reserve": lambda x, v: v.reserve(5000),
    "fetch": lambda x, v: pa.fetch((x, x[::-1])),
    "capture": lambda x, v: pa.capture(lambda: double(double(x[::-1]))),
}


@pytest.mark.parametrize("name", ALLOCATING)
def test_each_allocation_outside_the_algorithms_may_fail(pool, name):
    x, v = pa.asarray(DATA), pa.Vector(1000, ("i4", "i4"))
    v.extend((x, x))
    fail_each_allocation(pool, lambda: ALLOCATING[name](x, v))
    assert_same(pa.to_host(v), (DATA, DATA))


@pytest.mark.parametrize("captured", [False, True])
def test_ctrl_c_during_a_compile(pool, monkeypatch, captured):
    x = pa.asarray(DATA)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if on_gpu():
            patch.setattr(compiler, "_cached", interrupt)
        else:
            patch.setattr(pool._core.backend, "load", interrupt)
        step = lambda: pa.transform(lambda x: (x ^ x >> 3) * (x | x << 1) - ~x, x)  # noqa: E731
        pa.capture(step) if captured else step()
    assert_usable()


def test_ctrl_c_between_launches_spoils_no_later_call(pool, monkeypatch):
    """A reduction's scratch must start as zeros, and half a call may leave it otherwise."""
    x, backend = pa.asarray(np.ones(1 << 20, "i4")), pool._core.backend
    pa.reduce(x)

    dirty = []

    def half_a_call(work, stream):
        monkeypatch.undo()
        dirty.extend(block for block in pool._core.cache.live.values() if block.bin < 0)
        for block in dirty:
            backend.set_bytes(block.address, 1, block.size, stream)
        raise KeyboardInterrupt

    monkeypatch.setattr(backend, "launch", half_a_call)
    with pytest.raises(KeyboardInterrupt):
        pa.reduce(x)
    assert dirty and not any(block.bin for block in dirty)
    assert pa.to_host(pa.reduce(x)) == x.size


@pytest.mark.gpu
@pytest.mark.parametrize("what", ["to_host", "synchronize", "close", "upload"])
def test_ctrl_c_during_a_wait(pool, what):
    with pa.Stream() as stream:
        x = pa.asarray(DATA)
        graph = pa.capture(double, x)
        wait = {
            "to_host": lambda: pa.to_host(x),
            "synchronize": stream.synchronize,
            "close": graph.close,
            "upload": lambda: pa.asarray(np.zeros(8 << 20, "u1")),
        }[what]
        before = signal.signal(signal.SIGALRM, interrupt)
        try:
            with held(), pytest.raises(KeyboardInterrupt):
                graph.replay()
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                wait()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
        assert_same(pa.to_host(graph.result), 2 * DATA)
        wait()
    assert_usable()


def test_ctrl_c_during_close_still_closes(pool, monkeypatch):
    backend = pool._core.backend
    synchronize = backend.synchronize

    def interrupted():
        synchronize()
        monkeypatch.setattr(backend, "synchronize", synchronize)
        raise KeyboardInterrupt

    monkeypatch.setattr(backend, "synchronize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pool.close()
    assert "closed" in repr(pool)
    assert_usable()


def make_garbage(x):
    """A cycle with an array, a graph and a stream in it, and a finalizer that calls poolalgo."""

    class Garbage(types.SimpleNamespace):
        def __del__(self):
            pa.zeros(100)

    garbage = Garbage(array=pa.zeros(1000, "i4"), graph=pa.capture(double, x), stream=pa.Stream())
    garbage.cycle = garbage


def test_a_garbage_collection_inside_the_allocator(pool):
    class Collector(observers.Observer):
        def allocated(self, *details):
            gc.collect(1)

        freed = allocated

    x = pa.asarray(DATA)
    with observers.listening(Collector()):
        for _ in range(10):
            make_garbage(x)
            assert_usable()
            pool.trim()
    gc.collect()
    pa.current_stream().synchronize()
    assert pool.stats().in_use == 4096


@pytest.mark.gpu
def test_a_garbage_collection_under_rmms_own_lock():
    import rmm

    driver = rmm.mr.CudaMemoryResource()

    def allocate(size, stream):
        gc.collect()
        return driver.allocate(size, stream)

    pool = pa.configure(upstream=rmm.mr.CallbackMemoryResource(allocate, driver.deallocate), staging="1MiB")
    x = pa.asarray(DATA)
    for power in range(16, 20):
        cycle = [pa.zeros(1000), pa.capture(double, x)]
        cycle.append(cycle)
        del cycle
        pa.empty(1 << power, "f8")
    assert_usable()
    gc.collect()
    assert pool.stats().in_use == 4096


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The sources that were really compiled, with an empty kernel cache."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("POOLALGO_CACHE_DIR", str(tmp_path))
    sources, compile = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda source, sm: sources.append(source) or compile(source, sm))
    return sources


def cubin():
    ((image, symbol),) = compiler.compile_all([SOURCE], 90)
    assert image.startswith(b"\x7fELF") and symbol == "seven"
    return image


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_kernel_cache_costs_one_compile(compiles, tmp_path, damage):
    image = cubin()
    assert (cubin(), len(compiles)) == (image, 1)
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.stat().st_size:
            path.write_bytes(damage(path.read_bytes()))
    assert (cubin(), cubin(), len(compiles)) == (image, image, 2)


def test_a_read_only_kernel_cache(compiles, tmp_path):
    compiler._disk(tmp_path)
    folders = [tmp_path, *tmp_path.rglob("*")]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert cubin() == cubin()
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_a_kernel_cache_that_cannot_be_made(compiles, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POOLALGO_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cubin() == cubin() and len(compiles) == 2


def test_another_build_of_nvrtc_compiles_again(compiles, monkeypatch):
    from cuda.bindings import nvrtc

    release = "NVRTC {}.{}.".format(*nvrtc.nvrtcVersion()[1:])
    assert re.match(rf"{re.escape(release)}\d+,", compiler.versions())
    cubin()
    later = compiler.versions().replace(release, f"{release}1")
    monkeypatch.setattr(compiler, "_versions", lambda: later)
    assert cubin() == cubin() and len(compiles) == 2


def test_another_toolkit_header_compiles_again(compiles, monkeypatch, tmp_path):
    (toolkit := tmp_path / "toolkit").mkdir()
    monkeypatch.setattr(compiler, "_toolkit_headers", lambda: str(toolkit))
    source = compiler.Source("#include <value.h>\n__global__ void k(int* x) { *x = VALUE; }", "k", users=True)
    images = []
    for value in (1, 22):
        (toolkit / "value.h").write_text(f"#define VALUE {value}")
        compiler._stamp.cache_clear()  # As in a new process.
        images += [compiler.compile_all([source], 90)[0].image for _ in range(2)]
    assert len(set(images)) == len(compiles) == 2


def test_editing_a_header_that_a_header_includes_compiles_again(compiles, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a.cuh").write_text('#include "b.cuh"')
    source = compiler.Source('#include "inner/a.cuh"\n__global__ void k(int* x) { *x = VALUE; }', "k", users=True)
    images = set()
    for value in (1, 2):
        (tmp_path / "b.cuh").write_text(f"#define VALUE {value}")
        images.add(compiler.compile_all([source], 90)[0].image)
    assert len(images) == 2


def test_eight_processes_fill_the_kernel_cache_at_once(compiles):
    code = f"""
        from poolalgo.backends.compiler import Source, compile_all
        for architecture in (90, 80):
            print(compile_all([{SOURCE!r}], architecture))
    """
    with ThreadPoolExecutor(8) as threads:
        done = list(threads.map(lambda _: run_python(code), range(8)))
    assert len({(process.stdout, process.stderr) for process in done}) == 1
    assert repr(cubin()) in done[0].stdout and not compiles


def test_use_after_close(pool):
    x, v, stream = pa.asarray(DATA), pa.Vector(1000, "i4"), pa.Stream()
    graph, event, future = pa.capture(double, x), stream.record(), pa.fetch(x)
    pool.close()
    for call in (pool.trim, pool.check, pool.__enter__, lambda: pool.resource, graph.replay):
        with pytest.raises(pa.StateError, match="closed"):
            call()
    graph.close()
    event.synchronize()
    with stream:
        v.extend(double(x))
        v.reserve(2000)
    assert_same((future.result(), pa.to_host(v)), (DATA, 2 * DATA))


def test_a_pool_cannot_close_under_another_threads_capture(pool):
    def step():
        with ThreadPoolExecutor(1) as thread, pytest.raises(pa.StateError, match="capturing"):
            thread.submit(pool.close).result()

    pa.capture(step).replay()
    assert_usable()


def test_a_forked_child_works_on_the_host_or_is_told_to_spawn():
    done = run_python(
        """
        import os, sys, poolalgo as pa
        x = pa.asarray([1, 2])
        if not os.fork():
            try:
                print(pa.to_host(x), flush=True)
            except pa.StateError as error:
                print(error, flush=True)
            del x
            os._exit(0)
        assert os.wait()[1] == 0
        print(pa.to_host(x))
        """
    )
    child, parent = done.stdout.splitlines()
    assert parent == "[1 2]" and ("'spawn'" if on_gpu() else parent) in child


_EXIT = """
    import sys, numpy as np, poolalgo as pa
    turn = int(sys.argv[1])
    pool = pa.configure("8MiB", kind=("pool", "binned", "async")[turn % 3], staging="1MiB")
    streams = [pa.Stream(), pa.Stream()]
    arrays = [pa.sort(pa.asarray(np.arange(1000, dtype="i4"), stream=s), stream=s) for s in streams]
    graph = pa.capture(pa.sort, arrays[0], stream=streams[0])
    graph.replay(times=50 if pool.device == "cpu" else 2000, stream=streams[0])
    future = pa.fetch(graph.result, stream=streams[0])
    arrays.append(arrays)
    if turn % 4 == 1:
        pool.close()
    if turn % 4 == 2:
        streams[1].__enter__()
"""


def test_exit_with_live_arrays_and_work_in_flight(pool):
    pa.capture(pa.sort, pa.asarray(DATA))  # Into the kernel cache, once.
    with ThreadPoolExecutor(7) as threads:
        done = list(threads.map(lambda turn: run_python(_EXIT, turn, check=False), range(20)))
    assert [(process.returncode, process.stderr) for process in done] == [(0, "")] * 20
