"""Ctrl-C at any moment, and processes that fork or lose their directory."""

import os
import signal

import pytest

import poolalgo as pa
from poolalgo.backends.interrupts import Deferred
from tests.support import run_python


def test_a_deferred_interrupt_comes_at_the_end_or_where_it_is_allowed():
    steps = []
    with pytest.raises(KeyboardInterrupt), Deferred():
        signal.raise_signal(signal.SIGINT)
        steps.append("went on")
    with pytest.raises(KeyboardInterrupt), Deferred() as interrupts:
        signal.raise_signal(signal.SIGINT)
        with interrupts.allowed():
            steps.append("not reached")
    assert steps == ["went on"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_on_leaving_a_stream_leaves_the_streams_in_order(pool, monkeypatch):
    backend = pool._core.backend
    order = backend.order
    with pytest.raises(KeyboardInterrupt), pa.Stream():
        pa.gather(pa.arange(3), pa.asarray([7]))
        monkeypatch.setattr(backend, "order", lambda *streams: signal.raise_signal(signal.SIGINT) or order(*streams))
    assert pa.current_stream().name == "default"
    with pytest.raises(pa.DeviceFault):  # Only a wait that is ordered after the gather raises it.
        pa.current_stream().synchronize()


def test_interrupts_at_random_moments_leave_later_results_right():
    done = run_python("from profiling import interrupt_soak\nprint(interrupt_soak.run(400, seed=0))")
    assert done.stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_first_compile_gets_pythons_handling(number, tmp_path):
    pytest.importorskip("cuda.core")
    code = """
        import os, signal, sys, threading
        from poolalgo.backends import compiler
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        options, timer = compiler.include_directories, threading.Timer(0.2, os.kill, [os.getpid(), int(sys.argv[1])])
        compiler.include_directories = lambda source: timer.start() or options(source)
        try:
            compiler.compile_all([compiler.Source("#include <poolalgo/sort.cuh>\\n__global__ void k() {}", "k")], 90)
            timer.join()
        except KeyboardInterrupt:
            print("handled")
    """
    assert run_python(code, int(number), POOLALGO_CACHE_DIR=str(tmp_path)).stdout == "handled\n"


@pytest.mark.parametrize("users", [False, True])
def test_a_kernel_compiles_after_the_working_directory_was_deleted(tmp_path, monkeypatch, users):
    pytest.importorskip("cuda.core")
    from poolalgo.backends import compiler

    monkeypatch.setenv("POOLALGO_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    os.rmdir(tmp_path / "gone")
    source = compiler.Source('#include <poolalgo/kernels/common.cuh>\nextern "C" __global__ void k() {}', "k", users)
    assert compiler.compile_all([source], 90)[0].symbol == "k"


def test_a_forked_child_may_drop_its_arrays_and_exit():
    done = run_python(
        """
        import gc, os, sys, poolalgo as pa
        stream = pa.Stream()
        x = pa.sort(pa.arange(100, stream=stream), stream=stream)
        graph, future = pa.capture(pa.sort, x, stream=stream), pa.fetch(x, stream=stream)
        if not os.fork():
            del x, stream, graph, future
            gc.collect()
            sys.exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), future.result()[-1])
        """
    )
    assert done.stdout == "0 99\n"
