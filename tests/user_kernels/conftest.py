"""Without a GPU, kernels are still compiled and their launches planned, so every refusal is tested there too."""

import pytest

from poolalgo.backends.compiler import compile_all
from poolalgo.backends.interface import KernelLimits, Launch
from poolalgo.user_kernels import compiled
from poolalgo.user_kernels.signature import parameters_of
from tests.support import on_gpu


def pretended_limits(source):
    """In the driver's place."""
    compile_all([source], 90)
    return KernelLimits(90, 1024, 100_000, lambda index: parameters_of(source, 90)[index].size)


@pytest.fixture
def compiler(pool, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    if not on_gpu():
        monkeypatch.setattr(pool._core.backend, "kernel_limits", pretended_limits)
    yield
    compiled.compiled_for.cache_clear()


@pytest.fixture
def launch_of(compiler, pool, monkeypatch):
    """Takes a Kernel or its `over`, and arguments. Gives the launch that it would queue, with plain numbers in it."""

    def launch_of(call, *args, **options):
        found = []

        def load(recipe, may_wait):
            ((source, *lists, _),) = recipe.launches

            def fill(x, values):
                return [fill(item, values) for item in x] if isinstance(x, list) else eval(str(x), {"values": values})

            return lambda values: (source, *fill(lists, values))

        with monkeypatch.context() as patch:
            patch.setattr(pool._core, "plans", type(pool._core.plans)())
            patch.setattr(pool._core.backend, "load", load)
            patch.setattr(pool._core.backend, "launch", lambda work, stream: found.append(Launch(*work)))
            call(*args, **options)
        (launch,) = found
        return launch

    return launch_of
