"""Writes instructions as a C++ functor: one call into kernels/ufuncs.cuh for each."""

import hashlib
from collections.abc import Sequence

from poolalgo.backends.dtypes import c_name, is_number
from poolalgo.expressions.instructions import Instruction

# These cannot deduce their result type from their operands.
_TYPED = frozenset({"cast", "view"})


def functor(
    instructions: Sequence[Instruction], code: dict[int, Instruction], results: tuple[int, ...]
) -> tuple[str, str]:
    """The struct's name and definition. Its layout comes from all of `instructions`, its body from `code`."""
    columns = [entry for entry in instructions if entry.op == "column" and is_number(entry.dtype)]
    words = sum(entry.op in ("scalar", "array") for entry in instructions)
    lines = [
        f"  u64 words[{max(1, words)}];",
        f"  using result_type = {_row([instructions[slot] for slot in results])};",
        f"  POOLALGO_DEVICE result_type operator()(const {_row(columns)}& in) const {{",
        *(f"    const {c_name(entry.dtype)} v{slot} = {_call(entry, columns)};" for slot, entry in code.items()),
        f"    return {{{_variables(results)}}};",
        "  }",
    ]
    body = "\n".join(lines)
    name = f"traced_{hashlib.sha256(body.encode()).hexdigest()[:20]}"
    return name, f"struct {name} {{\n{body}\n}};\n"


def _call(entry: Instruction, columns: list[Instruction]) -> str:
    if entry.op == "column":
        return f"get<{sum(column.source < entry.source for column in columns)}>(in)"
    if entry.op in ("scalar", "array"):
        return f"ufunc::{entry.op}<{c_name(entry.dtype)}>(words[{entry.source}])"
    result_type = f"<{c_name(entry.dtype)}>" if entry.op in _TYPED else ""
    return f"ufunc::{entry.op}{result_type}({_variables(entry.operands)})"


def _row(entries: list[Instruction]) -> str:
    return f"row<{', '.join(c_name(entry.dtype) for entry in entries)}>"


def _variables(slots: tuple[int, ...]) -> str:
    return ", ".join(f"v{slot}" for slot in slots)
