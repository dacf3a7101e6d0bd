"""Finding the line of the user's program that caused a call."""

import functools
import os
import sys
from types import FrameType

from poolalgo.backends.faults import PACKAGE

NO_LINE = ("(no Python line)", 0)

_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_GPU_LIBRARIES = frozenset({"cuda", "cudf", "cupy", "cupyx", "jax", "numba", "numba_cuda", "rmm", "torch"})


def calling_package() -> str:
    """The top-level package of the code that called poolalgo."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (_file_of(frame).startswith(PACKAGE) or _package_of(frame) in sys.stdlib_module_names):
        frame = frame.f_back
    return "" if frame is None else _package_of(frame)


def users_line(package: str) -> tuple[str, int]:
    """The innermost file and line outside poolalgo and installed libraries. `package` is the user's wherever it is."""
    return line_of(users_frame(package))


def line_of(frame: FrameType | None) -> tuple[str, int]:
    return NO_LINE if frame is None else (frame.f_code.co_filename, frame.f_lineno or 0)


def users_frame(package: str, frame: FrameType | None = None) -> FrameType | None:
    frame, fallback = frame or sys._getframe(1), None
    while frame is not None:
        file, owner = _file_of(frame), _package_of(frame)
        if not file.startswith(PACKAGE):
            if owner == package or not (owner in _GPU_LIBRARIES or _is_library(file)):
                return frame
            fallback = fallback or frame
        frame = frame.f_back
    if fallback is None:  # PyTorch runs a backward pass on threads of its own, while the caller waits.
        for top in sys._current_frames().values():
            if _package_of(top) == "torch" and top.f_code.co_name.endswith("backward"):
                return users_frame(package, top)
    return fallback


def _file_of(frame: FrameType) -> str:
    """The module's file, which frozen and generated code have too."""
    return str(frame.f_globals.get("__file__") or frame.f_code.co_filename)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.lru_cache(1024)
def _is_library(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen")) or not _INSTALLED.isdisjoint(file.split(os.sep))
