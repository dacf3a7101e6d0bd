"""Getting a call ready without running it."""

from collections.abc import Callable
from typing import Any

from poolalgo.calls.call import preparing
from poolalgo.errors import ArgumentTypeError

_RUN_AT_ONCE = ("asarray", "capture", "clear", "configure", "fetch", "replay", "reserve", "to_host", "trim")


def prepare(algorithm: Callable[..., Any], *args: Any, **options: Any) -> int:
    """Compile and load the kernels of `algorithm(*args, **options)` and warm the cache, without running it.

    Returns the call's scratch bytes.
    """
    is_ours = str(getattr(algorithm, "__module__", "")).startswith("poolalgo.")
    if not is_ours or getattr(algorithm, "__name__", "") in _RUN_AT_ONCE:
        raise ArgumentTypeError(f"prepare takes a poolalgo algorithm or a Kernel, not {algorithm!r}; see also capture")
    scratch: list[int] = []
    preparing.scratch = scratch
    try:
        algorithm(*args, **options)
    finally:
        preparing.scratch = None
    return max(scratch, default=0)
