"""Compare any contender's outputs with the expected answer."""

from typing import Any

import cupy
import numpy as np

from profiling.model import Array, Call, Case
from profiling.peers import pytorch

POISON = 77


def arrays(outputs: Any, *, whole: bool = False) -> list[Array]:
    """The CuPy arrays in a nest of outputs. A Vector gives its valid part, or with `whole` all its storage."""
    if isinstance(outputs, tuple | list):
        return [array for output in outputs for array in arrays(output, whole=whole)]
    if hasattr(outputs, "trim"):  # A Vector of either kind.
        return arrays(outputs.data if whole else outputs.trim())
    if isinstance(outputs, cupy.ndarray | np.ndarray | np.generic):
        return [cupy.asarray(outputs)]
    if str(getattr(outputs, "dtype", "")) == "torch.bfloat16":  # Compared by its bits.
        outputs = outputs.view(pytorch.load().int16)
    return [cupy.from_dlpack(outputs)]


def poison(outputs: Any) -> None:
    """Overwrite outputs, so that an answer left in their memory by earlier work cannot pass."""
    for array in arrays(outputs, whole=True):
        array.fill(POISON)


def mismatch(case: Case, call: Call, outputs: Any) -> str | None:
    """What is wrong with `outputs`, if anything."""
    answer = arrays(case.canonical(*arrays(call.read(*arrays(outputs)))))
    expected = arrays(case.expected)
    if len(answer) != len(expected):
        return f"{len(answer)} outputs, not {len(expected)}"
    for number, (got, wanted) in enumerate(zip(answer, expected, strict=True)):
        if got.size != wanted.size:
            return f"output {number} has {got.size} items, not {wanted.size}"
        differs = (got.ravel() != wanted.ravel()).view("u1")
        if differs.size and differs.max():
            return f"output {number} differs at {int(differs.sum())} of {got.size}, first {int(differs.argmax())}"
    return None
