"""Names for allocations."""

import contextlib
import contextvars
from collections.abc import Iterator

from poolalgo.backends import observers
from poolalgo.errors import ArgumentTypeError

UNTAGGED = "untagged"
DIRECT = "rmm"  # What other libraries take straight from the RMM resource.

current_tag = contextvars.ContextVar("poolalgo_tag", default=UNTAGGED)


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Count what this thread or task allocates inside the block under `name` in `Stats.by_tag`."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a tag is a str, not {name!r}")
    listening = tuple(observers.active)
    for observer in listening:
        observer.entered(name)
    token = current_tag.set(name)
    try:
        yield
    finally:
        current_tag.reset(token)
        for observer in listening:
            observer.left()
