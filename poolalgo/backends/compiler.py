"""CUDA C++ to cubins with NVRTC, cached on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from poolalgo.errors import CompileError

INCLUDE = Path(__file__).resolve().parents[1] / "include"
CACHE_BYTES = 1 << 30
_warming = threading.Lock()
_INCLUDED = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


class Source(NamedTuple):
    text: str
    name: str  # The kernel: a plain name, or a C++ expression such as "scale<float>".
    users: bool = False  # The user's code gets the toolkit's headers and CUDA's default arithmetic.


class Cubin(NamedTuple):
    image: bytes
    symbol: str


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("POOLALGO_CACHE_DIR") or Path(home, "poolalgo"))


def compile_all(sources: Sequence[Source], architecture: int) -> list[Cubin]:
    """Cubins for sm_<architecture>. Not PTX, which an older driver would refuse from a newer NVRTC."""
    distinct = list(dict.fromkeys(sources))
    with _notice(distinct), ThreadPoolExecutor(min(len(distinct), os.cpu_count() or 1) or 1) as workers:
        cubins = dict(zip(distinct, workers.map(lambda source: _cached(source, architecture), distinct), strict=True))
    return [cubins[source] for source in sources]


def options(source: Source, architecture: int) -> dict[str, Any]:
    # NVRTC 13.0 takes a lambda with template parameters for host code, unless device code is the default.
    chosen = {"arch": f"sm_{architecture}", "std": "c++20", "define_macro": "CCCL_DISABLE_PDL"}
    # A fused multiply-add rounds once where NumPy rounds twice, and a long loop would drift away from it.
    arithmetic = {"lineinfo": True} if source.users else {"fma": False}
    return {**chosen, "device_as_default_execution_space": True, **arithmetic}


def include_directories(source: Source) -> list[str]:
    from cuda.cccl import headers
    from cuda.pathfinder import find_nvidia_header_directory

    directories: list[Any] = [INCLUDE, Path(headers.__file__).parent / "include"]
    if source.users:
        directories += [find_nvidia_header_directory("cudart"), _working_directory()]
    return [str(directory) for directory in directories if directory]


def _working_directory() -> Path | None:
    with contextlib.suppress(FileNotFoundError):  # It has been deleted.
        return Path.cwd()
    return None


@functools.cache
def versions() -> str:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return f"NVRTC {major}.{minor}, cuda-cccl {importlib.metadata.version('cuda-cccl')}"


def _cached(source: Source, architecture: int) -> Cubin:
    parts = (versions(), options(source, architecture), source, _included_text(source.text, Path(), {}))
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


def _included_text(text: str, beside: Path, seen: dict[Path, str]) -> list[str]:
    """Our headers and the user's that `text` reaches, so that editing one recompiles just the kernels that use it."""
    for name in _INCLUDED.findall(text):
        for path in (INCLUDE / name, beside / name, Path(name)):
            if path.is_file() and (path := path.resolve()) not in seen:
                seen[path] = path.read_text(errors="replace")
                _included_text(seen[path], path.parent, seen)
    return list(seen.values())


@functools.cache
def _warm_up(architecture: int) -> None:
    """During a process's first compile, NVRTC 13.0 takes over SIGINT and SIGTERM and exits on them. Keep it short."""
    from cuda.core import Program, ProgramOptions

    Program("__global__ void k() {}", "c++", ProgramOptions(arch=f"sm_{architecture}")).compile("cubin")


def _compile(source: Source, architecture: int) -> Cubin:
    from cuda.core import Program, ProgramOptions

    with _warming:
        _warm_up(architecture)
    chosen = ProgramOptions(name="kernel.cu", include_path=include_directories(source), **options(source, architecture))
    try:
        code = Program(source.text, "c++", chosen).compile("cubin", name_expressions=[source.name])
    except Exception as error:  # The class of its errors is private.
        log = str(error).split("compilation log:")[-1].strip("\0\n")
        raise CompileError(f"kernel {source.name!r} did not compile for sm_{architecture}:\n{log}") from None
    return Cubin(code.code, code.symbol_mapping[source.name].decode())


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
