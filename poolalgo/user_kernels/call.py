"""One call of a user's kernel. `Call` takes its arrays in, orders their streams and keeps them alive."""

import itertools
from struct import pack
from typing import Any

import numpy as np

from poolalgo.backends import faults
from poolalgo.backends.declarations import Word, pointer, struct
from poolalgo.backends.interface import Lane
from poolalgo.dispatch.call import Call
from poolalgo.dispatch.signature import layout_of
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.memory.pool import PoolCore
from poolalgo.planning.values import Ref
from poolalgo.user_kernels.compiled import CompiledKernel
from poolalgo.user_kernels.pointers import words_of
from poolalgo.user_kernels.signature import POINTER

_MAX_BINDINGS = 64


class KernelCall(Call):
    """Its signature has None for an argument that is in `numbers`, as bytes, and (is_tuple, *leaves) for memory."""

    __slots__ = ()

    def launch(self, compiled: CompiledKernel, shape: Any, args: Any) -> None:
        if not isinstance(args, tuple | list):
            raise ArgumentTypeError(f"{self.name}: args is a {type(args).__name__}: pass a tuple, even of one item")
        if len(args) != len(compiled.intake):
            raise ArgumentTypeError(
                f"{self.name}: args has {len(args)} items, and the kernel takes {len(compiled.intake)}"
            )
        array_type, signature, numbers = self.backend.array_type, self.signature, self.numbers
        for x, (name, convert, written), parameter in zip(args, compiled.intake, compiled.parameters, strict=False):
            if convert:
                numbers.append(convert(x))
            elif type(x) is not array_type and parameter.form == POINTER and _is_address(x):
                numbers.append(self._address(name, x))
            else:
                leaves: list[Any] = []
                signature.append((self._gather(name, x, leaves, written), *leaves))
                continue
            signature.append(None)
        numbers.append(shape)
        self.run(compiled, None)  # type: ignore[arg-type]

    def _address(self, name: str, x: Any) -> bytes:
        if hasattr(x, "ptr"):
            self.arrays.append(x)
            return pack("Q", x.ptr)
        address = int(x or 0)
        if not 0 <= address < 2**64:
            raise ArgumentError(f"{self.name}: {name} is out of range for an address: pass an array")
        if address and not isinstance(x, np.uint64):  # Other integers may be lengths in the wrong place.
            self.backend.check_address(f"{self.name}: {name}", address)
        return pack("Q", address)

    def _make_routine(self, compiled: Any, options: Any, aliases: tuple[int, ...], parts: int) -> "_KernelRoutine":
        addresses, numbers = map(Ref, aliases), itertools.count(len(aliases))
        stop = Ref(len(aliases) + len(self.numbers))
        log = struct("fault_log", record=pointer(self.backend.faults.address), stop=stop, site=faults.site(self.name))
        recipes: list[int | list[Word]] = []
        for entry, (name, _, _), parameter in zip(self.signature, compiled.intake, compiled.parameters, strict=True):
            if entry is None:
                recipes.append(next(numbers))
            else:
                columns = [layout_of(self.backend, name, leaf, addresses) for leaf in entry[1:]]
                recipes.append(words_of(parameter, columns, entry[0], log))
        return _KernelRoutine(compiled.launcher, recipes)


class _KernelRoutine:
    """A recipe is the slot of an argument's bytes, or its words. The last two slots are the shape and the stop word."""

    scratch_bytes = 0

    def __init__(self, launcher: Any, recipes: list[int | list[Word]]) -> None:
        self._launcher = launcher
        self._recipes = recipes
        self._bound: dict[tuple[Any, ...], Any] = {}

    def run(self, core: PoolCore, lane: Lane, values: list[Any], dry: bool) -> None:
        key = (*values, lane.capture.stop if lane.capture else 0)
        work = self._bound.get(key) or self._bind(key)
        if not dry:
            self._launcher.launch(work, lane)

    def _bind(self, values: tuple[Any, ...]) -> Any:
        arguments = [
            values[recipe]
            if isinstance(recipe, int)
            else pack(f"{len(recipe)}Q", *[values[w.slot] if isinstance(w, Ref) else w for w in recipe])
            for recipe in self._recipes
        ]
        if len(self._bound) >= _MAX_BINDINGS:
            self._bound.clear()
        work = self._bound[values] = self._launcher.pack(*values[-2], arguments)
        return work


def _is_address(x: Any) -> bool:
    """None, an integer, or CuPy's `array.data`."""
    is_integer = isinstance(x, int | np.int64 | np.uint64) and not isinstance(x, bool)
    return is_integer or x is None or type(x).__name__ == "MemoryPointer"
