"""All that poolalgo uses of other libraries without their promise. A test watches each item."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cupy.cuda import Stream, driver

# CuPy's bindings of the driver's launches take plain integers, and are quicker for it than the public ones.
launch_kernel, launch_cooperative_kernel = driver.launchKernel, driver.launchCooperativeKernel
LaunchError = driver.CUDADriverError
current_context = driver.ctxGetCurrent
set_current_context = driver.ctxSetCurrent  # Unlike the public one, it works while Python shuts down.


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


def numba_options(kernel: Any) -> dict[str, Any]:
    """The keywords that `numba.cuda.jit` was given, with its defaults."""
    return kernel.targetoptions


def numba_declared_signatures(kernel: Any) -> list[tuple[Any, ...]]:
    """Those that `numba.cuda.jit` was given. The public list also has the ones that launches have led to."""
    return [] if kernel._can_compile else kernel.signatures


def numba_needs(function: Any) -> set[str]:
    """What the compiled code of a device function, with all that it calls, expects of Numba's own launches."""
    libraries = [compiled.library for compiled in function.overloads.values()]
    callbacks = [callback for library in libraries for callback in library._setup_functions]
    needs = {
        "arrays": any(library.referenced_objects for library in libraries),
        "grid": any(library.use_cooperative for library in libraries),
        # Its own callback, for float16, only warns where there is no link-time optimization.
        "setup": any(not str(getattr(each, "__module__", "")).startswith("numba.") for each in callbacks),
    }
    return {need for need, is_needed in needs.items() if is_needed}


def numba_array(address: Any, itemsize: int, shape: Sequence[Any], strides: Sequence[int]) -> list[Any]:
    """The kernel parameters that Numba makes of an array. The first two are for owners, which a kernel has none of."""
    return [0, 0, math.prod(shape), itemsize, address, *shape, *(stride % 2**64 for stride in strides)]


def before_numba_launches(callback: Callable[[int], None]) -> None:
    """From now on, if Numba has been imported, each of its launches first calls back with its stream's handle."""
    kernel_type: Any = getattr(sys.modules.get("numba.cuda.dispatcher"), "_Kernel", None)
    if kernel_type is None or getattr(launch := kernel_type.launch, "poolalgo_callback", None) is callback:
        return

    @functools.wraps(launch)
    def watched(kernel: Any, args: Any, grid: Any, block: Any, stream: Any = 0, *rest: Any, **options: Any) -> Any:
        handle = getattr(stream, "handle", stream)
        callback(int(getattr(handle, "value", handle) or 0))  # Older releases keep it in a ctypes pointer.
        return launch(kernel, args, grid, block, stream, *rest, **options)

    watched.poolalgo_callback = callback  # type: ignore[attr-defined]
    kernel_type.launch = watched
