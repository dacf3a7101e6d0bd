"""Taking in one call's arguments. This is the hot path: it reads only what tells signatures apart."""

import collections
import itertools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from poolalgo.backends import observers
from poolalgo.backends.dtypes import DType
from poolalgo.backends.interface import Backend, Shape
from poolalgo.dispatch.lazy import Application, Described, Mapped
from poolalgo.dispatch.routine import Ints
from poolalgo.dispatch.signature import ARRAYS, FUNCTION, LENGTH, NOTHING, OUT, SCALAR, TABLE, MappedLeaf, new_plan
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import Program, trace
from poolalgo.expressions.operands import Draw, Lookup
from poolalgo.planning.plan import HostVersion, Plan
from poolalgo.planning.values import Sizes

MAX_SIGNATURES = 1024
MAX_PLANS = 64  # For one signature.
MAX_COLUMNS = 64
MAX_MAPPED = 64  # In one call.
COMPOSITES = tuple, Mapped, Described  # The arguments that all front ends share.

_plans_lock = threading.RLock()


class Core(Protocol):
    """What the calls of one front end on one device share."""

    backend: Backend
    debug: bool
    plans: collections.OrderedDict[Any, Any]  # The routines of each signature.


class Call:
    """Give it the operands in the order in which the planner takes them, and then `run`.

    Each front end has a subclass, which knows its arrays, where memory comes from, and the stream.
    """

    name: str
    core: Core
    signature: list[Any]
    addresses: list[int]
    lengths: Ints = ()
    numbers: list[Any]
    applications: tuple[Application, ...] = ()  # Those of its `mapped`s.
    draws: tuple[tuple[int, Any, int], ...] = ()  # Each one's state's address, its order, and its place in `numbers`.
    is_observed = False

    def another(self) -> "Call":
        """A new call of the same name, on the same device and stream."""
        raise NotImplementedError

    def _gather(self, name: str, x: Any, leaves: list[Any], written: bool) -> bool:
        """Describe each column of `x` in `leaves`, and return whether it is a tuple."""
        raise NotImplementedError

    def _resident_blocks(self) -> int:
        """The most that a cooperative launch on the call's stream may have."""
        raise NotImplementedError

    def _routine_for(self, plan: Plan) -> Any:
        raise NotImplementedError

    def _queue(self, routine: Any, lengths: Ints | None, sizes: Ints) -> list[Any] | None:
        """Returns the new parts of the result, if any. `lengths` is None if they are new to the routine."""
        raise NotImplementedError

    def table(self, name: str, x: Any, kind: int = TABLE) -> tuple[DType, ...]:
        """An array, a Vector, a `mapped` or a tuple of them. Returns its columns' dtypes."""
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

    def blank(self, array: Any, shape: Shape) -> Described:
        """A column that only has a shape: the array's first item, broadcast."""
        call = self.another()
        call._gather("an array", array, leaves := [], False)  # type: ignore[var-annotated]
        dtype, _, _, device, *_ = leaves[0]
        return Described((dtype, shape[1:], (0,) * len(shape), device, 0, None), call.addresses, shape[:1])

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

    def _gather_composite(self, name: str, x: Any, leaves: list[Any], written: bool) -> bool:
        if isinstance(x, tuple):
            if not 0 < len(x) <= MAX_COLUMNS:
                raise ArgumentError(f"{self.name}: {name} has {len(x)} columns; give 1 to {MAX_COLUMNS}")
            for item in x:
                if self._gather(name, item, leaves, written):
                    raise ArgumentTypeError(f"{self.name}: {name} has a tuple inside a tuple; unpack it with *")
            return True
        if isinstance(x, Mapped):
            return self._gather_mapped(name, x, leaves, written)
        leaves.append(x.leaf)
        self.addresses += x.addresses
        self.lengths += x.lengths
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

    def _take_out(self, out: Any, parts: int) -> tuple[Any, ...]:
        if parts == 1:
            given: tuple[Any, ...] = (out,)
        elif isinstance(out, tuple) or getattr(out, "_is_tuple", False):
            given = tuple(out)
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
        addresses = self.addresses
        if self.draws:
            self._number_draws()
        given = None if out is None else self._take_out(out, parts)
        aliases = (0,) if len(addresses) == 1 else tuple(map(addresses.index, addresses))
        key = (planner, self.name, options, aliases, *self.signature)
        try:
            routines = self.core.plans.get(key, ())
        except TypeError:
            raise ArgumentTypeError(
                f"{self.name}: an option is a list or an array, where it takes a plain value"
            ) from None
        lengths: Ints | None = self.lengths
        for routine in routines:
            if (sizes := routine.known.get(lengths)) is not None:
                break
        else:
            lengths = None
            routine, sizes = self._serving(routines, key, parts, self.core.backend.multiprocessors)
        if routine.is_cooperative and (blocks := self._resident_blocks()) < self.core.backend.multiprocessors:
            key, lengths = (*key, blocks), None
            routine, sizes = self._serving(self.core.plans.get(key, ()), key, parts, blocks)

        try:
            fresh = self._queue(routine, lengths, sizes)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        if fresh is None:
            return out
        if parts == 1:
            return fresh[0]
        return tuple(fresh if given is None else [a if b is None else b for a, b in zip(fresh, given, strict=True)])

    def _serving(self, routines: Sequence[Any], key: Any, parts: int, resident_blocks: int) -> tuple[Any, Ints]:
        """The routine for the call's lengths, which is planned if there is none, and its sizes."""
        for routine in routines:
            if (known := routine.sizes_for(self.lengths)) is not None:
                return routine, known
        core, sizes, (planner, _, options, aliases) = self.core, Sizes(self.lengths), key[:4]
        try:
            plan, operands = new_plan(
                core.backend, core.debug, self.name, self.signature, aliases, len(self.numbers), sizes, parts
            )
            plan.resident_blocks = resident_blocks
            plan.run(planner, operands, options)
            routine = self._routine_for(plan)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        with _plans_lock:
            core.plans[key] = [routine, *core.plans.get(key, ())][:MAX_PLANS]
            if len(core.plans) > MAX_SIGNATURES:
                core.plans.popitem(last=False)
        return routine, routine.sizes_for(self.lengths)


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.generic) and not isinstance(value, np.flexible | np.complexfloating)
