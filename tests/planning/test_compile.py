"""Every kernel compiles for each generation of GPU. The host back end plans the same launches, so no GPU is needed."""

import re

import pytest

import poolalgo as pa
from poolalgo.backends import devices
from poolalgo.backends.cuda import compiler
from poolalgo.backends.cuda.graphs import LOOP_SOURCES
from tests.algorithms.shared import every_case
from tests.support import on_device

TABLE = every_case()

ARCHITECTURES = (80, 90, 100)


def calls_outside_the_table():
    large = 1 << 22
    pa.prepare(pa.sort_by_key, pa.empty(large, "u8"), pa.empty(large, "u4"))
    pa.prepare(pa.sort, pa.empty(9, "u4"), segments=pa.empty(2, "i8"), bits=3)
    pa.prepare(pa.copy, pa.empty(9, "i4")[::2], out=pa.empty(5, "f2"))
    pa.prepare(pa.Vector(9, "f4").extend, pa.Vector(9, "f4"))
    pa.prepare(pa.transform, lambda a, b, c: a + b + c, *(pa.Vector(9, "f4") for _ in range(3)))
    pa.prepare(pa.merge, pa.empty(8 * large, "i4"), pa.empty(large, "i4"))
    pa.prepare(pa.sort, pa.Vector.wrap(pa.empty((3, 3), "f4"), pa.zeros((), "i8")))
    pa.prepare(pa.scatter, 1, pa.empty(9, "i8"), out=pa.empty(9, "f4"))
    pa.prepare(pa.top_k, pa.empty(large, "f4"), 2000)
    pa.prepare(pa.full, 9, 1.5)
    pa.prepare(pa.arange, 9)


@pytest.fixture(scope="module")
def variants():
    """The sources of each kernel function, over the table's dtypes and sizes."""
    found, backend = {}, devices.backend_for("cpu")

    def note(sources):
        for source in sources:
            found.setdefault(source.name, {})[source] = None

    with pytest.MonkeyPatch.context() as patch, pa.configure(device="cpu"):
        patch.setattr(backend, "load", note)
        patch.setattr(backend, "launch", lambda work, lane: None)
        for case in TABLE.values():
            sizes = [case.usual_size, *(size + 1 for size in case.thresholds)]
            for n, dtype in [*((n, None) for n in sizes), *((40, dtype) for dtype in case.dtypes)]:
                case.call(*on_device(case.arguments(n, dtype)))
        calls_outside_the_table()
    return {name: list(sources) for name, sources in found.items()}


def test_the_calls_above_reach_every_kernel(variants):
    """A kernel's function is one that a planner names after its header, or that no other function calls."""
    python = "".join(path.read_text() for path in compiler.INCLUDE.parent.rglob("*.py"))
    headers = [path.read_text() for path in (compiler.INCLUDE / "poolalgo" / "kernels").rglob("*.cuh")]
    code = re.sub("//.*", "", "".join(headers))
    functions = set(re.findall(r"^POOLALGO_DEVICE void (\w+)\(", code, re.MULTILINE))
    named = functions & set(re.findall(r'\.cuh",\s*"(\w+)"', python))
    uncalled = {name for name in functions if len(re.findall(rf"\b{name}[<(]", code)) == 1}
    assert len(named) > 20 and len(uncalled) > 20
    assert {f"poolalgo_{name}" for name in named | uncalled} - set(variants) == set()


@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile(variants, architecture, share):
    """Each architecture takes another variant of each kernel, which spreads the types."""
    turn = ARCHITECTURES.index(architecture)
    sources = [each[turn * (len(each) - 1) // 2] for _, each in sorted(variants.items())] + LOOP_SOURCES
    for cubin in compiler.compile_all(sources[share::4], architecture):
        assert cubin.image.startswith(b"\x7fELF")
