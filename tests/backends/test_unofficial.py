"""What we use of other libraries without their promise is still there, and nothing else of the kind has crept in."""

import re

import pytest

from tests.support import ROOT


def test_cupy_still_has_the_quick_launches():
    pytest.importorskip("cupy")
    from poolalgo.backends.cuda import unofficial

    for launch, count in ((unofficial.launch_kernel, 11), (unofficial.launch_cooperative_kernel, 10)):
        with pytest.raises(TypeError, match=f"takes exactly {count} positional"):
            launch()
    assert issubclass(unofficial.LaunchError, Exception) and callable(unofficial.current_context)
    with pytest.raises(TypeError, match="integer"):
        unofficial.set_current_context(None)


def test_no_other_module_reaches_into_a_library():
    private = re.compile(r"cudadrv|cupy\.cuda( import |\.)driver|\b(cupy|torch|numba|rmm|\w*Memory)[\w.]*\._[a-zA-Z]")
    found = [path.name for path in (ROOT / "poolalgo").rglob("*.py") if private.search(path.read_text())]
    assert found == ["unofficial.py"] * 2


@pytest.mark.gpu
@pytest.mark.xdist_group("torch")
def test_wrapped_streams_can_be_told_from_a_librarys_own():
    import cupy
    import torch

    from poolalgo.backends.cuda import unofficial

    own, theirs = cupy.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(own.ptr)):
        wrapped = [cupy.cuda.Stream.from_external(own), torch.cuda.current_stream()]
        assert unofficial.torch_stream_handle(torch)(0) == own.ptr
    assert list(map(unofficial.keeps_its_stream, (own, theirs, *wrapped))) == [True, True, False, False]
    called = []
    unofficial.when_torch_starts(torch, lambda: called.append(True))
    assert called
    from rmm.allocators.torch import rmm_torch_allocator

    unofficial.on_record_stream(rmm_torch_allocator, 0)


@pytest.mark.gpu
def test_rmms_pool_takes_memory_that_it_never_handed_out_and_lists_its_blocks():
    from poolalgo.backends import devices
    from poolalgo.memory.rmm_heap import RmmHeap

    heap, start = RmmHeap(devices.backend_for(None)), 1 << 40
    heap.add(start, 1024), heap.add(start + 1024, 1024)
    assert heap.resource.allocate(1500) == start and heap.blocks() == {start: 1500}
    assert heap.remove(512) == start + 1536
    with pytest.raises(MemoryError):
        heap.remove(256)
