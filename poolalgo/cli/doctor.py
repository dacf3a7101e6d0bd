"""Check the driver, the GPU, the packages and the kernel cache, run a self-test, and say how to fix what is wrong."""

import argparse
import contextlib
import ctypes
import importlib.util
import os
import platform
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import poolalgo as pa
from poolalgo.backends import compiler, devices, install
from poolalgo.cli.options import add_device
from poolalgo.errors import PoolalgoError
from poolalgo.memory.sizes import format_size

_CUDA_PACKAGES = {
    "cupy": "cupy-cuda{}x",
    "rmm": "rmm-cu{}",
    "cuda.bindings": "cuda-bindings",
    "cuda.core": "cuda-core",
    "cuda.cccl": "cuda-cccl",
    "nvtx": "nvtx",
}


class Check(NamedTuple):
    name: str
    found: str
    fix: str = ""  # Empty if nothing is wrong.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def main(options: argparse.Namespace) -> int:
    problems = 0
    for check in _checks(options.device):
        print(f"{'FAIL' if check.fix else 'ok':<5} {check.name:<14} {check.found}", flush=True)
        if check.fix:
            print(f"{'':<5} {'fix':<14} {check.fix}")
            problems += 1
    print(f"\nProblems found: {problems}" if problems else "\nNo problems found.")
    return int(problems > 0)


def _checks(device: int | str | None) -> Iterator[Check]:
    yield Check("poolalgo", f"{pa.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    driver = list(_driver())
    on_host = str(os.environ.get("POOLALGO_DEVICE", "") if device is None else device).strip().lower() == "cpu"
    for check in driver:
        yield Check(check.name, f"{check.found}; not needed on the host back end") if on_host and check.fix else check
    yield from _packages(needed=not on_host and any(check.name.startswith("GPU") for check in driver))
    yield _kernel_cache()
    yield from _self_test(device)


def _driver() -> Iterator[Check]:
    """Through ctypes, because the CUDA packages may be what is broken."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        yield Check("driver", "none, so the host back end is used")
        return

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.pointer(answer), *arguments)
        return answer.value

    try:
        count = devices.gpu_count()
    except PoolalgoError as error:
        yield Check("driver", str(error), "reboot if the driver was just updated; in a container, pass the GPU in")
        return
    if not count:
        yield Check("driver", "shows no GPU, so the host back end is used; if there is one, see CUDA_VISIBLE_DEVICES")
        return
    problem = install.old_driver()
    yield Check("driver", "for CUDA {}.{}".format(*install.driver_version() or "??"), problem.fix if problem else "")
    for ordinal in range(count):
        handle, name = ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        major, minor = (ask("cuDeviceGetAttribute", capability, handle) for capability in (75, 76))
        fix = f"poolalgo needs sm_{install.MIN_ARCHITECTURE} or later: use another GPU, or POOLALGO_DEVICE=cpu"
        is_old = 10 * major + minor < install.MIN_ARCHITECTURE
        yield Check(f"GPU {ordinal}", f"{name.value.decode()}, sm_{major}{minor}", fix if is_old else "")


def _packages(needed: bool) -> Iterator[Check]:
    major = install.major()
    for module, pattern in _CUDA_PACKAGES.items():
        package = pattern.format(major)
        if _is_present(module):
            yield Check(package, install.version_of(package) or "another build")
        elif needed:
            yield Check(package, "missing", f"run {install.command()}")
        else:
            yield Check(package, "missing, and not needed on the host back end")
    if needed and (problem := install.wrong_builds()):
        yield Check("builds", *problem)


def _is_present(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _kernel_cache() -> Check:
    directory = compiler.cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        fix = "set POOLALGO_CACHE_DIR to a folder that you can write, or each process compiles its kernels again"
        return Check("kernel cache", f"{directory}: {error.strerror}", fix)
    sizes = []
    for path in directory.rglob("*"):
        with contextlib.suppress(OSError):  # Another process may be replacing it.
            sizes += [path.stat().st_size] if path.is_file() else []
    return Check("kernel cache", f"{directory}: {len(sizes):,} files, {format_size(sum(sizes))}")


def _self_test(device: int | str | None) -> Iterator[Check]:
    name = "self-test"
    try:
        with pa.configure(device=device, staging="1MiB") as pool:
            data = np.random.default_rng(0).integers(-1000, 1000, 1000, dtype=np.int32)
            x = pa.asarray(data)
            loop = pa.capture(lambda: pa.sort(pa.select(x, lambda x: x > 0)))
            loop.replay(2)
            where = "the host back end" if pool.device == "cpu" else f"GPU {pool.device} ({compiler.versions()})"
            if np.array_equal(pa.to_host(loop.result), np.sort(data[data > 0])):
                yield Check(name, f"select and sort in a graph agree with NumPy on {where}")
            else:
                yield Check(name, f"a wrong result on {where}", "delete the kernel cache; if it stays, report a bug")
            name = "audit"
            with pa.audit() as found:
                pass
            yield Check(name, "sees every library" if found.sees_all_libraries else "sees poolalgo's own calls only")
    except PoolalgoError as error:
        yield Check(name, str(error), "do as that message says, after any fix above")
    except Exception as error:  # A broken package can raise anything.
        yield Check(name, f"{type(error).__name__}: {error}", f"in a new virtual environment, run {install.command()}")
