"""An algorithm as PyTorch's dispatcher, compiler and autograd see it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.torch import shapes
from poolalgo.torch.call import TENSORS
from poolalgo.torch.dtypes import can_have_gradient, torch_dtype
from poolalgo.torch.packing import Packer, tensors_in, unpack
from poolalgo.torch.tables import Table
from poolalgo.torch.unofficial import is_plain_eager
from poolalgo.torch.vector import Vector

Arguments = dict[str, Any]

_PARAMETERS = "Tensor[] tensors, SymInt[] ints, float[] floats, str form"
_ADDING = None, "sum", "mean"

operators: dict[str, "Operator"] = {}


class Operator:
    """`poolalgo::name` returns the result's tensors. `poolalgo::name_out` writes to `out` and to a Random."""

    writing: Any = None
    returning: Any = None
    gradient: Any = None  # An `autograd.Gradient`, if it has one.

    def __init__(self, algorithm: Callable[..., Any]) -> None:
        self.name, self.algorithm = algorithm.__name__, algorithm
        self.shape_function = getattr(shapes, self.name, None)  # None if it always has an `out`.
        parameters = [x for x in inspect.signature(algorithm).parameters.values() if x.name != "stream"]
        self._positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        self._defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        self._draws = self._positional[0] == "self" or "random" in self._positional
        self.writing = torch.library.custom_op(
            f"poolalgo::{self.name}_out",
            self._write,
            mutates_args=("written",),
            schema=f"({_PARAMETERS}, Tensor(a!)[] written) -> ()",
        )
        self.writing.register_fake(lambda *arguments: None)
        if self.shape_function and not self._draws:
            name, schema = f"poolalgo::{self.name}", f"({_PARAMETERS}) -> Tensor[]"
            self.returning = torch.library.custom_op(name, self._run, mutates_args=(), schema=schema)
            self.returning.register_fake(self._fake)
        operators[self.name] = self

    @property
    def sources(self) -> Sequence[str | None]:
        return self.gradient.sources if self.gradient else ()

    def bind(self, args: Sequence[Any], options: Arguments) -> Arguments:
        given = {name: args[at] for at, name in enumerate(self._positional[: len(args)])}
        if len(given) < len(args) or any(name in given for name in options):
            raise ArgumentTypeError(f"{self.name} takes {', '.join(self._positional)} by position, and each only once")
        arguments = {**self._defaults, **given, **options}
        if arguments.get("dtype") is not None and not isinstance(arguments["dtype"], torch.dtype):
            arguments["dtype"] = torch_dtype(arguments["dtype"])
        return arguments

    def call(self, arguments: Arguments) -> Any:
        """This is what torch.compile traces."""
        out = arguments.get("out")
        if out is None and not self._draws:
            parts = self.parts(arguments)
            self._check_gradients(arguments, [dtype for part in parts for dtype in part.dtypes], self.sources)
            if not is_dynamo_compiling() and self.gradient and is_plain_eager():
                tensors = tensors_in(tuple(arguments.values()))
                if not tensors[0].is_meta:
                    return assembled(parts, self.gradient.apply(arguments, parts, *tensors))
            packer = Packer()
            form = packer.arguments(arguments)
            return assembled(parts, self.returning(packer.tensors, packer.ints, packer.floats, form))
        out = self._completed(out, arguments)
        arguments, packer = {**arguments, "out": out}, Packer()
        self._check_gradients(arguments, [column.dtype for column in tensors_in(out)], ())
        form = packer.arguments(arguments)
        self.writing(packer.tensors, packer.ints, packer.floats, form, packer.written)
        return out

    def parts(self, arguments: Arguments) -> list[Table]:
        if self.shape_function is None:
            raise ArgumentTypeError(f"{self.name}: out is None; give the tensor or Vector to write into")
        try:
            return self.shape_function(**arguments)
        except IndexError:
            raise ArgumentError(f"{self.name}: an argument is 0-d, so it has no rows: reshape it to (1,)") from None

    def compute(self, arguments: Arguments, parts: list[Table], device: Any) -> list[Any]:
        """Into what the shape function describes, so that the two cannot disagree."""
        results = [part.allocate(device) for part in parts]
        self.algorithm(**arguments | {"out": tuple(results) if len(results) > 1 else results[0]}, stream=TENSORS)
        return flattened(results)

    def _completed(self, out: Any, arguments: Arguments) -> Any:
        """With new tensors for the parts that are None."""
        if out is not None and not (isinstance(out, tuple) and any(part is None for part in out)):
            return out
        parts, device = self.parts(arguments), tensors_in(tuple(arguments.values()))[0].device
        if out is None:
            return parts[0].allocate(device) if len(parts) == 1 else tuple([part.allocate(device) for part in parts])
        return tuple([parts[at].allocate(device) if part is None else part for at, part in enumerate(out)])

    def _check_gradients(self, arguments: Arguments, dtypes: list[Any], sources: Sequence[str | None]) -> None:
        if not (torch.is_grad_enabled() and any(can_have_gradient(dtype) for dtype in dtypes)):
            return
        for name, x in arguments.items():
            needing = [column for column in tensors_in(x) if column.requires_grad]
            if needing and name != "where":
                if name not in sources:
                    raise no_gradient(self.name, name, " with out=" if name in self.sources else "")
                if arguments.get("op") not in _ADDING:
                    raise no_gradient(self.name, name, f" with op={arguments['op']!r}")
                if any(column.dtype.is_complex or column.dtype.itemsize == 1 for column in needing):
                    raise no_gradient(self.name, name, " for its dtype")

    # What the dispatcher calls

    def _write(self, tensors: Any, ints: Any, floats: Any, form: str, written: Any) -> None:
        self.algorithm(**unpack(form, tensors, written, ints, floats), stream=TENSORS)

    def _run(self, tensors: Any, ints: Any, floats: Any, form: str) -> list[Any]:
        arguments = unpack(form, tensors, (), ints, floats)
        return self.compute(arguments, self.parts(arguments), tensors[0].device)

    def _fake(self, tensors: Any, ints: Any, floats: Any, form: str) -> list[Any]:
        parts = self.parts(unpack(form, tensors, (), ints, floats))
        return flattened([part.allocate(tensors[0].device) for part in parts])


def flattened(results: Sequence[Any]) -> list[Any]:
    """Each part's columns, and after those of a Vector its count."""
    return [x for part in results for x in tensors_in((part, part._count) if isinstance(part, Vector) else part)]


def assembled(parts: Sequence[Table], tensors: Sequence[Any]) -> Any:
    results, start = [], 0
    for part in parts:
        stop = start + len(part.dtypes) + part.is_vector
        results.append(part.assemble(tensors[start:stop]))
        start = stop
    return results[0] if len(results) == 1 else tuple(results)


def no_gradient(name: str, argument: str, condition: str = "") -> ArgumentError:
    return ArgumentError(
        f"{name}: {argument} needs a gradient, and {name} has none for it{condition}: pass its detach(), "
        "or call under torch.no_grad()"
    )
