"""Putting off Ctrl-C while several steps must happen together. It takes microseconds, so hot paths do without."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self


class Deferred:
    """Inside the block Python's SIGINT handler does not run; if the signal came, it runs at the end.

    `hurry` is called when it comes, to bring that end about. If the user then presses Ctrl-C again, that gets through.
    """

    _handler: Any = None
    _is_allowed = _came = False

    def __init__(self, hurry: Callable[[], None] | None = None) -> None:
        self._hurry = hurry

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(found := signal.getsignal(signal.SIGINT)):
            self._handler = found
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._handler is not None:
            if (found := signal.signal(signal.SIGINT, self._handler)) != self._handle:  # The user's code set its own.
                signal.signal(signal.SIGINT, found)
            if self._came:
                self._handler(signal.SIGINT, None)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """For the user's code. One interrupt at most gets through, so what cleans up after it is safe."""
        self._is_allowed = True
        try:
            if self._came:
                self._handle(signal.SIGINT, None)
            yield
        finally:
            self._is_allowed = False

    def _handle(self, number: int, frame: Any) -> None:
        if self._hurry and self._came:
            self._came = False
            return self._handler(number, frame)
        if self._hurry:
            self._hurry()
        self._came = not self._is_allowed
        if self._is_allowed:
            self._is_allowed = False
            self._handler(number, frame)
            self._is_allowed = True
