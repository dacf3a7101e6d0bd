"""Taking in one call's arguments. This is the hot path: it reads only what tells signatures apart."""

import itertools
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolalgo.backends import observers
from poolalgo.backends.dtypes import DType
from poolalgo.backends.foreign import is_tensor
from poolalgo.backends.streams import StreamState
from poolalgo.context import captures, current_pool, home_of, stream_for
from poolalgo.dispatch.lazy import Application, Described, Mapped
from poolalgo.dispatch.routine import Routine
from poolalgo.dispatch.signature import ARRAYS, FUNCTION, LENGTH, NOTHING, OUT, SCALAR, TABLE, MappedLeaf, new_plan
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import Program, trace
from poolalgo.expressions.operands import Draw, Lookup
from poolalgo.memory.pool import current_core
from poolalgo.planning.plan import HostVersion
from poolalgo.planning.values import Sizes
from poolalgo.storage import VectorBase

MAX_SIGNATURES = 1024
MAX_PLANS = 64  # For one signature.
MAX_COLUMNS = 64
MAX_MAPPED = 64  # In one call.


class _Preparing(threading.local):
    scratch: list[int] | None = None  # While `prepare` runs: the scratch bytes of each call.


preparing = _Preparing()


class Call:
    """Give it the operands in the order in which the planner takes them, and then `run`."""

    producers: tuple[StreamState, ...] = ()  # Other streams, on which the arguments' libraries work.
    tensors = 0  # How many of `arrays` came as tensors.
    written: tuple[Any, ...] = ()  # Arrays that may be views of tensors.
    applications: tuple[Application, ...] = ()  # Those of its `mapped`s.
    draws: tuple[tuple[int, Any, int], ...] = ()  # Each one's state's address, its order, and its place in `numbers`.
    is_observed = False
    vector_type: type[VectorBase] = VectorBase  # What a new Vector is made as.

    def __init__(self, name: str, stream: Any) -> None:
        self.name = name
        self.stream = stream
        self.core = core = current_pool() or current_core()
        self.state = stream_for(core.backend, stream)
        self.signature: list[Any] = []
        self.addresses: list[int] = []
        self.lengths: tuple[int, ...] = ()
        self.numbers: list[Any] = []
        self.arrays: list[Any] = []

    def table(self, name: str, x: Any, kind: int = TABLE) -> tuple[DType, ...]:
        """An array, a Vector, a `mapped` or a tuple of them. Returns its columns' dtypes."""
        backend = self.core.backend
        if type(x) is backend.array_type:  # The usual case of `_gather`, at half its cost.
            address, dtype, shape, strides, device = backend.describe(x)
            if len(shape) == 1:
                self.addresses.append(address)
                self.arrays.append(x)
                self.lengths += shape
                self.signature.append((kind, name, False, (dtype, (), strides, device, address & 15, None)))
                return (dtype,)
        leaves: list[Any] = []
        is_tuple = self._gather(name, x, leaves, False)
        self.signature.append((kind, name, is_tuple, *leaves))
        return tuple([leaf[0] for leaf in leaves])

    def optional_table(self, name: str, x: Any, kind: int = TABLE) -> None:
        """The planner gets None for None."""
        if x is None:
            self.signature.append(NOTHING)
        else:
            self.table(name, x, kind)

    def memory(self, name: str, x: Any, written: bool) -> None:
        """Like `table`, for a planner that wants `Arrays`."""
        leaves: list[Any] = []
        self.signature.append((ARRAYS, name, self._gather(name, x, leaves, written), *leaves))
        if self.applications:
            raise ArgumentTypeError(f"{self.name}: {name} is a mapped, which has no memory: store it with copy")

    def length(self, n: int) -> None:
        """A number of rows that is no array's. The plan serves a range of those too."""
        self.lengths += (n,)
        self.signature.append((LENGTH, "", None))

    def function(self, name: str, fn: Any, parameters: tuple[Any, ...]) -> Program:
        """A function with one parameter for each dtype, or tuple of dtypes, in `parameters`."""
        program, arguments = trace(fn, parameters, f"{self.name}: {name}")
        self.traced(name, program, arguments)
        return program

    def traced(self, name: str, program: Program, arguments: Sequence[Any]) -> None:
        self.signature.append((FUNCTION, name, program, *self._take_arguments(name, arguments)))

    def last_columns(self) -> list[tuple[DType, int]]:
        """The dtype and the number of axes of each column of the table, or the 0-d array, that was taken last."""
        return [
            (leaf[0], self.applications[leaf.number].ndim if type(leaf) is MappedLeaf else len(leaf[2]))
            for leaf in self.signature[-1][3:]
        ]

    def _take_arguments(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        """The leaves for a traced function's run-time arguments."""
        leaves: list[Any] = []
        for item in arguments:
            if type(item) is int:
                self.numbers.append(item)
                leaves.append(None)
            elif type(item) is Draw:
                self._gather(name, item.state, leaves, False)
                self.draws += ((self.addresses[-1], item.order, len(self.numbers)),)
                self.numbers.append(0)
                leaves.append(None)
            else:
                self._gather(f"an array that {name} uses", item.table if type(item) is Lookup else item, leaves, False)
        return leaves

    def scalar(self, name: str, value: Any) -> None:
        """A number or a 0-d array. The planner gets None for None."""
        if value is None:
            self.signature.append(NOTHING)
        elif is_scalar(value):
            self.numbers.append(value)
            # Values that are equal may share their launches' arguments, and -0.0 equals 0.0.
            self.signature.append((SCALAR, name, value == 0 and math.copysign(1, value), None))
        elif getattr(value, "ndim", None) == 0:
            leaves: list[Any] = []
            if self._gather(name, value, leaves, False):
                raise ArgumentTypeError(f"{self.name}: {name} has {len(leaves)} columns; give one")
            self.signature.append((SCALAR, name, None, *leaves))
        else:
            raise ArgumentTypeError(f"{self.name}: {name} is a {type(value).__name__}; give a number or a 0-d array")

    def _gather(self, name: str, x: Any, leaves: list[Any], written: bool) -> bool:
        """Describe each column of `x` in `leaves`, and return whether it is a tuple."""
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
            if isinstance(x, tuple):
                if not 0 < len(x) <= MAX_COLUMNS:
                    raise ArgumentError(f"{self.name}: {name} has {len(x)} columns; give 1 to {MAX_COLUMNS}")
                for item in x:
                    if self._gather(name, item, leaves, written):
                        raise ArgumentTypeError(f"{self.name}: {name} has a tuple inside a tuple; unpack it with *")
                return True
            if type(x) is Mapped:
                return self._gather_mapped(name, x, leaves, written)
            if isinstance(x, Described):
                leaves.append(x.leaf)
                self.addresses += x.addresses
                self.lengths += x.lengths
                return False
            x = self._adopt(name, x, written)
        address, dtype, shape, strides, device = backend.describe(x)
        self.addresses.append(address)
        self.arrays.append(x)
        self.lengths += shape[:1]
        if written and "torch" in sys.modules:
            self.written += (x,)
        leaves.append((dtype, shape[1:], strides, device, address & 15, None))
        return False

    def _gather_mapped(self, name: str, x: Mapped, leaves: list[Any], written: bool) -> bool:
        """An application is described once, however many columns come from it."""
        if written:
            raise ArgumentTypeError(f"{self.name}: {name} is a mapped, which has no memory to write to")
        application, definition = x._application, None
        if application not in self.applications:
            self.applications += (application,)
            if len(self.applications) > MAX_MAPPED:
                raise ArgumentError(f"{self.name}: {name} is made of over {MAX_MAPPED} mappeds: store some with copy")
            columns: list[Any] = []
            for column in application.columns:
                self._gather(name, column, columns, False)
            definition = application.program, tuple(columns), tuple(self._take_arguments(name, application.arguments))
            self.numbers.append(application.site)
        number = self.applications.index(application)
        for index in x._indices:
            leaves.append(MappedLeaf(application.program.dtypes[index], number, index, definition))
            definition = None
        return x._is_tuple

    def _number_draws(self) -> None:
        """In the order in which they were traced, which is that of the same calls made one by one."""
        for _, draws in itertools.groupby(sorted(self.draws), operator.itemgetter(0)):
            for offset, (_, _, place) in enumerate(draws):
                self.numbers[place] = offset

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

    def _take_out(self, out: Any, parts: int) -> tuple[Any, ...]:
        if parts == 1:
            given: tuple[Any, ...] = (out,)
        elif isinstance(out, tuple | VectorBase) and (isinstance(out, tuple) or out._is_tuple):
            given = tuple(out)  # type: ignore[arg-type]
        else:
            raise ArgumentTypeError(f"{self.name}: the result is a tuple of {parts}, so out must be one too")
        if len(given) != parts:
            raise ArgumentError(f"{self.name}: out has {len(given)} parts, and the result has {parts}")
        for index, part in enumerate(given):
            leaves: list[Any] = []
            name = "out" if parts == 1 else f"out[{index}]"
            if part is not None:
                self._gather(name, part, leaves, True)
            self.signature.append((OUT, name, None, *leaves))
        return given

    def run(self, planner: Callable[..., HostVersion], out: Any, *options: Any, parts: int = 1) -> Any:
        """Run `planner(plan, *operands, *options)`'s launches. The result is a tuple if it has several `parts`."""
        if observers.active and not self.is_observed:
            self.is_observed = True
            with observers.inside(self.name):
                return self.run(planner, out, *options, parts=parts)
        core, addresses = self.core, self.addresses
        if self.draws:
            self._number_draws()
        given = None if out is None else self._take_out(out, parts)
        aliases = (0,) if len(addresses) == 1 else tuple(map(addresses.index, addresses))
        key = (planner, self.name, options, aliases, *self.signature)
        try:
            routines = core.plans.get(key, ())
        except TypeError:
            raise ArgumentTypeError(
                f"{self.name}: an option is a list or an array, where it takes a plain value"
            ) from None
        lengths: tuple[int, ...] | None = self.lengths
        for routine in routines:
            if (sizes := routine.known.get(lengths)) is not None:
                break
        else:
            lengths = None
            for routine in routines:
                if (sizes := routine.sizes_for(self.lengths)) is not None:
                    break
            else:
                routine = self._plan(key, planner, options, aliases, parts)
                sizes = routine.sizes_for(self.lengths)

        followers = self._meet_producers() if self.producers else ()
        state, dry = self.state, preparing.scratch
        try:
            fresh = routine.run(core, state, addresses + self.numbers, lengths, sizes, dry is not None)
            core.keep(self.arrays, state)
        except BaseException as error:
            core.keep(self.arrays, state)  # The work may have been queued even so.
            if isinstance(error, ArgumentError):
                raise ArgumentError(f"{self.name}: {error}") from None
            raise
        if dry is not None:
            dry.append(routine.scratch_bytes(sizes))
        elif self.written:
            core.wrote(self.written, state)
        for follower in followers:
            core.backend.order(follower, state)
            self._share(fresh, follower)

        if fresh is None:
            return out
        if "torch" in sys.modules and self.stream is None and (side := core.side_stream(state)):
            self._share(fresh, side)
        if parts == 1:
            return fresh[0]
        return tuple(fresh if given is None else [a if b is None else b for a, b in zip(fresh, given, strict=True)])

    def _plan(self, key: Any, planner: Any, options: tuple[Any, ...], aliases: tuple[int, ...], parts: int) -> Routine:
        core, sizes = self.core, Sizes(self.lengths)
        try:
            plan, operands = new_plan(core, self.name, self.signature, aliases, len(self.numbers), sizes, parts)
            plan.run(planner, operands, options)
            routine = Routine(core.backend, plan, self.vector_type)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        with core.cache.lock:
            core.plans[key] = [routine, *core.plans.get(key, ())][:MAX_PLANS]
            if len(core.plans) > MAX_SIGNATURES:
                core.plans.popitem(last=False)
        return routine


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.generic) and not isinstance(value, np.flexible | np.complexfloating)
