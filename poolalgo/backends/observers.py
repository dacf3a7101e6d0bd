"""Hooks for diagnostics. Hot paths test `if active:` and pay nothing more while nobody listens."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any


class Observer:
    """Told of events on the thread that causes them. `pool` identifies the pool's cache."""

    def allocated(self, pool: Any, address: int, size: int, stream: str, tag: str, hit: bool) -> None:
        """A block went into use. The allocator's lock is held."""

    def freed(self, pool: Any, address: int) -> None:
        """A block went out of use. The allocator's lock is held."""

    def handed_back(self, pool: Any, address: int) -> None:
        """An idle block left the cache. The allocator's lock is held."""

    def grew(self, pool: Any, size: int) -> None:
        """The pool took `size` more bytes from the driver."""

    def shrank(self, pool: Any) -> None:
        """The pool gave memory back to the driver. The allocator's lock is held."""

    def waited(self, what: str, seconds: float) -> None:
        """The host waited in the named poolalgo call."""

    def entered(self, name: str) -> None:
        """An algorithm call or a tag began."""

    def left(self) -> None:
        """The innermost one ended."""


active: tuple[Observer, ...] = ()  # Replaced, never changed, so that other threads can loop over it.
_lock = threading.Lock()


def add(observer: Observer) -> None:
    global active
    with _lock:
        active = (*active, observer)


def remove(observer: Observer) -> None:
    global active
    with _lock:
        active = tuple(other for other in active if other is not observer)


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    """Report the block as a wait on the host."""
    start = time.perf_counter()
    try:
        yield
    finally:
        for observer in active:
            observer.waited(what, time.perf_counter() - start)


@contextlib.contextmanager
def inside(name: str) -> Iterator[None]:
    """Report the block as an algorithm call or a tag."""
    told = active
    for observer in told:
        observer.entered(name)
    try:
        yield
    finally:
        for observer in told:
            observer.left()


@contextlib.contextmanager
def listening(observer: Observer) -> Iterator[None]:
    add(observer)
    try:
        yield
    finally:
        remove(observer)
