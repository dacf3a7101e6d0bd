"""Remembers the traces of functions that can only do again what they did before, such as `lambda x: x * dt < 1`."""

import dis
import operator
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from poolalgo.expressions import host_random, tracer
from poolalgo.expressions.operands import SCALAR_TYPES
from poolalgo.expressions.program import Program
from poolalgo.expressions.promotion import UFUNCS
from poolalgo.expressions.steps import Parameters, count, root, roots

_CONSTANT_TYPES = SCALAR_TYPES | {str, type(None)}
_ATTRIBUTES = {*UFUNCS, "abs", "astype", "clip", "dtype", "inf", "nan", "pi", "view", "where"} | {
    kind.__name__ for kind in SCALAR_TYPES
}
_UNDEFINED = object()

Traced = tuple[Program, list[Any]]


class _Memo:
    """The last trace of some code on columns of some dtypes, with all that it read from outside itself."""

    __slots__ = ("code", "globals", "last")

    def __init__(self, code: CodeType) -> None:
        self.code = code  # So that nothing else gets its id.
        self.globals = _globals_read(code)
        self.last: tuple[list[Any], Traced] | None = None
        count()


def trace(fn: Callable[..., Any], parameters: Parameters, name: str) -> Traced:
    """What `tracer.trace` gives. The list of arguments is shared, and must not be changed."""
    if type(fn) is not FunctionType and not (type(fn) is MethodType and type(fn.__func__) is FunctionType):
        return tracer.trace(fn, parameters, name)
    memos = (roots.get(parameters) or root(parameters)).memos
    if (memo := memos.get(id(fn.__code__))) is None:
        with host_random.watching(fn, name):
            traced = _trace_with(memo := _Memo(fn.__code__), fn, parameters, name)
        memos[id(fn.__code__)] = memo
        return traced
    return _trace_with(memo, fn, parameters, name)


def _trace_with(memo: _Memo, fn: Any, parameters: Parameters, name: str) -> Traced:
    if memo.globals is None or type(fn) is MethodType or fn.__kwdefaults__:
        return tracer.trace(fn, parameters, name)
    read = _read_by(fn, memo.globals) if memo.globals or fn.__closure__ or fn.__defaults__ else []
    last = memo.last
    # By identity, since 1 == 1.0 and 0.0 == -0.0.
    if last and len(last[0]) == len(read) and (not read or all(map(operator.is_, last[0], read))):
        return last[1]
    traced = tracer.trace(fn, parameters, name)
    is_constant = all(type(x) in _CONSTANT_TYPES or x is np for x in read)
    if is_constant and all(map(operator.is_, read, _read_by(fn, memo.globals))):  # Another thread may have written.
        memo.last = read, traced
    return traced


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


def _read_by(fn: FunctionType, names: list[str]) -> list[Any]:
    found = [*(fn.__defaults__ or ())]
    for name in names:
        found.append(fn.__globals__.get(name, _UNDEFINED))
    try:
        for cell in fn.__closure__ or ():
            found.append(cell.cell_contents)
    except ValueError:  # A variable that has no value yet.
        return [_UNDEFINED]
    return found
