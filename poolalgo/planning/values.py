"""Stand-ins for the values that are known only at call time."""

from typing import NamedTuple

from poolalgo.backends.declarations import Argument, pointer


class Ref(NamedTuple):
    """A word that each call supplies, nearly always an address: the value in `slot`, plus `offset`."""

    slot: int
    offset: int = 0

    def plus(self, offset: int) -> "Ref":
        return Ref(self.slot, self.offset + offset)

    @property
    def argument(self) -> Argument:
        return pointer(self)
