"""CUDA C++ to cubins with NVRTC, cached on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from poolalgo.backends import install
from poolalgo.errors import ArgumentError, CompileError, CudaError

INCLUDE = Path(__file__).resolve().parents[1] / "include"
CACHE_BYTES = 1 << 30
_warming = threading.Lock()
_INCLUDED = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
_FOR_LINKING = "--dlink-time-opt"
_RELEASE = re.compile(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)")
_MACRO = re.compile(r"--(?:un)?define-macro=(\w+)")


class Cubin(NamedTuple):
    image: bytes  # PTX, for a card that is newer than NVRTC.
    symbol: str


class Source(NamedTuple):
    text: str
    name: str  # The kernel: a plain name, or a C++ expression such as "scale<float>".
    users: bool = False  # The user's code gets the toolkit's headers and CUDA's default arithmetic.
    options: tuple[str, ...] = ()  # The user's, for NVRTC, by their long names.
    build: Callable[[int], Cubin] | None = None  # In place of NVRTC and `text`; it takes the architecture.


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("POOLALGO_CACHE_DIR") or Path(home, "poolalgo"))


@functools.cache
def known_architectures() -> list[int]:
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcGetSupportedArchs()[1]


def compiled_for(architecture: int) -> int:
    """The card's own or, if NVRTC is too old to know that, the latest before it. The driver then compiles its PTX."""
    return max(known for known in known_architectures() if known <= architecture)


def compile_all(sources: Sequence[Source], architecture: int) -> list[Cubin]:
    """For sm_<architecture>. PTX only where it must be, since an older driver would refuse that of a newer NVRTC."""
    # Another compiler stays on this thread, whose current device it may ask for.
    cubins = {source: source.build(architecture) for source in sources if source.build}
    rest = [source for source in dict.fromkeys(sources) if source not in cubins]
    with _notice(rest), ThreadPoolExecutor(min(len(rest), os.cpu_count() or 1) or 1) as workers:
        cubins.update(zip(rest, workers.map(lambda source: _cached(source, architecture), rest), strict=True))
    return [cubins[source] for source in sources]


def compile_for_linking(text: str, architecture: int) -> bytes:
    """Device functions as LTO-IR, which a linker can inline into another compiler's kernel."""
    return _cached(Source(text, "", options=(_FOR_LINKING, "--fmad=true")), architecture).image


def options(source: Source, architecture: int) -> list[str]:
    """Ours, less those that the user's replace, and then the user's."""
    for asked in values_of("--gpu-architecture", source.options):
        if asked.rstrip("af") != f"sm_{architecture}":
            raise ArgumentError(f"{source.name}: an option asks for {asked}, and the GPU is sm_{architecture}")
    known = compiled_for(architecture)
    ours = [
        f"--gpu-architecture={'sm' if known == architecture else 'compute'}_{known}",
        "--std=c++20",
        "--define-macro=CCCL_DISABLE_PDL",
        # NVRTC 13.0 takes a lambda with template parameters for host code, unless device code is the default.
        "--device-as-default-execution-space",
        # A fused multiply-add rounds once where NumPy rounds twice, and a long loop would drift away from it.
        "--generate-line-info" if source.users else "--fmad=false",
    ]
    replaced = set(map(_subject, source.options))
    return [*(option for option in ours if _subject(option) not in replaced), *source.options]


def values_of(name: str, options: Sequence[str]) -> list[str]:
    return [option.removeprefix(f"{name}=") for option in options if option.startswith(f"{name}=")]


def _subject(option: str) -> str:
    """What it sets: a macro, or its own name. Debug information has the lines in it."""
    if macro := _MACRO.match(option):
        return macro[1]
    return "--generate-line-info" if option == "--device-debug" else option.partition("=")[0]


def include_directories(source: Source) -> list[str]:
    from cuda.cccl import headers

    directories: list[Any] = [INCLUDE, Path(headers.__file__).parent / "include"]
    if source.users:
        directories += [_toolkit_headers(), _working_directory()]
    return [str(directory) for directory in directories if directory]


def _toolkit_headers() -> str | None:
    from cuda.pathfinder import find_nvidia_header_directory

    return find_nvidia_header_directory("cudart")


def _working_directory() -> Path | None:
    with contextlib.suppress(FileNotFoundError):  # It has been deleted.
        return Path.cwd()
    return None


def versions() -> str:
    with _warming:
        return _versions()


@functools.cache
def _versions() -> str:
    """Only its output tells NVRTC's full version. This is also a process's first compile, during which NVRTC 13.0 takes
    over SIGINT and SIGTERM and exits on them, so it is a short one."""
    newer_than_any = 10_000
    release = _RELEASE.search(_run_nvrtc(Source("__global__ void k() {}", "k"), newer_than_any, []).image)
    assert release
    if problem := install.old_nvrtc(version := release[1].decode()):
        raise CudaError(": ".join(problem))
    return f"NVRTC {version}, cuda-cccl {importlib.metadata.version('cuda-cccl')}"


@functools.cache
def _stamp(directory: str) -> str:
    """It changes with any file there. CUB's headers include the toolkit's, and are too many to follow."""
    files = [(path, path.stat()) for path in sorted(Path(directory).rglob("*")) if path.is_file()]
    return hashlib.sha256(repr([(path, info.st_size, info.st_mtime_ns) for path, info in files]).encode()).hexdigest()


def _cached(source: Source, architecture: int) -> Cubin:
    toolkit = source.users and _toolkit_headers()
    parts = (versions(), options(source, architecture), source, _headers_of(source), toolkit and _stamp(toolkit))
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    # The cache only saves time: one that is unreadable, read-only or damaged costs a compile.
    with contextlib.suppress(OSError):
        entry = _disk(cache_directory()).get(key) or b""
        digest, payload = entry[:32], entry[32:]
        if hashlib.sha256(payload).digest() == digest:
            symbol, image = payload.split(b"\0", 1)
            return Cubin(image, symbol.decode())
    cubin = _compile(source, architecture)
    payload = cubin.symbol.encode() + b"\0" + cubin.image
    with contextlib.suppress(OSError):
        _disk(cache_directory())[key] = hashlib.sha256(payload).digest() + payload
    return cubin


@functools.lru_cache(4)
def _disk(directory: Path) -> Any:
    from cuda.core.utils import FileStreamProgramCache

    return FileStreamProgramCache(directory, max_size_bytes=CACHE_BYTES)


def _headers_of(source: Source) -> list[str]:
    """Our headers and the user's that it reaches, so that editing one recompiles just the kernels that use it."""
    directories = [*map(Path, values_of("--include-path", source.options)), INCLUDE, Path()]
    seen: dict[Path, str] = {}

    def follow(text: str, beside: Path) -> None:
        for name in _INCLUDED.findall(text):
            for path in (directory / name for directory in (beside, *directories)):
                if path.is_file() and (path := path.resolve()) not in seen:
                    seen[path] = path.read_text(errors="replace")
                    follow(seen[path], path.parent)

    follow(source.text, Path())
    for macro in values_of("--define-macro", source.options):  # It may be used as in `#include HEADER`.
        follow(f"#include {macro.partition('=')[2]}", Path())
    return list(seen.values())


def _compile(source: Source, architecture: int) -> Cubin:
    return _run_nvrtc(source, architecture, include_directories(source))


def _run_nvrtc(source: Source, architecture: int, directories: Sequence[str]) -> Cubin:
    """cuda.core's Program takes no option strings."""
    from cuda.bindings import nvrtc

    failure = f"kernel {source.name!r} did not compile for sm_{architecture}"

    def call(function: Any, *arguments: Any) -> Any:
        failed, *results = function(*arguments)
        if failed:
            raise CompileError(f"{failure}: {failed.name}")
        return results[0] if results else None

    def read(get_size: Any, get: Any) -> bytes:
        call(get, program, buffer := bytearray(call(get_size, program)))
        return bytes(buffer)

    chosen = [*options(source, architecture), *(f"--include-path={directory}" for directory in directories)]
    program = call(nvrtc.nvrtcCreateProgram, source.text.encode(), b"kernel.cu", 0, [], [])
    try:
        if name := source.name.encode():
            call(nvrtc.nvrtcAddNameExpression, program, name)
        if nvrtc.nvrtcCompileProgram(program, len(chosen), [*map(os.fsencode, chosen)])[0]:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace").strip("\0\n")
            raise CompileError(f"{failure}:\n{log}")
        if _FOR_LINKING in source.options:
            return Cubin(read(nvrtc.nvrtcGetLTOIRSize, nvrtc.nvrtcGetLTOIR), "")
        symbol = call(nvrtc.nvrtcGetLoweredName, program, name).decode()
        if compiled_for(architecture) != architecture:
            return Cubin(read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), symbol)
        if not (image := read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)):
            raise CompileError(f"{failure}: the options {source.options} give no cubin")
        return Cubin(image, symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextlib.contextmanager
def _notice(sources: Sequence[Source]) -> Iterator[None]:
    """Say on a terminal why nothing seems to happen."""
    names = ", ".join(dict.fromkeys(source.name for source in sources))
    message = f"poolalgo: compiling {names} (once; kept in {cache_directory()})"
    timer = threading.Timer(1.0, print, [message], {"file": sys.stderr})
    if sys.stderr is not None and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
