"""Getting a call ready without running it."""

from collections.abc import Callable
from typing import Any

from poolalgo.dispatch.pool_call import preparing
from poolalgo.errors import ArgumentTypeError

_PLANNED_PACKAGES = ("poolalgo.algorithms.", "poolalgo.user_kernels.")
_PLANNED_OTHERS = ("append", "arange", "assign", "copy", "extend", "fill", "full")
_UNPLANNED = ("mapped", "Random")  # These, and anything else of ours, would simply run.


def prepare(algorithm: Callable[..., Any], *args: Any, **options: Any) -> int:
    """Compile and load the kernels of `algorithm(*args, **options)` and warm the cache, without running it.

    Returns the call's scratch bytes.
    """
    module, name = (str(getattr(algorithm, attribute, "")) for attribute in ("__module__", "__name__"))
    is_ours = module.startswith(_PLANNED_PACKAGES) or (module.startswith("poolalgo.") and name in _PLANNED_OTHERS)
    if not is_ours or name in _UNPLANNED:
        raise ArgumentTypeError(f"prepare takes a poolalgo algorithm or a Kernel, not {algorithm!r}; see also capture")
    scratch: list[int] = []
    preparing.scratch = scratch
    try:
        algorithm(*args, **options)
    finally:
        preparing.scratch = None
    return max(scratch, default=0)
