import asyncio
import sys
import threading
import types

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import observers
from poolalgo.diagnostics import cupti
from poolalgo.diagnostics.cuda_calls import DEVICE, PAGEABLE, PINNED, plain_name, why_a_copy_blocks
from tests.algorithms.shared import every_case
from tests.support import on_gpu, run_python

TABLE = every_case()


def here():
    return sys._getframe(1).f_lineno


def places(findings):
    return {(finding.file, finding.line) for finding in findings}


def calls(findings):
    return [(finding.call, finding.count) for finding in findings]


@pytest.fixture
def x():
    pa.configure("64MiB", staging="4MiB")
    x = pa.asarray(np.arange(1000, dtype=np.int32))
    pa.to_host(x)
    return x


def test_our_own_waits_are_grouped_by_line(x):
    with pa.audit() as found:
        for _ in range(3):
            _, first = pa.to_host(x), here()
        _, second = pa.fetch(x).result(), here()
    pa.to_host(x)
    assert {(wait.call, wait.file, wait.line, wait.count) for wait in found.waits} == {
        ("to_host", __file__, first, 3),
        ("Future.result", __file__, second, 1),
    }
    assert all(wait.seconds > 0 for wait in found.waits)
    assert found.driver_allocations == []
    assert f"host waits: 4\n  {__file__}:" in str(found)
    assert ("only poolalgo's own waits" in str(found)) == (not on_gpu()) == (not found.sees_all_libraries)


def test_a_future_that_is_known_to_be_done_is_no_wait(x):
    async def awaited():
        return await pa.fetch(x)

    with pa.audit(strict=True):
        future = pa.fetch(x)
        while not future.done():
            pass
        assert future.result()[7] == asyncio.run(awaited())[7] == 7


def test_growth_is_listed_once(pool):
    with pa.audit() as found:
        _, line = pa.empty(1 << 22, "u1"), here()
    ((call, count),) = calls(found.driver_allocations)
    assert count == 1 and call == ("cuMemCreate" if on_gpu() else "pool growth")
    assert places(found.driver_allocations) == {(__file__, line)}


def test_a_wait_that_cupti_sees_is_not_listed_as_ours_too(x):
    gpu = on_gpu()
    with pa.audit() as found:
        pa.current_pool().close()
    assert ("close" in [wait.call for wait in found.waits]) == (not gpu)
    assert found.waits


def test_strict_raises_and_names_the_line(x):
    with pytest.raises(pa.StateError) as error, pa.audit(strict=True):
        _, line = pa.to_host(x), here()
    assert f"{__file__}:{line}: to_host, 1 x" in str(error.value)


def test_an_error_in_the_block_passes_through_and_ends_the_audit(x):
    before = observers.active
    with pytest.raises(KeyError), pa.audit(strict=True):
        pa.to_host(x)
        raise KeyError
    assert observers.active == before
    with pa.audit(strict=True):
        pa.fetch(x)


def test_audits_nest_and_see_other_threads(x):
    thread = threading.Thread(target=lambda: pa.to_host(x))
    with pa.audit() as outer:
        with pa.audit() as inner:
            thread.start()
            thread.join()
        pa.to_host(x)
    assert calls(inner.waits) == [("to_host", 1)]
    assert calls(outer.waits) == [("to_host", 1)] * 2


def installed(source):
    module = types.ModuleType("theirs.io")
    module.__file__, module.pa = "/usr/lib/python3/site-packages/theirs/io.py", pa
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def test_an_installed_library_is_passed_over(x):
    library = installed("def read(x): return pa.to_host(x)")
    with pa.audit() as found:
        _, line = library.read(x), here()
    assert places(found.waits) == {(__file__, line)}


def test_an_installed_program_that_audits_itself_gets_its_own_lines(x):
    program = installed("def main(x):\n with pa.audit() as found:\n  pa.to_host(x)\n return found")
    assert places(program.main(x).waits) == {(program.__file__, 3)}


@pytest.mark.parametrize("case", TABLE.values(), ids=TABLE)
def test_a_warm_algorithm_neither_waits_nor_allocates(case, pool):
    inputs = case.as_vectors(case.arguments(), 5)
    graph = pa.capture(lambda: case.call(*inputs))

    def loop():
        for _ in range(3):
            case.call(*inputs)
            graph.replay(2)

    loop()
    with pa.audit(strict=True) as found:
        loop()
    assert found.waits == found.driver_allocations == []


@pytest.mark.parametrize(
    ("to", "source", "size", "asynchronous", "reason"),
    [
        (DEVICE, DEVICE, 1 << 20, False, None),
        (DEVICE, PINNED, 1 << 20, True, None),
        (PINNED, DEVICE, 1 << 20, True, None),
        (DEVICE, PAGEABLE, 65536, True, None),
        (PAGEABLE, DEVICE, 0, False, None),
        (DEVICE, PAGEABLE, 65537, True, "pageable upload"),
        (PAGEABLE, DEVICE, 4, True, "pageable download"),
        (DEVICE, PINNED, 4, False, "synchronous upload"),
        (PINNED, DEVICE, 4, False, "synchronous download"),
        (PINNED, PINNED, 4, True, "host to host"),
    ],
)
def test_which_copies_block(to, source, size, asynchronous, reason):
    assert why_a_copy_blocks(to, source, size, asynchronous) == reason


def test_variants_of_a_call_share_its_name():
    names = ["cuMemcpyDtoH_v2_ptds", "cudaMemcpyAsync_ptsz_v7000", "cudaMalloc_v3020", "cuMemcpy2D"]
    assert list(map(plain_name, names)) == ["cuMemcpyDtoH", "cudaMemcpyAsync", "cudaMalloc", "cuMemcpy2D"]


@pytest.mark.gpu
class TestOtherLibraries:
    def test_cupy_mask(self, x):
        mask = x > 5
        x[mask]
        with pa.audit() as found:
            _, line = x[mask], here()
        assert places(found.waits) == {(__file__, line)}
        assert found.driver_allocations == []

    def test_torch_item(self, x):
        torch = pytest.importorskip("torch")
        tensor = torch.ones(1, device="cuda")
        tensor.item()
        with pa.audit() as found:
            _, line = tensor.item(), here()
        assert places(found.waits) == {(__file__, line)}

    def test_a_runtime_call_and_the_driver_call_in_it_count_once(self, x):
        from cupy.cuda import runtime

        with pa.audit() as found:
            address, line = runtime.malloc(1 << 20), here()
            runtime.free(address)
            runtime.free(0)
            runtime.deviceSynchronize()
        assert {(a.call, a.line, a.count) for a in found.driver_allocations} == {
            ("cudaMalloc", line, 1),
            ("cudaFree", line + 1, 1),
        }
        assert calls(found.waits) == [("cudaDeviceSynchronize", 1)]

    def test_driver_calls(self, x):
        from cuda.bindings import driver as cu

        with pa.audit() as found:
            cu.cuMemFree(cu.cuMemAlloc(1 << 20)[1])
            cu.cuStreamSynchronize(0)
        assert sorted(calls(found.driver_allocations)) == [("cuMemAlloc", 1), ("cuMemFree", 1)]
        assert calls(found.waits) == [("cuStreamSynchronize", 1)]

    def test_only_copies_that_block_are_listed(self, x):
        import cupyx
        from cupy.cuda import runtime

        size = 8 << 20
        arrays = pa.empty(size, "u1"), pa.empty(size, "u1"), np.zeros(size, "u1"), cupyx.zeros_pinned(size, "u1")
        device, other, pageable, pinned = (*map(pa.pointer, arrays[:2]), *(a.ctypes.data for a in arrays[2:]))
        with pa.audit() as found:
            _, line = runtime.memcpyAsync(device, pageable, size, runtime.memcpyHostToDevice, 0), here()
            runtime.memcpyAsync(pageable, device, 4, runtime.memcpyDefault, 0)
            runtime.memcpy(pinned, device, size, runtime.memcpyDeviceToHost)
            runtime.memcpy2DAsync(pageable, 1024, device, 2048, 512, 100, runtime.memcpyDeviceToHost, 0)
            runtime.memcpyAsync(device, pinned, size, runtime.memcpyHostToDevice, 0)
            runtime.memcpyAsync(pinned, device, size, runtime.memcpyDefault, 0)
            runtime.memcpy(other, device, size, runtime.memcpyDeviceToDevice)
            pa.fetch(pa.asarray(arrays[2][: 1 << 19]))
        runtime.deviceSynchronize()
        assert sorted((wait.line - line, wait.call.partition(" ")[2], wait.count) for wait in found.waits) == [
            (0, "(pageable upload)", 1),
            (1, "(pageable download)", 1),
            (2, "(synchronous download)", 1),
            (3, "(pageable download)", 1),
        ]

    def test_cupti_held_by_another_tool_is_an_error(self, x):
        theirs = cupti.subscribe(callback := cupti.Callback(lambda *call: None))
        try:
            with pytest.raises(pa.StateError, match="holds CUPTI"), pa.audit():
                pass
        finally:
            cupti.unsubscribe(theirs)
            del callback
        with pa.audit() as found:
            x.get()
        assert found.waits


@pytest.mark.gpu
def test_threads_can_capture_at_once_after_an_audit():
    """CUPTI stays attached, and then loops that are instantiated side by side deadlock in the driver."""
    run_python("""
        import faulthandler
        from concurrent.futures import ThreadPoolExecutor
        import poolalgo as pa

        def count_to(times):
            with pa.Stream():
                x = pa.zeros(1, "i8")
                pa.capture(lambda: pa.transform(lambda x: x + 1, x, out=x)).replay(times)
                return pa.to_host(x).item()

        with pa.audit():
            count_to(1)
        faulthandler.dump_traceback_later(60, exit=True)
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(count_to, range(200))) == list(range(200))
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("teardown", ["0", "1"])
def test_after_torch_profiler_the_message_names_the_cure(teardown):
    code = """
        import time, torch, poolalgo as pa
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
            torch.ones(3, device="cuda")
        for _ in range(10):  # PyTorch lets go of CUPTI on a thread of its own, at a later CUDA call.
            torch.cuda.synchronize()
            time.sleep(0.1)
        try:
            with pa.audit():
                print("audited")
        except pa.StateError as error:
            print(error)
    """
    assert ("audited" if teardown == "1" else "TEARDOWN_CUPTI=1") in run_python(code, TEARDOWN_CUPTI=teardown).stdout
