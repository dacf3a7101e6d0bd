"""Calls a function on stand-ins, and finds the Program for what it did."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from poolalgo.backends.dtypes import to_word
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions.program import Program
from poolalgo.expressions.steps import Parameters, require_number, root
from poolalgo.expressions.values import ENDED, ESCAPED, SUPPORTED, Tracer, Value, current


def trace(fn: Callable[..., Any], parameters: Parameters, name: str) -> tuple[Program, list[Any]]:
    """`fn` as a Program, and its run-time arguments: the bits of each scalar, each 0-d array, `Lookup` and `Draw`.

    `parameters` has a dtype, or a tuple of dtypes, for each positional argument. `name` starts error messages.
    """
    tracer = Tracer(root(parameters))
    inputs: list[Any] = []
    slot = 0
    for parameter in parameters:
        if isinstance(parameter, tuple):
            inputs.append(tuple([Value(tracer, at, dtype) for at, dtype in enumerate(parameter, slot)]))
            slot += len(parameter)
        else:
            inputs.append(Value(tracer, slot, parameter))
            slot += 1
    outer = current.tracer
    try:
        current.tracer = tracer
        program, arguments = _finish(tracer, fn(*inputs)), tracer.arguments
        return program, arguments if len(program.used) == len(arguments) else [arguments[at] for at in program.used]
    except (ArgumentError, ArgumentTypeError) as error:
        error.args = (f"{name}: {error}",)
        raise
    except TypeError as error:
        raise ArgumentTypeError(f"{name}: {_explain(fn, len(inputs), error)}") from error
    except AttributeError as error:
        if type(error.obj) is not Value:
            raise
        raise ArgumentTypeError(f"{name}: a traced value has no .{error.name}; {SUPPORTED}") from error
    finally:
        tracer.step, tracer.tables, current.tracer = ENDED, {}, outer


def _finish(tracer: Tracer, returned: Any) -> Program:
    is_tuple = isinstance(returned, tuple)
    values = [_result(tracer, item) for item in returned] if is_tuple else [_result(tracer, returned)]
    by_value = _unwrap_scalars(tracer) if tracer.maybe_scalars else ()
    key = (tuple([value._slot for value in values]), is_tuple, by_value)
    program = tracer.step.programs.get(key)
    if program is None:
        if not values:
            raise ArgumentTypeError("the function returned an empty tuple; return at least one value")
        for value in values:
            require_number(value.dtype, "a returned column")
            tracer.check_in_scope(value)
        program = tracer.step.programs[key] = tracer.step.program(*key)
    return program


def _result(tracer: Tracer, item: Any) -> Value:
    if type(item) is Value:
        if item._tracer is not tracer:
            raise ArgumentTypeError(ESCAPED)
        return item
    if item is None or isinstance(item, tuple | list):
        what = "None" if item is None else "a list" if isinstance(item, list) else "a tuple inside a tuple"
        raise ArgumentTypeError(
            f"the function returned {what}; return a value or a flat tuple of values, as in `return x + 1, x > 0`"
        )
    return tracer.convert(item)


def _unwrap_scalars(tracer: Tracer) -> tuple[int, ...]:
    """Undoes NumPy's wrapping of the scalar in `numpy.float32(1) < x`, and says at which positions.

    It reaches us as a 0-d array in host memory, which a GPU cannot read. Nobody else holds such an array, so it dies
    when we let go of it; the user's own array lives on, and stays an argument.
    """
    arguments = tracer.arguments
    unwrapped = []
    for position in tracer.maybe_scalars:
        reference = weakref.ref(arguments[position])
        arguments[position] = to_word(arguments[position][()])
        array = reference()
        if array is None:
            unwrapped.append(position)
        else:
            arguments[position] = array
    return tuple(unwrapped)


def _explain(fn: Any, count: int, error: TypeError) -> str:
    if not callable(fn):
        return f"expected a function, as in lambda x: x > 0, and got a {type(fn).__name__}"
    try:
        inspect.signature(fn).bind(*range(count))
    except TypeError:
        form = ", ".join(f"x{index}" for index in range(count))
        return f"the function is called with {count} argument{'s' * (count != 1)}; write it as lambda {form}: ..."
    except ValueError:
        pass  # Some built-in functions have no signature.
    return f"the function cannot be traced ({error}); {SUPPORTED}"
