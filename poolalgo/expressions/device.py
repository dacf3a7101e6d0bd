"""Writes instructions as a C++ functor: one call into kernels/traced.cuh for each."""

import hashlib
from collections.abc import Iterator, Sequence

from poolalgo.backends.dtypes import c_name, is_number
from poolalgo.expressions.instructions import ARGUMENT_TYPES, CHECKS, DRAWS, Instruction

# These cannot deduce their result type from their operands.
_TYPED = frozenset({"cast", "view", *DRAWS})


def functor(
    instructions: Sequence[Instruction], code: dict[int, Instruction], results: tuple[int, ...]
) -> tuple[str, str]:
    """The struct's name and definition. Its parameter comes from all of `instructions`, and the rest from `code`."""
    columns = [entry for entry in instructions if entry.op == "column" and is_number(entry.dtype)]
    members, statements = [], []
    for slot, (op, dtype, _, _) in code.items():
        if op in ARGUMENT_TYPES:
            members.append(f"{ARGUMENT_TYPES[op].format(c_name(dtype))} a{slot};")
            statements.append(f"auto v{slot} = ufunc::{op}<{c_name(dtype)}>(a{slot}{', index' * (op == 'stream')});")
    statements += _statements(code, columns)
    if any(entry.op in CHECKS for entry in code.values()):
        statements = ["ufunc::failure failed;", *statements, "failed.note(faults);"]
    parameters = f"const {_row(columns)}& in, i64 index = 0, const fault_log& faults = {{}}"
    lines = [
        f"  {' '.join(members) or 'u64 unused;'}",
        f"  using result_type = {_row([instructions[slot] for slot in results])};",
        f"  POOLALGO_DEVICE result_type operator()({parameters}) const {{",
        *(f"    {statement}" for statement in statements),
        f"    return {{{_variables(results)}}};",
        "  }",
    ]
    body = "\n".join(lines)
    name = f"traced_{hashlib.sha256(body.encode()).hexdigest()[:20]}"
    return name, f"struct {name} {{\n{body}\n}};\n"


def _statements(code: dict[int, Instruction], columns: list[Instruction]) -> Iterator[str]:
    for slot, entry in code.items():
        op, dtype, operands, _ = entry
        if op == "loop":
            yield f"for (i64 v{slot} = v{operands[0]}; v{slot} < v{operands[1]}; ++v{slot}) {{"
        elif op == "end":
            carried, following = operands[1 : 1 + len(operands) // 2], operands[1 + len(operands) // 2 :]
            yield from (f"const auto next{old} = v{new};" for old, new in zip(carried, following, strict=True))
            yield " ".join([*(f"v{old} = next{old};" for old in carried), "}"])
        elif op not in ARGUMENT_TYPES:
            yield f"{'const ' * (op != 'carried')}{c_name(dtype)} v{slot} = {_call(entry, columns)};"


def _call(entry: Instruction, columns: list[Instruction]) -> str:
    if entry.op == "column":
        return f"get<{sum(column.source < entry.source for column in columns)}>(in)"
    if entry.op in ("carried", "final"):
        return _variables(entry.operands)
    result_type = f"<{c_name(entry.dtype)}>" if entry.op in _TYPED else ""
    return f"ufunc::{entry.op}{result_type}({_variables(entry.operands)}{', failed' * (entry.op in CHECKS)})"


def _row(entries: list[Instruction]) -> str:
    return f"row<{', '.join(c_name(entry.dtype) for entry in entries)}>"


def _variables(slots: tuple[int, ...]) -> str:
    return ", ".join(f"v{slot}" for slot in slots)
