"""A kernel's parameter types, as the compiler sees them. detail/signature.cuh writes what this reads."""

import re
from typing import NamedTuple

from poolalgo.backends.compiler import Source, compile_all, compiled_for, values_of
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


def described(text: str, name: str, options: tuple[str, ...]) -> Source:
    """The user's source, on its own line numbers, with the description of one kernel's parameters after it."""
    macros = _macros_of(options)
    lines = [  # Our header comes first, with the options' macros set aside, so that none of the user's can touch it.
        *(f"#undef {macro}" for macro in macros),
        "#include <poolalgo/detail/signature.cuh>",
        *(f"#define {definition}" for definition in macros.values()),
        *(f'#include "{header}"' for header in values_of("--pre-include", options)),
        "#line 1",
        text,
        "",
        '#line 1 "name"',
        f"using poolalgo_kernel = decltype({name});",
        "__device__ auto poolalgo_parameters = poolalgo::detail::signature::of<poolalgo_kernel>();",
    ]
    others = tuple(option for option in options if not option.startswith("--pre-include="))
    return Source("\n".join(lines), name, users=True, options=others)


def _macros_of(options: tuple[str, ...]) -> dict[str, str]:
    """The definition of each, by name. NVRTC ignores `#pragma push_macro`."""
    macros = {}
    for macro in values_of("--define-macro", options):
        head, has_value, value = macro.partition("=")
        macros[head.partition("(")[0]] = f"{head} {value if has_value else 1}"
    return {name: text for name, text in macros.items() if name not in values_of("--undefine-macro", options)}


def parameters_of(source: Source, architecture: int) -> list[Parameter]:
    """Compile a `described` source, and read the description from its cubin."""
    (cubin,) = compile_all([source], compiled_for(architecture))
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
