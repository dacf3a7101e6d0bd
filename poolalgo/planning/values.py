"""Stand-ins for the values that are known only at call time: addresses, and whatever depends on a length.

Planners compute with a `Size` as with an int. Each operation is noted, and so is the outcome of each comparison. That
gives a function which redoes the arithmetic for other lengths, or says that a comparison would go the other way. So a
plan serves just those lengths for which its planner would take the same path.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from poolalgo.backends.declarations import Argument, pointer
from poolalgo.backends.interface import Values


class Ref(NamedTuple):
    """A word that each call supplies, nearly always an address: the value in `slot`, plus `offset`."""

    slot: int
    offset: int = 0

    def plus(self, offset: int) -> "Ref":
        return Ref(self.slot, self.offset + offset)

    @property
    def argument(self) -> Argument:
        return pointer(self)

    def __hash__(self) -> int:
        return self.slot  # The offset may be a Size.


def value_of(x: Any, values: Values) -> Any:
    """What an int, a Size or a Ref comes to in one call."""
    if type(x) is Ref:
        return values[x.slot] + value_of(x.offset, values)
    return values[x.slot] if type(x) is Size else x


def spelled(x: Any) -> int | str:
    """The same as Python text for a Recipe; an int stays one."""
    if type(x) is Ref:
        return f"values[{x.slot}] + {spelled(x.offset)}".removesuffix(" + 0")
    return f"values[{x.slot}]" if type(x) is Size else x


class Sizes:
    """The arithmetic of one plan. Its results go at the end of a call's values, so their slots count down from -1."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._sizes: dict[str, Size] = {}
        self._lines: dict[str, None] | None = {}
        self.lengths: list[Any] = [self.derive(f"lengths[{index}]", n) for index, n in enumerate(lengths)]

    def derive(self, expression: str, value: int) -> "Size":
        if expression not in self._sizes:
            size = self._sizes[expression] = Size(self, -1 - len(self._sizes), value)
            self.note(f"{size.name} = {expression}")
        return self._sizes[expression]

    def note(self, line: str) -> None:
        assert self._lines is not None, "a host version used a Size: take it from the operands' shapes"
        self._lines[line] = None

    def slot_of(self, x: Any) -> int:
        """Of an int, a Size, or a shape with those in it."""
        if type(x) is tuple:
            return self.derive(f"({''.join(f'{_name_and_value(extent)[0]}, ' for extent in x)})", 0).slot
        return x.slot if type(x) is Size else self.derive(str(x), x).slot

    def compile(self) -> Callable[[tuple[int, ...]], tuple[int, ...] | None]:
        """The function from a call's lengths to all its sizes, or to None if this plan does not serve them."""
        names = "".join(f"{size.name}, " for size in reversed(self._sizes.values()))
        namespace: dict[str, Any] = {}
        exec("\n    ".join(["def sizes(lengths):", *(self._lines or ()), f"return ({names})"]), namespace)
        self._lines, self._sizes = None, {}
        return namespace.pop("sizes")


def _arithmetic(symbol: str, function: Any, neutral: int | None = None, flipped: bool = False) -> Any:
    def apply(size: "Size", other: Any) -> Any:
        if type(other) is not Size and other == neutral:
            return size
        (a, x), (b, y) = map(_name_and_value, (other, size) if flipped else (size, other))
        return size.sizes.derive(f"{a} {symbol} {b}", function(x, y))

    return apply


def _comparison(symbol: str, function: Any) -> Any:
    def compare(size: "Size", other: Any) -> Any:
        if not isinstance(other, int | Size):
            return NotImplemented
        name, value = _name_and_value(other)
        holds = function(size.value, value)
        if other is not size:
            size.sizes.note(f"if {'not ' * holds}{size.name} {symbol} {name}: return None")
        return holds

    return compare


def _name_and_value(x: Any) -> tuple[str, int]:
    return (x.name, x.value) if type(x) is Size else (str(operator.index(x)), x)


class Size:
    """An int that depends on the call's lengths. Using it as a plain one ties the plan to its present value."""

    __slots__ = ("name", "sizes", "slot", "value")

    def __init__(self, sizes: Sizes, slot: int, value: int) -> None:
        self.sizes, self.slot, self.value, self.name = sizes, slot, value, f"s{-slot}"

    __add__ = __radd__ = _arithmetic("+", operator.add, 0)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul, 1)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0), _arithmetic("-", operator.sub, flipped=True)
    __floordiv__ = _arithmetic("//", operator.floordiv, 1)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, flipped=True)
    __and__ = _arithmetic("&", operator.and_)
    __mod__ = _arithmetic("%", operator.mod)
    __lshift__, __rshift__ = _arithmetic("<<", operator.lshift, 0), _arithmetic(">>", operator.rshift, 0)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)

    def __neg__(self) -> "Size":
        return self.sizes.derive(f"-{self.name}", -self.value)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.sizes.note(f"if {self.name} != {self.value}: return None")
        return self.value

    def __repr__(self) -> str:
        return str(int(self))

    def bit_length(self) -> int:
        return int(self.sizes.derive(f"{self.name}.bit_length()", self.value.bit_length()))

    @property
    def argument(self) -> Argument:
        return Argument("i64", (self,))
