"""Which CUDA a machine can use, and whether the installed packages are for that one."""

import ctypes
import importlib.metadata
from typing import NamedTuple

MIN_ARCHITECTURE = 75
MIN_CUDA = 12, 4
MIN_NVRTC = 12, 6  # 12.4 loses half of a 64-bit word that two warp reductions make, so that wide keys sort wrongly.
_PACKAGES = {
    "cupy-cuda11x": 11,
    "cupy-cuda12x": 12,
    "cupy-cuda13x": 13,
    "rmm-cu12": 12,
    "rmm-cu13": 13,
    "librmm-cu12": 12,
    "librmm-cu13": 13,
}


class Problem(NamedTuple):
    found: str
    fix: str


def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver serves. Asked directly, because the CUDA packages may be what is broken."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.pointer(version := ctypes.c_int()))
    return divmod(version.value // 10, 100) if version.value else None


def driver_lacks_13() -> bool:
    return (version := driver_version()) is not None and version[0] < 13


def version_of(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def builds() -> dict[str, int]:
    """The installed packages that are built for one CUDA, and its major version."""
    found = {package: major for package, major in _PACKAGES.items() if version_of(package)}
    bindings = version_of("cuda-bindings")
    return found | {"cuda-bindings": int(bindings.partition(".")[0])} if bindings else found


def major() -> int:
    """The CUDA to install for. A driver for 13 runs 12 too, so an environment that has only 12 stays with it."""
    return 12 if driver_lacks_13() or {*builds().values()} == {12} else 13


def extra() -> str:
    return f"cu{major()}"


def command() -> str:
    return f'pip install ".[{extra()}]" in a clone of poolalgo'


def old_driver() -> Problem | None:
    if (version := driver_version()) is None or version >= MIN_CUDA:
        return None
    fix = "install an NVIDIA driver for CUDA {}.{} or later (release 550), or set POOLALGO_DEVICE=cpu"
    return Problem("the driver is for CUDA {}.{}".format(*version), fix.format(*MIN_CUDA))


def old_nvrtc(version: str) -> Problem | None:
    """A newer one's cubins run on any driver for the same major version."""
    if tuple(map(int, version.split(".")[:2])) >= MIN_NVRTC:
        return None
    fix = 'run pip install "nvidia-cuda-nvrtc-cu12>={}.{}"; the driver can stay'.format(*MIN_NVRTC)
    return Problem(f"NVRTC {version} is too old, and may compile sorts wrongly", fix)


def wrong_builds() -> Problem | None:
    found, wanted = builds(), major()
    if not (wrong := [package for package, built_for in found.items() if built_for != wanted]):
        return None
    listed = ", ".join(f"{package} ({built_for})" for package, built_for in found.items())
    why = "for different versions of CUDA" if len({*found.values()}) > 1 else f"not for CUDA {wanted}"
    # Builds of one library overwrite each other's files, so removing one damages the other.
    removed = [package for package in found if package.partition("-")[0] in {x.partition("-")[0] for x in wrong}]
    return Problem(f"the packages are {why}: {listed}", f"run pip uninstall {' '.join(removed)}, then {command()}")
