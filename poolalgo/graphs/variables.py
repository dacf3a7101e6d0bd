"""The Python variables that a function can reach, and the device memory that each names.

A graph repeats work on addresses, and knows nothing of `x = f(x)`. Comparing the variables before and after the
function has run shows such an assignment.
"""

import collections
import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from poolalgo.backends.foreign import span, tensor_layout
from poolalgo.backends.interface import Backend
from poolalgo.backends.loops import Entry, touches
from poolalgo.dispatch.lazy import Mapped
from poolalgo.errors import PoolalgoError
from poolalgo.storage import VectorBase

MAX_OBJECTS = 20_000  # The nearest are looked at first.
MAX_ITEMS = 1000  # Of one container.

_LIBRARIES = {"poolalgo", *sys.stdlib_module_names} - {"__main__"}
_PLAIN = frozenset({bool, bytes, float, int, str, type(None)})

Name = tuple[int, str]  # What tells its scope from others, and the name as the user would write it.


class Binding(NamedTuple):
    spans: tuple[range, ...]  # A Vector's are its columns' and then its count's.
    layouts: tuple[Any, ...]
    header: int = 0  # A Vector's.


class Variables:
    """As they are now. It keeps no array alive."""

    def __init__(self, backend: Backend, roots: dict[str, Any]) -> None:
        self.bindings: dict[Name, Binding] = {}
        self._backend = backend
        self._names: set[str] = set()  # Those that the functions so far mention.
        queue, seen = [((0, name), x) for name, x in roots.items()], set()
        for name, x in queue:  # It grows meanwhile.
            if binding := self._binding(x):
                self.bindings[name] = binding
            elif id(x) not in seen and len(queue) < MAX_OBJECTS:
                seen.add(id(x))
                queue += (member for member in self._members(name, x) if type(member[1]) not in _PLAIN)
        self._is_whole = len(queue) < MAX_OBJECTS

    def rebound_since(self, before: "Variables", entries: Sequence[Entry]) -> list[str]:
        """The variables whose new value a second run of the entries would have to use."""
        changed = {name: new for name, new in self.bindings.items() if before.bindings.get(name, new) != new}

        def is_used(binding: Binding) -> bool:
            return any(touches(entries, span) for span in binding.spans)

        def matters(old: Binding, new: Binding) -> bool:
            return is_used(old) or (old in changed.values() and is_used(new))  # The latter: `last, x = x, f(y)`.

        return [name[1] for name, new in changed.items() if matters(before.bindings[name], new)]

    def assigned_since(self, before: "Variables") -> list[str]:
        known = [name for name in self.bindings if name in before.bindings or before._is_whole]
        return [name[1] for name in known if before.bindings.get(name) != self.bindings[name]]

    def _binding(self, x: Any) -> Binding | None:
        backend, kind = self._backend, type(x)
        if issubclass(kind, VectorBase) and x._rows.backend is backend:
            rows = x._rows
            arrays = [*(rows.columns[index] for index in x._indices), rows.count]
            return Binding(tuple(map(backend.span_of, arrays)), (), backend.address_of(rows.header))
        if kind is Mapped:
            applications = x._application.with_inner()
            parts = [self._binding(item) for each in applications for item in each.inputs if type(item) is not Mapped]
            spans = tuple(span for part in parts if part for span in part.spans)
            functions = [(each.program, [n for n in each.arguments if type(n) is int]) for each in applications]
            return Binding(spans, (list(x._indices), *functions)) if spans else None
        if issubclass(kind, backend.array_type):
            return Binding((backend.span_of(x),), (x.shape, x.strides, x.dtype))
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())) and x.is_cuda == (backend.device != "cpu"):
            with contextlib.suppress(PoolalgoError):
                address, shape, dtype, strides = tensor_layout("", x)
                low, high = span(shape, strides, dtype.itemsize)
                return Binding((range(address + low, address + high),), (shape, strides, dtype))
        return None

    def _members(self, name: Name, x: Any) -> Iterator[tuple[Name, Any]]:
        """It runs none of the user's code: no property, and no method of a container."""
        (scope, path), kind = name, type(x)
        if kind is types.FunctionType:
            yield from self._read_by(x)
        elif kind is types.MethodType:
            yield from (((0, path), x.__func__), ((id(x.__self__), "self"), x.__self__))
        elif kind is functools.partial:
            yield from (((scope, f"{path}.{part}"), getattr(x, part)) for part in ("func", "args", "keywords"))
        elif kind is types.GeneratorType:
            yield from (((id(x), local), value) for local, value in getattr(x.gi_frame, "f_locals", {}).items())
        elif issubclass(kind, dict):
            items = list(itertools.islice(dict.items(x), MAX_ITEMS))
            yield from (((scope, f"{path}[{_shown(key)}]"), value) for key, value in items)
        elif base := next((base for base in (list, tuple, collections.deque) if issubclass(kind, base)), None):
            values = list(itertools.islice(base.__iter__(x), MAX_ITEMS))
            yield from (((scope, f"{path}[{index}]"), value) for index, value in enumerate(values))
        elif issubclass(kind, types.ModuleType):
            if _is_users(x.__name__):
                yield from (((scope, f"{path}.{key}"), vars(x).get(key)) for key in sorted(self._names))
        elif issubclass(kind, type):
            for owner in (owner for owner in x.__mro__ if _is_users(owner.__module__)):
                yield from (((id(owner), f"{owner.__name__}.{key}"), value) for key, value in list(vars(owner).items()))
        elif not str(kind.__module__).startswith("poolalgo."):
            yield from (((scope, f"{path}.{key}"), value) for key, value in _attributes(x))
            yield (0, kind.__name__), kind

    def _read_by(self, fn: types.FunctionType) -> Iterator[tuple[Name, Any]]:
        for key, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield (id(cell), key), cell.cell_contents
        if _is_users(fn.__globals__.get("__name__")):
            self._names.update(names := _names_in(fn.__code__))
            yield from (((id(fn.__globals__), key), fn.__globals__.get(key)) for key in names)
            parameters = fn.__code__.co_varnames[: fn.__code__.co_argcount]
            defaults = zip(parameters[::-1], (fn.__defaults__ or ())[::-1], strict=False)
            yield from (((id(fn), key), value) for key, value in defaults)


def roots_of(fn: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The function and its arguments, by the names of its parameters where those can be told."""
    code = fn.__code__ if type(fn) is types.FunctionType else None
    names = code.co_varnames[: code.co_argcount] if code else ()
    return {"<function>": fn} | {names[i] if i < len(names) else f"args[{i}]": x for i, x in enumerate(args)}


def _is_users(module: Any) -> bool:
    """Installed packages' globals and classes would lead to nearly every object of the process."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return str(module).partition(".")[0] not in _LIBRARIES and "-packages" not in str(file)


def _shown(key: Any) -> str:
    return repr(key) if type(key) in _PLAIN else f"<{type(key).__name__} at {id(key):#x}>"


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *itertools.chain(*map(_names_in, inner))]


def _attributes(x: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(Exception):  # It has none, or is a proxy with nothing behind it.
        yield from list(object.__getattribute__(x, "__dict__").items())
    for owner in (owner for owner in type(x).__mro__ if "__slots__" in vars(owner)):
        for key, slot in vars(owner).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield key, slot.__get__(x)
