"""A call whose memory comes from the pool, and which orders itself with other libraries' streams."""

import sys
import threading
from typing import Any

from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import is_tensor
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures, current_pool, home_of, stream_for
from poolalgo.dispatch.call import COMPOSITES, Call
from poolalgo.dispatch.pool_routine import PoolRoutine
from poolalgo.dispatch.routine import Ints
from poolalgo.dispatch.signature import TABLE
from poolalgo.errors import ArgumentTypeError
from poolalgo.memory.pool import PoolCore, current_core
from poolalgo.planning.plan import Plan
from poolalgo.storage import VectorBase


class _Preparing(threading.local):
    scratch: list[int] | None = None  # While `prepare` runs: the scratch bytes of each call.


preparing = _Preparing()


class PoolCall(Call):
    core: PoolCore
    producers: tuple[StreamState, ...] = ()  # Other streams, on which the arguments' libraries work.
    tensors = 0  # How many of `arrays` came as tensors.
    written: tuple[Any, ...] = ()  # Arrays that may be views of tensors.
    vector_type: type[VectorBase] = VectorBase  # What a new Vector is made as.

    def __init__(self, name: str, stream: Any) -> None:
        self.name = name
        self.stream = stream
        self.core = core = current_pool() or current_core()
        self.state = stream_for(core.backend, stream)
        self.signature = []
        self.addresses = []
        self.lengths = ()
        self.numbers = []
        self.arrays: list[Any] = []

    def another(self) -> Call:
        return type(self)(self.name, self.stream)

    def table(self, name: str, x: Any, kind: int = TABLE) -> tuple[DType, ...]:
        backend = self.core.backend
        if type(x) is backend.array_type:  # The usual case of `_gather`, at half its cost.
            address, dtype, shape, strides, device = backend.describe(x)
            if len(shape) == 1:
                self.addresses.append(address)
                self.arrays.append(x)
                self.lengths += shape
                self.signature.append((kind, name, False, (dtype, (), strides, device, address & 15, None)))
                return (dtype,)
        return Call.table(self, name, x, kind)

    def _gather(self, name: str, x: Any, leaves: list[Any], written: bool) -> bool:
        backend = self.core.backend
        if type(x) is not (backend.writable_type if written else backend.array_type):
            if isinstance(x, VectorBase):
                rows = x._rows
                descriptions = rows.descriptions or rows.describe()
                for index in x._indices:
                    leaf, addresses = descriptions[index]
                    leaves.append(leaf)
                    self.addresses += addresses
                self.lengths += (rows.capacity,) * len(x._indices)
                self.arrays += rows.memory
                if written and rows.users_count is not None:
                    self.written += (*(rows.columns[index] for index in x._indices), rows.users_count)
                return x._is_tuple
            if isinstance(x, COMPOSITES):
                return self._gather_composite(name, x, leaves, written)
            x = self._adopt(name, x, written)
        address, dtype, shape, strides, device = backend.describe(x)
        self.addresses.append(address)
        self.arrays.append(x)
        self.lengths += shape[:1]
        if written and "torch" in sys.modules:
            self.written += (x,)
        leaves.append((dtype, shape[1:], strides, device, address & 15, None))
        return False

    def _adopt(self, name: str, x: Any, written: bool) -> Any:
        adopted = self.core.backend.adopt(f"{self.name}: {name}", x, self.state, written, home_of(self.state))
        if adopted is None:
            raise ArgumentTypeError(
                f"{self.name}: {name} is a {type(x).__module__.partition('.')[0]}.{type(x).__name__}, not an array on "
                f"device {self.core.backend.device}: move host data there with asarray, and pass columns as a tuple"
            )
        array, producer = adopted
        self.tensors += is_tensor(x)
        if producer and producer is not self.state and producer not in self.producers:
            self.producers += (producer,)
        return array

    def _meet_producers(self) -> tuple[StreamState, ...]:
        """Order the call after the other libraries' work, and return the streams that must see its own."""
        core, default = self.core, self.core.backend.default_stream
        if self.stream is None and self.state is default and self.tensors == len(self.arrays):
            (self.state,) = self.producers  # PyTorch's current stream. CuPy, whose arrays the results are, follows.
            core.backend.refuse_foreign_capture(self.state)
            return (default,)
        for producer in self.producers:
            core.run_after(self.state, producer)
        return self.producers if self.stream is None and self.state not in captures else ()

    def _share(self, results: Any, stream: StreamState) -> None:
        """Another library may go on to use the new arrays on that stream, and will not tell."""
        if isinstance(results, list | tuple):
            for item in results:
                self._share(item, stream)
        elif results is not None:
            self.core.cache.claim(results._rows.memory if isinstance(results, VectorBase) else [results], stream)

    def _resident_blocks(self) -> int:
        """It may yet move to PyTorch's stream."""
        blocks = self.state.context.resident_blocks
        return min(blocks, self.producers[0].context.resident_blocks) if self.producers else blocks

    def _routine_for(self, plan: Plan) -> PoolRoutine:
        return PoolRoutine(self.core.backend, plan, self.vector_type)

    def _queue(self, routine: PoolRoutine, lengths: Ints | None, sizes: Ints) -> list[Any] | None:
        followers = self._meet_producers() if self.producers else ()
        core, state, dry = self.core, self.state, preparing.scratch
        try:
            fresh = routine.run(core, state, self.addresses + self.numbers, lengths, sizes, dry is not None)
            core.keep(self.arrays, state)
        except BaseException:
            core.keep(self.arrays, state)  # The work may have been queued even so.
            raise
        if dry is not None:
            dry.append(routine.scratch_bytes(sizes))
        elif self.written:
            core.wrote(self.written, state)
        for follower in followers:
            core.backend.order(follower, state)
            self._share(fresh, follower)
        if fresh and "torch" in sys.modules and self.stream is None and (side := core.side_stream(state)):
            self._share(fresh, side)
        return fresh
