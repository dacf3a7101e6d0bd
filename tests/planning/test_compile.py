"""Every kernel compiles for each generation of GPU. The host back end plans the same launches, so no GPU is needed."""

import re
import shutil
import struct

import pytest

import poolalgo as pa
from poolalgo.backends import compiler
from poolalgo.backends.cuda.loops import LOOP_SOURCES
from poolalgo.backends.declarations import Invocation, entry_point
from poolalgo.planning.launches import fault_log
from poolalgo.planning.layouts import Counted
from poolalgo.planning.values import Ref
from poolalgo.user_kernels.pointers import row_source
from poolalgo.user_kernels.signature import described, parameters_of
from tests.algorithms.shared import every_case
from tests.imitations import T4_SHARED_BYTES, on_the_host
from tests.support import on_device

TABLE = every_case()

ARCHITECTURES = (75, 80, 90, 100)


def calls_outside_the_table():
    large = 1 << 22
    pa.prepare(pa.sort_by_key, pa.empty(large, "u8"), pa.empty(large, "u4"))
    pa.prepare(pa.argsort, pa.empty(large, "f4"))
    pa.prepare(pa.sort, pa.empty(9, "u4"), segments=pa.empty(2, "i8"), bits=3)
    pa.prepare(pa.copy, pa.empty(9, "i4")[::2], out=pa.empty(5, "f2"))
    pa.prepare(pa.Vector(9, "f4").extend, pa.Vector(9, "f4"))
    pa.prepare(pa.transform, lambda a, b, c: a + b + c, *(pa.Vector(9, "f4") for _ in range(3)))
    pa.prepare(pa.merge, pa.empty(8 * large, "i4"), pa.empty(large, "i4"))
    pa.prepare(pa.sort, pa.Vector.wrap(pa.empty((3, 3), "f4"), pa.zeros((), "i8")))
    pa.prepare(pa.scatter, 1, pa.empty(9, "i8"), out=pa.empty(9, "f4"))
    pa.prepare(pa.scatter, pa.empty(4 * large, "f8"), pa.empty(4 * large, "i4"), out=pa.empty(4 * large, "f8"))
    pa.prepare(pa.top_k, pa.empty(large, "f4"), 2000)
    pa.prepare(pa.top_k, pa.empty(large, "f8"), 1024)
    pa.prepare(pa.sort, pa.empty(large, "u8"), segments=pa.empty(9, "i8"))
    pa.prepare(pa.sort, pa.Vector(large, "u8"))
    for bins in (16_100, 16_300, 24_000):
        pa.prepare(pa.bincount, pa.empty(9, "i4"), bins)
    pa.prepare(pa.full, 9, 1.5)
    pa.prepare(pa.arange, 9)
    pa.prepare(pa.Vector(9, "f4").extend, pa.mapped(lambda x: x + 1, pa.empty(9, "f4")))
    pa.prepare(pa.Random(1).normal, size=9)
    pa.prepare(pa.Vector(9, ("f4", "i8")).append, (1.5, pa.empty((), "i4")))
    pa.require(pa.empty((), "f2"), "")
    pa.prepare(pa.searchsorted, pa.empty(9, "u8"), pa.empty(9, "i8"))
    pa.prepare(pa.histogram, pa.empty(9, "u8"), pa.empty(9, "i8"))


def planned(imitation=None):
    """The sources of each kernel function over the table's dtypes and sizes, with their most dynamic shared memory."""
    found = {source.name: {source: 0} for source in LOOP_SOURCES}

    def load(recipe, may_wait):
        def note(values):
            for source, shape, *_ in recipe.launches:
                sizes = found.setdefault(source.name, {})
                sizes[source] = max(sizes.get(source, 0), eval(str(shape[6]), {"values": values}))

        return note

    with on_the_host(imitation) as backend, pa.configure(device="cpu"):
        backend.load, backend.launch = load, lambda work, stream: None
        for case in TABLE.values():
            sizes = [case.usual_size, *(size + 1 for size in case.thresholds)]
            for n, dtype in [*((n, None) for n in sizes), *((40, dtype) for dtype in case.dtypes)]:
                case.call(*on_device(case.arguments(n, dtype)))
        calls_outside_the_table()
    return found


@pytest.fixture(scope="module")
def variants():
    return {name: list(sources) for name, sources in planned().items()}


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
    sources = [each[turn * (len(each) - 1) // (len(ARCHITECTURES) - 1)] for _, each in sorted(variants.items())]
    start = b"\x7fELF" if architecture in compiler.known_architectures() else b"//"
    for cubin in compiler.compile_all(sources[share::4], architecture):
        assert cubin.image.startswith(start)


def static_shared_bytes(cubin):
    """The size of the kernel's section .nv.shared in the ELF file."""
    table, step, count, names = struct.unpack_from("<40xQ10xHHH", cubin.image)
    sections = [struct.unpack_from("<I20xQQ", cubin.image, table + index * step) for index in range(count)]
    wanted = f".nv.shared.{cubin.symbol}\0".encode()
    return sum(size for name, _, size in sections if cubin.image.startswith(wanted, sections[names][1] + name))


def test_kernels_fit_the_shared_memory_of_a_t4():
    """The compiler allows 48 KiB of static shared memory, so only those with much dynamic memory can fail."""
    largest = {max(sizes, key=sizes.get): max(sizes.values()) for sizes in planned("t4").values()}
    largest = {source: size for source, size in largest.items() if size > T4_SHARED_BYTES - (48 << 10)}
    static = list(map(static_shared_bytes, compiler.compile_all(list(largest), 75)))
    assert len(largest) >= 5 and max(static) > 16 << 10
    totals = {source.name: own + size for (source, size), own in zip(largest.items(), static, strict=True)}
    assert {name: total for name, total in totals.items() if total > T4_SHARED_BYTES} == {}


def test_a_card_that_is_newer_than_nvrtc_gets_ptx(variants):
    latest = max(compiler.known_architectures())
    (ptx,) = compiler.compile_all(variants["poolalgo_select"][:1], 990)
    assert f".target sm_{latest}\n".encode() in ptx.image and ptx.image.endswith(b"\0")
    source = described("__global__ void k(float* x, int n) {}", "k", ())
    assert [parameter.size for parameter in parameters_of(source, 990)] == [8, 4]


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
