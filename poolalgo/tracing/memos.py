"""Remembers the traces of functions that can only do again what they did before, such as `lambda x: x * dt < 1`."""

import dis
import operator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from poolalgo.tracing.operands import SCALAR_TYPES
from poolalgo.tracing.promotion import UFUNCS
from poolalgo.tracing.steps import Parameters

MOST_MEMOS = 1024

_CONSTANT_TYPES = SCALAR_TYPES | {str, type(None)}
_ATTRIBUTES = {*UFUNCS, "abs", "astype", "clip", "dtype", "inf", "nan", "pi", "view", "where"} | {
    kind.__name__ for kind in SCALAR_TYPES
}
_UNDEFINED = object()


class Memo:
    """The last trace of some code on columns of some dtypes, and all that it read from outside itself."""

    __slots__ = ("_code", "_globals", "last")

    def __init__(self, code: CodeType) -> None:
        self._code = code  # So that nothing else gets its id.
        self._globals = _globals_read(code)
        self.last: tuple[list[Any], Any] | None = None

    def inputs(self, fn: FunctionType) -> list[Any] | None:
        """The objects that `fn` can read now; None if its code reaches further."""
        if self._globals is None or fn.__kwdefaults__:
            return None
        found = [*(fn.__defaults__ or ())]
        for name in self._globals:
            found.append(fn.__globals__.get(name, _UNDEFINED))
        try:
            for cell in fn.__closure__ or ():
                found.append(cell.cell_contents)
        except ValueError:  # A variable that has no value yet.
            return None
        return found

    def recall(self, inputs: list[Any]) -> Any:
        """By identity, since 1 == 1.0 and 0.0 == -0.0."""
        last = self.last
        return last[1] if last and len(last[0]) == len(inputs) and all(map(operator.is_, last[0], inputs)) else None

    def remember(self, inputs: list[Any], traced: Any) -> None:
        for x in inputs:
            if type(x) not in _CONSTANT_TYPES and x is not np:
                return
        self.last = inputs, traced


_memos: dict[tuple[int, Parameters], Memo] = {}


def memo_of(fn: FunctionType, parameters: Parameters) -> Memo:
    key = id(fn.__code__), parameters
    memo = _memos.get(key)
    if memo is None:
        if len(_memos) >= MOST_MEMOS:
            _memos.clear()
        memo = _memos[key] = Memo(fn.__code__)
    return memo


def _globals_read(code: CodeType) -> list[str] | None:
    """None if it writes outside itself, imports, makes a function, or reads an attribute that could be anything."""
    names = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names.append(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _ATTRIBUTES:
            continue
        elif step.opcode in dis.hasname or step.opname in ("STORE_DEREF", "DELETE_DEREF", "MAKE_FUNCTION"):
            return None
    return list(dict.fromkeys(names))
