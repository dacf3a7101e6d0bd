"""Every kernel compiles for each generation of GPU. The host back end plans the same launches, so no GPU is needed."""

import re
import shutil

import pytest

import poolalgo as pa
from poolalgo.backends import compiler, devices
from poolalgo.backends.cuda.loops import LOOP_SOURCES
from poolalgo.backends.declarations import Invocation, entry_point
from poolalgo.planning.launches import fault_log
from poolalgo.planning.layouts import Counted
from poolalgo.planning.values import Ref
from poolalgo.user_kernels.pointers import row_source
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
    pa.prepare(pa.Vector(9, "f4").extend, pa.mapped(lambda x: x + 1, pa.empty(9, "f4")))
    pa.prepare(pa.Random(1).normal, size=9)
    pa.prepare(pa.Vector(9, ("f4", "i8")).append, (1.5, pa.empty((), "i4")))
    pa.require(pa.empty((), "f2"), "")
    pa.prepare(pa.searchsorted, pa.empty(9, "u8"), pa.empty(9, "i8"))
    pa.prepare(pa.histogram, pa.empty(9, "u8"), pa.empty(9, "i8"))


@pytest.fixture(scope="module")
def variants():
    """The sources of each kernel function, over the table's dtypes and sizes."""
    found, backend = {}, devices.backend_for("cpu")

    def note(sources):
        for source in sources:
            found.setdefault(source.name, {})[source] = None

    def load(recipe, may_wait):
        note(launch.source for launch in recipe.launches)
        return lambda values: None

    with pytest.MonkeyPatch.context() as patch, pa.configure(device="cpu"):
        patch.setattr(backend, "load", load)
        patch.setattr(backend, "launch", lambda work, stream: None)
        for case in TABLE.values():
            sizes = [case.usual_size, *(size + 1 for size in case.thresholds)]
            for n, dtype in [*((n, None) for n in sizes), *((40, dtype) for dtype in case.dtypes)]:
                case.call(*on_device(case.arguments(n, dtype)))
        calls_outside_the_table()
    note(LOOP_SOURCES)
    return {name: list(sources) for name, sources in found.items()}


def test_the_calls_above_reach_every_kernel(variants):
    """A kernel's function is one that a planner names after its header, or that no other function calls."""
    python = "".join(path.read_text() for path in compiler.INCLUDE.parent.rglob("*.py"))
    headers = [path.read_text() for path in (compiler.INCLUDE / "poolalgo" / "kernels").rglob("*.cuh")]
    code = re.sub("//.*", "", "".join(headers))
    functions = set(re.findall(r"^POOLALGO_DEVICE void (\w+)\(", code, re.MULTILINE)) - {"follow_previous_launch"}
    named = functions & set(re.findall(r'\.cuh",\s*"(\w+)"', python))
    uncalled = {name for name in functions if len(re.findall(rf"\b{name}[<(]", code)) == 1}
    assert len(named) > 20 and len(uncalled) > 20
    assert {f"poolalgo_{name}" for name in named | uncalled} - set(variants) == set()


@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile(variants, architecture, share):
    """Each architecture takes another variant of each kernel, which spreads the types."""
    turn = ARCHITECTURES.index(architecture)
    sources = [each[turn * (len(each) - 1) // 2] for _, each in sorted(variants.items())]
    for cubin in compiler.compile_all(sources[share::4], architecture):
        assert cubin.image.startswith(b"\x7fELF")


def vector_checks():
    """The user's kernels carry no checks, so those of a poolalgo::vector are compiled here."""
    checks = row_source(Counted(Ref(0), Ref(1), 0, 1, True), 0, fault_log(0, 0, 0, 0)).checks
    headers = "#include <poolalgo/vector.cuh>\n#include <poolalgo/kernels/common.cuh>\n"
    return compiler.Source(f"{headers}using namespace poolalgo::detail; __global__ void k() {{{''.join(checks)}}}", "k")


@pytest.mark.parametrize(
    ("header", "declared", "changed", "member"),
    [
        ("kernels/common.cuh", "i64* count;\n  i64* dropped;", "i64* dropped;\n  i64* count;", "count"),
        ("kernels/common.cuh", "i64* dropped;", "i32* dropped;\n  i64 spare;", "capacity"),
        ("kernels/common.cuh", "i64 capacity;\n  counter first", "f64 capacity;\n  counter first", "capacity"),
        ("kernels/lookback.cuh", "u64 pause;", "u32 pause;", "pause"),
        ("vector.cuh", "i64* count;\n  i64* dropped;", "i64* dropped;\n  i64* count;", "count"),
    ],
)
def test_a_member_that_moves_or_changes_type_does_not_compile(
    variants, monkeypatch, tmp_path, header, declared, changed, member
):
    source = vector_checks() if header == "vector.cuh" else variants["poolalgo_select"][0]
    compiler.compile_all([source], 90)
    monkeypatch.setattr(compiler, "INCLUDE", shutil.copytree(compiler.INCLUDE, tmp_path / "include"))
    path = compiler.INCLUDE / "poolalgo" / header
    path.write_text(path.read_text().replace(declared, changed))
    with pytest.raises(pa.CompileError, match=f"disagree on the member {member}"):
        compiler.compile_all([source], 90)


def test_arguments_go_by_name():
    forward, backward = ({name: ord(name[0]) for name in names} for names in (["a", "b", "to"], ["to", "b", "a"]))
    kernels = [entry_point([Invocation.of("move.cuh", "commit_sum", each)]) for each in (forward, backward)]
    assert kernels[0] == kernels[1]
    assert kernels[1][1] == [97, 98, 116]
    with pytest.raises(AssertionError, match="commit_sum takes"):
        Invocation.of("move.cuh", "commit_sum", {"a": 0, "b": 0, "sink": 0})
