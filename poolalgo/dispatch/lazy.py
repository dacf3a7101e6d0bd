"""Arguments that are not in memory as they stand: a `mapped`, and an array that only a record still knows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from poolalgo.backends.dtypes import DType
from poolalgo.errors import ArgumentTypeError
from poolalgo.expressions import Program
from poolalgo.expressions.operands import Draw, Lookup
from poolalgo.walks import reachable


@dataclasses.dataclass(frozen=True, eq=False)
class Application:
    """A traced function with its run-time arguments, and the columns that it is applied to."""

    program: Program
    arguments: Sequence[Any]
    columns: Sequence[Any]
    site: int
    ndim: int

    def with_inner(self) -> list["Application"]:
        """Itself, and those of the `mapped`s among its columns and arguments, at any depth."""
        return reachable([self], lambda each: [x._application for x in each.inputs if isinstance(x, Mapped)])

    @property
    def inputs(self) -> list[Any]:
        """Each column, and each argument that is not a number."""
        columns = [x for column in self.columns for x in (column if isinstance(column, tuple) else (column,))]
        return columns + [x[0] if isinstance(x, Lookup | Draw) else x for x in self.arguments if type(x) is not int]


class Mapped:
    """Some results of an application. Made by `mapped`."""

    __slots__ = ("_application", "_indices", "_is_tuple")

    def __init__(self, application: Application, indices: Sequence[int], is_tuple: bool) -> None:
        self._application, self._indices, self._is_tuple = application, indices, is_tuple

    @property
    def dtype(self) -> Any:
        """That of its items, or a tuple of them."""
        dtypes = tuple(self._application.program.dtypes[index] for index in self._indices)
        return dtypes if self._is_tuple else dtypes[0]

    @property
    def ndim(self) -> int:
        return self._application.ndim

    def __iter__(self) -> Iterator["Mapped"]:
        if not self._is_tuple:
            self._refuse()
        return iter([type(self)(self._application, (index,), False) for index in self._indices])

    def __getitem__(self, column: int) -> "Mapped":
        if not self._is_tuple or not isinstance(column, int):
            self._refuse()
        return type(self)(self._application, (self._indices[column],), False)

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise ArgumentTypeError(
            "a mapped has no memory, and only poolalgo's calls compute it: pass it to one, or store it with copy"
        )

    __len__ = __bool__ = __array__ = __dlpack__ = __dlpack_device__ = __reduce__ = _refuse

    def __repr__(self) -> str:
        return f"<mapped {self.dtype}>"


class Described:
    """One column as a Call takes it in: its leaf, its addresses and, unless it is 0-d, its length."""

    def __init__(self, leaf: Any, addresses: Sequence[int], lengths: tuple[int, ...]) -> None:
        self.leaf, self.addresses, self.lengths = leaf, addresses, lengths
        self.dtype: DType = leaf[0]
        self.ndim = len(leaf[2])
