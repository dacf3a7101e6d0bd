"""Build the C++ peers with nvcc, against the CCCL headers that poolalgo uses. Needs no GPU."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "peers"
BUILD = Path(__file__).parent / "build"
FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-DCCCL_DISABLE_NVTX", "--shared", "--cudart=static")
HOST_FLAGS = ("-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--strip-all,--exclude-libs=ALL")


def cccl_include() -> Path:
    import cuda.cccl.headers

    return Path(cuda.cccl.headers.__file__).parent / "include"


def library_path(source: Path, arch: str) -> Path:
    """Named by content alone, so that a library built on one machine is found on another."""
    text = source.read_text()
    included = [source.parent / name for name in re.findall(r'#include "(.+)"', text)]
    included.append(cccl_include() / "cub" / "version.cuh")
    key = "\0".join([text, *(path.read_text() for path in included), *FLAGS, *HOST_FLAGS])
    return BUILD / f"{source.stem}-{arch}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"


def build(source: Path, arch: str) -> str | None:
    """Compile `source` unless its library is there already. Returns the error, if any."""
    library = library_path(source, arch)
    if library.exists():
        return None
    print(f"compiling {source.name} for {arch}", file=sys.stderr)
    BUILD.mkdir(exist_ok=True)
    partial = library.with_suffix(f".{os.getpid()}.tmp")
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    command = ["nvcc", *FLAGS, *HOST_FLAGS, target, f"-I{cccl_include()}", str(source), "-o", str(partial)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        return f"{source.name} needs nvcc on PATH"
    if result.returncode:
        return f"{source.name} did not compile:\n{result.stderr}"
    for stale in BUILD.glob(f"{source.stem}-{arch}-*.so"):
        stale.unlink()
    partial.replace(library)
    return None


def build_all(arch: str, jobs: int | None = None) -> list[str]:
    """Build every library in parallel. Returns the errors."""
    with ThreadPoolExecutor(jobs or os.cpu_count()) as threads:
        errors = threads.map(lambda source: build(source, arch), sorted(SOURCES.glob("*.cu")))
    return [error for error in errors if error]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m profiling.peers_build", description=__doc__)
    parser.add_argument("--arch", required=True, help="for example sm_90")
    parser.add_argument("--jobs", type=int, help="compilers to run at once (default: one a core)")
    options = parser.parse_args()
    sys.exit("\n".join(build_all(options.arch, options.jobs)) or None)


if __name__ == "__main__":
    main()
