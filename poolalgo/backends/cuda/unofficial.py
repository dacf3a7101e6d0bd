"""All that poolalgo uses of other libraries without their promise. tests/backends/test_unofficial.py watches each."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cupy.cuda import Stream, driver

# CuPy's bindings of the driver's launches take plain integers, and are quicker for it than the public ones.
launch_kernel, launch_cooperative_kernel = driver.launchKernel, driver.launchCooperativeKernel
LaunchError = driver.CUDADriverError


def torch_stream_handle(torch: Any) -> Callable[[int], int]:
    """What gives a device's current stream. The public way makes a Stream object, which every call would pay for."""
    return torch._C._cuda_getCurrentRawStream


def when_torch_starts(torch: Any, callback: Callable[[], None]) -> None:
    """Have PyTorch call back once it has started CUDA, on the thread that made it do so."""
    torch.cuda._lazy_call(callback)


@contextlib.contextmanager
def private_torch_pool(torch: Any, device: int, pool: Any) -> Iterator[Callable[[], None]]:
    """Inside the block, tensors on the current stream come from `pool`. Yields what lets go of that pool.

    The public `use_mem_pool` goes by thread, so it would miss `backward`; and dropping its pool waits for the device.
    """
    torch._C._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield functools.partial(torch._C._cuda_releasePool, device, pool)
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


def keeps_its_stream(owner: Any) -> bool:
    """Whether nobody can destroy the stream while this object lives. Both libraries also wrap streams of others."""
    if type(owner) is Stream:
        return getattr(owner, "_foreign_stream_ref", None) is None
    # PyTorch never destroys its own streams, and gives any other its handle as its id.
    return type(owner).__module__.startswith("torch.") and owner.stream_id != owner.cuda_stream


def on_record_stream(allocator: Any, function: int) -> None:
    """Have a pluggable allocator of PyTorch's call the C function with a block's address and the stream's handle."""
    allocator.allocator().set_record_stream_fn(function)
