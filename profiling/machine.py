"""Describe the card and the software that a run used."""

import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median

import cupy

from profiling import gpu, peers_build, timing
from profiling.model import Record

PACKAGES = ("cupy-cuda13x", "torch", "drjit", "cuda-cccl", "rmm-cu13", "nvidia-cuda-nvrtc", "numpy")


def arch() -> str:
    return f"sm_{cupy.cuda.Device().compute_capability}"


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, cwd=Path(__file__).parent).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def _installed(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "")


def _versions() -> dict[str, str]:
    versions = {"poolalgo": _installed("poolalgo"), "commit": _output("git", "describe", "--always", "--dirty")}
    versions["python"] = platform.python_version()
    for package in PACKAGES:
        versions[package] = _installed(package)
    header = (peers_build.cccl_include() / "cub" / "version.cuh").read_text()
    if cub := re.search(r"#define CUB_VERSION (\d+)(\d{3})(\d{2})", header):
        versions["CUB and Thrust"] = ".".join(str(int(part)) for part in cub.groups())
    if nvcc := re.search(r", V(\S+)", _output("nvcc", "--version")):
        versions["nvcc"] = nvcc[1]
    return {name: version for name, version in versions.items() if version}


def describe() -> Record:
    return {
        "card": cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode(),
        "arch": arch(),
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0],
        "versions": _versions(),
        "date": datetime.now(UTC).date().isoformat(),
        "copy_gb_per_s": copy_bandwidth(),
    }


def copy_bandwidth(size: int = 2**30) -> float:
    """Gigabytes read plus written a second, in a copy far larger than the cache."""
    with gpu.own_memory():
        source = cupy.arange(size // 8, dtype="u8")
        target = cupy.empty_like(source)
    times = timing.samples(lambda: target.data.copy_from_device_async(source.data, size), held=True)
    return 2 * size / median(times) / 1000
