"""Walking a graph that has no cycles, and whose nodes may be shared."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Node = TypeVar("Node")


def reachable(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The starts and all that follow them, each once, the nearest first."""
    found = list(dict.fromkeys(starts))
    for node in found:  # It grows meanwhile.
        found += [each for each in dict.fromkeys(following(node)) if each not in found]
    return found
