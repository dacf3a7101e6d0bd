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

INCLUDE = Path(__file__).resolve().parents[2] / "include"
CACHE_BYTES = 1 << 30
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


def options(source: Source, architecture: int) -> list[str]:
    # NVRTC 13.0 takes a lambda with template parameters for host code, unless device code is the default.
    flags = [f"-arch=sm_{architecture}", "-std=c++20", "-DCCCL_DISABLE_PDL", "-default-device"]
    # A fused multiply-add rounds once where NumPy rounds twice, and a long loop would drift away from it.
    return flags + (["-lineinfo"] if source.users else ["-fmad=false"])


def include_directories(source: Source) -> list[str]:
    from cuda.cccl import headers
    from cuda.pathfinder import find_nvidia_header_directory

    directories = [INCLUDE, Path(headers.__file__).parent / "include"]
    if source.users:
        directories += [find_nvidia_header_directory("cudart"), Path.cwd()]
    return [str(directory) for directory in directories if directory]


@functools.cache
def versions() -> str:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return f"NVRTC {major}.{minor}, cuda-cccl {importlib.metadata.version('cuda-cccl')}"


def _cached(source: Source, architecture: int) -> Cubin:
    parts = (versions(), options(source, architecture), source, _included_text(source.text, Path.cwd(), {}))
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


def _compile(source: Source, architecture: int) -> Cubin:
    from cuda.bindings import nvrtc

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytes(size_of(program)[1])
        read(program, buffer)
        return buffer

    flags = options(source, architecture) + [f"-I{directory}" for directory in include_directories(source)]
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, source.name.encode())
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if failed:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise CompileError(f"kernel {source.name!r} did not compile for sm_{architecture}:\n{log[:-1].rstrip()}")
        symbol = nvrtc.nvrtcGetLoweredName(program, source.name.encode())[1].decode()
        return Cubin(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbol)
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
