"""A Numba kernel on one device, and the planner of its launch."""

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

from poolalgo.backends.compiler import Source
from poolalgo.backends.cuda import unofficial
from poolalgo.backends.interface import Backend, Launch, Shape
from poolalgo.dispatch.pool_call import PoolCall
from poolalgo.planning.plan import Plan
from poolalgo.user_kernels.compiled import MAX_KERNELS
from poolalgo.user_kernels.numba_kernels.arguments import lower, take
from poolalgo.user_kernels.numba_kernels.program import source_for
from poolalgo.user_kernels.shapes import MAX_THREADS, block_threads, check_block


class NumbaLauncher:
    """It compiles for each list of argument types, so the limits here are upper bounds and the planner has the rest."""

    def __init__(self, kernel: Any, backend: Backend) -> None:
        self._kernel, self._backend = kernel, backend
        self._sources: dict[tuple[Any, ...], Source] = {}
        self.parameter_count = len(inspect.signature(kernel.py_func).parameters)
        bounds = unofficial.numba_options(kernel)["launch_bounds"] or MAX_THREADS[0]
        self.max_threads = bounds[0] if isinstance(bounds, tuple) else bounds

    def for_block(self, threads: int, shared: int) -> "NumbaLauncher":
        check_block(threads, shared, self.max_threads, self._backend.shared_bytes)
        return self

    def queue(self, call: PoolCall, args: Sequence[Any], shape: Shape) -> None:
        form = take(call, "args", tuple(args))
        call.numbers += shape
        call.run(self, None, form, block_threads(shape), shape[-1], parts=0)

    def __call__(self, plan: Plan, *operands: Any) -> Any:
        """Plan a launch. The call's numbers are the words of the other arguments, and then the launch's shape."""
        *memory, form, threads, shared = operands
        arguments, words = lower(plan, form, iter(memory))
        given = tuple(arguments)
        source = self._sources.get(given) or self._sources.setdefault(given, source_for(self._kernel, given))
        limits = self._backend.kernel_limits(source)
        check_block(threads, shared, limits.threads, limits.shared_bytes)
        plan.is_opaque = True
        plan.add(Launch(source, [*itertools.islice(plan.numbers, 7)], [[word] for word in words]))


launcher_for = functools.lru_cache(MAX_KERNELS)(NumbaLauncher)
