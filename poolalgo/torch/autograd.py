"""Giving an operator its backward formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from poolalgo.torch.operators import Arguments, assembled, operators
from poolalgo.torch.packing import Packer, tensors_in, unpack
from poolalgo.torch.tables import Table


class Gradient:
    """`sources` has, for each part of the result, the argument that its gradient goes to.

    `notes(result, **arguments)` runs with the call, and notes for each part where its items came from.
    `pull(note, gradient, shape)` takes the gradient of one column back to the column, of that shape, that fed it.
    """

    def __init__(
        self, name: str, sources: Sequence[str | None], notes: Callable[..., Any], pull: Callable[..., Any]
    ) -> None:
        self.sources, self._notes, self._pull = sources, notes, pull
        self._operator = operator = operators[name]
        operator.gradient = self
        operator.returning.register_autograd(self._backward_of_operator, setup_context=self._save_for_operator)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.apply = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    # An eager call, which this way takes half the time

    def _forward(self, ctx: Any, arguments: Arguments, parts: list[Table], *tensors: Any) -> tuple[Any, ...]:
        output = self._operator.compute(arguments, parts, tensors[0].device)
        self._save(ctx, arguments, parts, tensors, output)
        return tuple(output)

    def _backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, *self._pull_all(ctx, gradients)

    # Through the dispatcher

    def _save_for_operator(self, ctx: Any, inputs: Any, output: list[Any]) -> None:
        tensors, ints, floats, form = inputs
        arguments = unpack(form, tensors, (), ints, floats)
        self._save(ctx, arguments, self._operator.parts(arguments), tensors, output)

    def _backward_of_operator(self, ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
        numbers = [[] if isinstance(x, list) else None for x in ctx.needs_input_grad[1:]]  # type: ignore[var-annotated]
        return self._pull_all(ctx, gradients), *numbers  # To autograd, an empty list of those is one of tensors.

    # Both

    def _save(self, ctx: Any, arguments: Arguments, parts: list[Table], tensors: Any, output: list[Any]) -> None:
        result = assembled(parts, output)
        ctx.shapes, ctx.flows = [tuple(x.shape) for x in tensors], []  # A flow is a part, an output and an input.
        for part, (name, made) in enumerate(zip(self.sources, result if len(parts) > 1 else [result], strict=True)):
            for source, column in zip(_columns(arguments.get(name or ""), made), tensors_in(made), strict=False):
                if source is not None and source.requires_grad:
                    ctx.flows.append((part, _place(column, output), _place(source, tensors)))
        ctx.mark_non_differentiable(*[x for at, x in enumerate(output) if all(at != flow[1] for flow in ctx.flows)])
        ctx.set_materialize_grads(False)
        packer = Packer()
        ctx.form, ctx.ints = packer.pack(tuple(self._notes(result, **arguments)) if ctx.flows else ()), packer.ints
        ctx.save_for_backward(*packer.tensors)

    def _pull_all(self, ctx: Any, gradients: Sequence[Any]) -> list[Any]:
        notes = unpack(ctx.form, ctx.saved_tensors, (), ctx.ints, ())
        found: list[Any] = [None] * len(ctx.shapes)
        for part, made, source in ctx.flows:
            if gradients[made] is not None:
                share = self._pull(notes[part], gradients[made], shape := ctx.shapes[source])
                share = with_rows(share, shape[0]) if shape else share
                found[source] = share if found[source] is None else found[source] + share
        return found


def with_rows(x: Any, rows: Any) -> Any:
    """Beside a Vector, a call reads only some of a longer tensor."""
    return x if x.shape[0] == rows else torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1) + [0, rows - x.shape[0]])


def _columns(x: Any, made: Any) -> list[Any]:
    """One for each column of `made`: a scatter's values may be numbers, or one scalar for all."""
    if isinstance(x, tuple):
        return [next(iter(tensors_in(item)), None) for item in x]
    return columns * len(tensors_in(made)) if len(columns := tensors_in(x)) == 1 else columns


def _place(tensor: Any, tensors: Sequence[Any]) -> int:
    return next(at for at, x in enumerate(tensors) if x is tensor)
