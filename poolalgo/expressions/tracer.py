"""Calls a function on stand-ins, and finds the Program for what it did."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from poolalgo.backends.dtypes import to_word
from poolalgo.errors import ArgumentError, ArgumentTypeError
from poolalgo.expressions.program import Program
from poolalgo.expressions.steps import Parameters, require_number, root
from poolalgo.expressions.values import ENDED, ESCAPED, SUPPORTED, Recording, Value


def trace(fn: Callable[..., Any], parameters: Parameters, name: str) -> tuple[Program, list[Any]]:
    """`fn` as a Program, and its run-time arguments: the bits of each scalar, and each 0-d array itself.

    `parameters` has a dtype, or a tuple of dtypes, for each positional argument. `name` starts error messages.
    """
    recording = Recording(root(parameters))
    inputs: list[Any] = []
    slot = 0
    for parameter in parameters:
        if isinstance(parameter, tuple):
            inputs.append(tuple([Value(recording, at, dtype) for at, dtype in enumerate(parameter, slot)]))
            slot += len(parameter)
        else:
            inputs.append(Value(recording, slot, parameter))
            slot += 1
    try:
        return _finish(recording, fn(*inputs)), recording.arguments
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
        recording.step = ENDED


def _finish(recording: Recording, returned: Any) -> Program:
    is_tuple = isinstance(returned, tuple)
    values = [_result(recording, item) for item in returned] if is_tuple else [_result(recording, returned)]
    by_value = _unwrap_scalars(recording) if recording.maybe_scalars else ()
    key = (tuple([value._slot for value in values]), is_tuple, by_value)
    program = recording.step.programs.get(key)
    if program is None:
        if not values:
            raise ArgumentTypeError("the function returned an empty tuple; return at least one value")
        for value in values:
            require_number(value.dtype, "a returned column")
        program = recording.step.programs[key] = recording.step.program(*key)
    return program


def _result(recording: Recording, item: Any) -> Value:
    if type(item) is Value:
        if item._recording is not recording:
            raise ArgumentTypeError(ESCAPED)
        return item
    if item is None or isinstance(item, tuple | list):
        what = "None" if item is None else "a list" if isinstance(item, list) else "a tuple inside a tuple"
        raise ArgumentTypeError(
            f"the function returned {what}; return a value or a flat tuple of values, as in `return x + 1, x > 0`"
        )
    return recording.apply("result", (item,))


def _unwrap_scalars(recording: Recording) -> tuple[int, ...]:
    """Undoes NumPy's wrapping of the scalar in `numpy.float32(1) < x`, and says at which positions.

    It reaches us as a 0-d array in host memory, which a GPU cannot read. Nobody else holds such an array, so it dies
    when we let go of it; the user's own array lives on, and stays an argument.
    """
    arguments = recording.arguments
    unwrapped = []
    for position in recording.maybe_scalars:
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
