"""A kernel's parameter types, as the compiler sees them. detail/signature.cuh writes what this reads."""

import re
from typing import NamedTuple

from poolalgo.backends.compiler import Source, compile_all
from poolalgo.errors import CompileError

VALUE, POINTER, VECTOR, TUPLE = "=*VT"
OTHER = "o"

_PARAMETERS = re.compile(rb"poolalgo parameters\{([^{}\0]*)\}")
_ITEM = re.compile(r"(c?)(\w)(\d+):(\d+):(\d+),")


class Item(NamedTuple):
    """A C++ type: a number of one of NumPy's kinds, or OTHER."""

    kind: str
    size: int
    alignment: int
    is_const: bool
    component: int = 0  # The size of its member `x`, if it has one.

    def __str__(self) -> str:
        if self.kind == OTHER:
            return f"{self.size}-byte struct" if self.size else "void"
        return "bool" if self.kind == "b" else f"{ {'i': 'int', 'u': 'uint', 'f': 'float'}[self.kind] }{8 * self.size}"


class Parameter(NamedTuple):
    form: str
    items: tuple[Item, ...]  # The value's type, or what the pointers point to.
    size: int


def described(text: str, name: str) -> Source:
    """The user's source, on its own line numbers, with the description of one kernel's parameters after it."""
    lines = [
        "#include <poolalgo/detail/signature.cuh>",  # First, so that the user's macros cannot touch it.
        "#line 1",
        text,
        "",
        '#line 1 "name"',
        f"using poolalgo_kernel = decltype({name});",
        "__device__ auto poolalgo_parameters = poolalgo::detail::signature::of<poolalgo_kernel>();",
    ]
    return Source("\n".join(lines), name, users=True)


def parameters_of(source: Source, architecture: int) -> list[Parameter]:
    """Compile a `described` source, and read the description from its cubin."""
    (cubin,) = compile_all([source], architecture)
    found = _PARAMETERS.search(cubin.image)
    if found is None:
        raise CompileError(f"kernel {source.name!r} compiled, but its cubin does not describe its parameters")
    parameters = []
    for text in found[1].decode().split(";")[:-1]:
        items = [Item(kind, int(n), int(step), bool(c), int(x)) for c, kind, n, step, x in _ITEM.findall(text)]
        form, size = text[0], int(text.rpartition(",")[2])
        if form == TUPLE and size != 8 * len(items):  # Some other template of pointers.
            form, items = VALUE, [Item(OTHER, size, 1, False)]
        parameters.append(Parameter(form, tuple(items), size))
    return parameters
