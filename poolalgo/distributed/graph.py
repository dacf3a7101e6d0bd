"""Writing one call's tasks."""

import collections
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from poolalgo.distributed import chunks

Ref = Any  # A TaskRef: what a task will return.

TREE_FAN_IN = 8


class TaskGraph:
    """`columns` are Dask arrays with as many blocks each; `options` are whatever else the results depend on."""

    def __init__(self, name: str, columns: Sequence[Any], *options: Any) -> None:
        self._name, self._columns = name, columns
        self._token = tokenize(name, *columns, *options)
        self._row_bytes = sum(x.itemsize * (x.shape[1] if x.ndim == 2 else 1) for x in columns)
        if not self._row_bytes > 0:  # Rows of unknown width, or of none.
            self._row_bytes = columns[0].itemsize
        self._tasks: dict[Any, Any] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def _label(self, step: str) -> str:
        """Dask groups tasks, for its estimates and its dashboard, by the words before the token."""
        return f"{self._name}-{step}-{self._token}".replace("_", "-")

    def blocks(self) -> list[Any]:
        """The input chunks, as arguments for `add`."""
        places = zip(*(flatten(column.__dask_keys__()) for column in self._columns), strict=True)
        return [Task(None, chunks.checked, *map(TaskRef, keys)) for keys in places]

    def add(self, step: Callable[..., Any], *args: Any) -> Ref:
        label = self._label(step.__name__.strip("_"))
        key = label, self._counts[label]
        self._counts[label] += 1
        self._tasks[key] = Task(key, chunks.run, self._name, self._row_bytes, step, *args)
        return TaskRef(key)

    def fold(self, step: Callable[..., Any], parts: Sequence[Ref], *args: Any) -> Ref:
        """Combine neighbours with `step(*args, *parts)` until one is left."""
        while len(parts) > 1:
            parts = [self.add(step, *args, *parts[at : at + TREE_FAN_IN]) for at in range(0, len(parts), TREE_FAN_IN)]
        return parts[0]

    def arrays(
        self, parts: Sequence[Ref], forms: Sequence[tuple[Any, tuple[int, ...]]], rows: float = math.nan
    ) -> list[Any]:
        """A Dask array for each (dtype, row shape) in `forms`, of that column of each part. A part has `rows` rows."""
        shared = self._label("steps")
        base = HighLevelGraph.from_collections(shared, self._tasks, dependencies=self._columns)
        results = []
        for index, (dtype, row_shape) in enumerate(forms):
            name = self._label(f"column{index}")
            keys = [(name, at, *(0 for _ in row_shape)) for at in range(len(parts))]
            layer = {key: Task(key, operator.getitem, part, index) for key, part in zip(keys, parts, strict=True)}
            graph = HighLevelGraph({**base.layers, name: layer}, {**base.dependencies, name: {shared}})
            sizes = (rows,) * len(parts), *((width,) for width in row_shape)
            meta = da.utils.meta_from_array(self._columns[0], ndim=len(sizes), dtype=dtype)
            results.append(da.Array(graph, name, sizes, meta=meta))
        return results


def forms_of(columns: Sequence[Any]) -> list[tuple[Any, tuple[int, ...]]]:
    return [(column.dtype, column.shape[1:]) for column in columns]
