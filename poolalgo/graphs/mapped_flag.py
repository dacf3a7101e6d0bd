"""A replay's `while_nonzero` that is a `mapped`. It takes a loop of its own, whose rounds end by storing the flag."""

import functools
from typing import Any

from poolalgo.backends.interface import Array
from poolalgo.backends.streams import StreamState
from poolalgo.dispatch.lazy import Mapped
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.graphs.flags import flag_array, renew
from poolalgo.graphs.recording import Recorded, Step, record
from poolalgo.memory.pool import PoolCore


class MappedFlag:
    def __init__(
        self, core: PoolCore, flag: Mapped, plain: Recorded, state: Array, home: StreamState, stream: Any
    ) -> None:
        """`plain` is the graph's usual loop, and `state` is that of both."""
        self._key, self.array = _key(flag, stream), flag_array("while_nonzero", flag, stream)
        self.store = functools.partial(renew, flag, self.array)
        step, address = Step(self.store, (), None), core.backend.address_of(state)
        self.recorded = record(core, home, step, address, [step, state], plain.holdings.entries)
        for loop in (plain.holdings.loop, self.recorded.holdings.loop):
            assert loop is not None
            loop.is_embedded = True

    def serves(self, flag: Mapped, stream: Any) -> bool:
        return _key(flag, stream) == self._key


def is_made_by(recorded: Recorded, flag: Mapped, stream: Any) -> bool:
    return any(map(recorded.makes, _key(flag, stream)[0]))


def _key(flag: Mapped, stream: Any) -> tuple[Any, ...]:
    call = PoolCall("while_nonzero", stream)
    call.table("while_nonzero", flag)
    return call.addresses, call.lengths, call.numbers, call.signature
