"""Taking in one call's arguments. This is the hot path: it reads only what tells signatures apart."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from poolalgo.arrays.vector import Vector
from poolalgo.backends import observers
from poolalgo.backends.devices import current_pool
from poolalgo.backends.dtypes import DType
from poolalgo.backends.interface import Lane
from poolalgo.dispatch.routine import Routine
from poolalgo.dispatch.signature import FUNCTION, NOTHING, OUT, SCALAR, STRIDED, TABLE, make_routine
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions import trace
from poolalgo.memory.pool import current_core
from poolalgo.planning.plan import HostVersion

MAX_PLANS = 1024
MAX_COLUMNS = 64


class _Preparing(threading.local):
    scratch: list[int] | None = None  # While `prepare` runs: the scratch bytes of each call.


preparing = _Preparing()


class Call:
    """Give it the operands in the order in which the planner takes them, and then `run`."""

    __slots__ = (
        "addresses",
        "arrays",
        "backend",
        "core",
        "followers",
        "lane",
        "name",
        "numbers",
        "signature",
        "stream",
    )

    def __init__(self, name: str, stream: Any) -> None:
        self.name = name
        self.stream = stream
        self.core = core = current_pool() or current_core()
        self.backend = backend = core.backend
        self.lane = backend.lane_for_work(stream)
        self.signature: list[Any] = []
        self.addresses: list[int] = []
        self.numbers: list[Any] = []
        self.arrays: list[Any] = []
        self.followers: tuple[Lane, ...] = ()

    def table(self, name: str, x: Any, *, strided: bool = False) -> tuple[DType, ...]:
        """An array, a Vector or a tuple of them. Returns its columns' dtypes."""
        backend = self.backend
        if type(x) is backend.array_type:  # The usual case of `_gather`, at half its cost.
            address, layout = backend.address_of(x), backend.describe(x)
            self.addresses.append(address)
            self.arrays.append(x)
            self.signature.append((STRIDED if strided else TABLE, name, False, (layout, address & 15, None)))
            return (layout[0],)
        leaves: list[Any] = []
        is_tuple = self._gather(name, x, leaves, False)
        self.signature.append((STRIDED if strided else TABLE, name, is_tuple, *leaves))
        return tuple([leaf[0][0] for leaf in leaves])

    def optional_table(self, name: str, x: Any) -> None:
        """The planner gets None for None."""
        if x is None:
            self.signature.append(NOTHING)
        else:
            self.table(name, x)

    def function(self, name: str, fn: Any, parameters: tuple[Any, ...]) -> None:
        """A function with one parameter for each dtype, or tuple of dtypes, in `parameters`."""
        program, inputs = trace(fn, parameters, f"{self.name}: {name}")
        leaves: list[Any] = []
        for item in inputs:
            if type(item) is int:
                self.numbers.append(item)
                leaves.append(None)
            else:
                self._gather(f"an array that {name} uses", item, leaves, False)
        self.signature.append((FUNCTION, name, program, *leaves))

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
            self._gather(name, value, leaves, False)
            self.signature.append((SCALAR, name, None, *leaves))
        else:
            raise ArgumentTypeError(f"{self.name}: {name} is a {type(value).__name__}; give a number or a 0-d array")

    def _gather(self, name: str, x: Any, leaves: list[Any], written: bool) -> bool:
        """Describe each column of `x` in `leaves`, and return whether it is a tuple."""
        backend = self.backend
        if type(x) is not backend.array_type or (written and backend.device == "cpu"):
            if isinstance(x, Vector):
                rows = x._rows
                descriptions = rows.descriptions or rows.describe()
                for index in x._indices:
                    leaf, addresses = descriptions[index]
                    leaves.append(leaf)
                    self.addresses += addresses
                self.arrays += rows.memory
                return x._is_tuple
            if isinstance(x, tuple):
                if not 0 < len(x) <= MAX_COLUMNS:
                    raise ArgumentError(f"{self.name}: {name} has {len(x)} columns; give 1 to {MAX_COLUMNS}")
                for item in x:
                    if self._gather(name, item, leaves, written):
                        raise ArgumentTypeError(f"{self.name}: {name} has a tuple inside a tuple; unpack it with *")
                return True
            x = self._adopt(name, x, written)
        address = backend.address_of(x)
        self.addresses.append(address)
        self.arrays.append(x)
        leaves.append((backend.describe(x), address & 15, None))
        return False

    def _adopt(self, name: str, x: Any, written: bool) -> Any:
        adopted = self.backend.adopt(f"{self.name}: {name}", x, self.lane, written)
        if adopted is None:
            raise ArgumentTypeError(
                f"{self.name}: {name} is a {type(x).__module__.partition('.')[0]}.{type(x).__name__}, not an array on "
                f"device {self.backend.device}: move host data there with asarray, and pass columns as a tuple"
            )
        array, producer = adopted
        if producer and producer not in (self.lane, *self.followers) and self.stream is None and not self.lane.capture:
            self.followers += (producer,)
        return array

    def _take_out(self, out: Any, parts: int) -> tuple[Any, ...]:
        if parts == 1:
            given: tuple[Any, ...] = (out,)
        elif isinstance(out, tuple | Vector) and (isinstance(out, tuple) or out._is_tuple):
            given = tuple(out)
        else:
            raise ArgumentTypeError(f"{self.name}: the result is a tuple of {parts}, so out must be one too")
        if len(given) != parts:
            raise ArgumentError(f"{self.name}: out has {len(given)} parts, and the result has {parts}")
        for index, part in enumerate(given):
            leaves: list[Any] = []
            name = "out" if parts == 1 else _OUT_NAMES[index]
            if part is not None:
                self._gather(name, part, leaves, True)
            self.signature.append((OUT, name, None, *leaves))
        return given

    def run(self, planner: Callable[..., HostVersion], out: Any, *options: Any, parts: int = 1) -> Any:
        """Run `planner(plan, *operands, *options)`'s launches. The result is a tuple if it has several `parts`."""
        if not observers.active:
            return self._run(planner, out, options, parts)
        listening = tuple(observers.active)
        for observer in listening:
            observer.entered(self.name)
        try:
            return self._run(planner, out, options, parts)
        finally:
            for observer in listening:
                observer.left()

    def _run(self, planner: Callable[..., HostVersion], out: Any, options: tuple[Any, ...], parts: int) -> Any:
        core, lane, addresses = self.core, self.lane, self.addresses
        given = None if out is None else self._take_out(out, parts)
        aliases = tuple(map(addresses.index, addresses))
        key = (planner, self.name, options, aliases, *self.signature)
        try:
            routine = core.plans.get(key)
        except TypeError:
            raise ArgumentTypeError(
                f"{self.name}: an option is a list or an array, where it takes a plain value"
            ) from None
        if routine is None:
            routine = self._plan(key, planner, options, aliases, parts)

        dry = preparing.scratch
        try:
            fresh = routine.run(core, lane, addresses + self.numbers, dry is not None)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        finally:
            self.backend.keep(self.arrays, lane)
        if dry is not None:
            dry.append(routine.scratch_bytes)
        for follower in self.followers:  # With no stream named, another library's next use must see this one.
            self.backend.order(follower, lane)

        if fresh is None:
            return out
        if parts == 1:
            return fresh[0]
        return tuple(fresh if given is None else [a if b is None else b for a, b in zip(fresh, given, strict=True)])

    def _plan(self, key: Any, planner: Any, options: tuple[Any, ...], aliases: tuple[int, ...], parts: int) -> Routine:
        try:
            routine = self._make_routine(planner, options, aliases, parts)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        plans = self.core.plans
        with self.core.cache.lock:
            plans[key] = routine
            if len(plans) > MAX_PLANS:
                plans.popitem(last=False)
        return routine

    def _make_routine(self, planner: Any, options: tuple[Any, ...], aliases: tuple[int, ...], parts: int) -> Any:
        """Something with a Routine's `run` and `scratch_bytes`. A Kernel's calls bring their own."""
        return make_routine(self.core, self.name, self.signature, aliases, len(self.numbers), planner, options, parts)


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.generic) and not isinstance(value, np.flexible | np.complexfloating)


_OUT_NAMES = [f"out[{index}]" for index in range(4)]
