"""Keeping repeated calls in one graph from being fused, which would time fewer than were asked for."""

from typing import Any, NamedTuple

from poolalgo.context import this_threads_capture


class _Gap(NamedTuple):
    """An entry of the record that launches nothing."""

    sees_everything: bool
    may_fault: bool = False
    is_opaque: bool = False
    launches: int = 0

    def touches(self, span: range) -> bool:
        return self.sees_everything

    def bound_to(self, loop: int, turn: int) -> Any:
        return (), None, ()


def apart(result: Any, *, is_read_again: bool = False) -> Any:
    """Call it on the result of a call. The next call then has launches of its own."""
    capture = this_threads_capture()
    assert capture is not None
    capture.region.add(_Gap(is_read_again))
    return result
