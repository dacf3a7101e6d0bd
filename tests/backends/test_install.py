"""The advice on what to install follows the driver, and what is there."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib

import pytest

import poolalgo as pa
from poolalgo.backends import compiler, devices, install
from tests.support import ROOT

FOR_12 = {"cupy-cuda12x": "14.2.0", "rmm-cu12": "26.10.0", "cuda-bindings": "12.9.4"}
FOR_13 = {"cupy-cuda13x": "14.2.0", "rmm-cu13": "26.10.0", "cuda-bindings": "13.0.3"}


@pytest.mark.parametrize(
    ("driver", "packages", "advice"),
    [
        ((13, 0), {}, 'rmm is missing: run pip install ".[cu13]"'),
        ((12, 4), {}, 'rmm is missing: run pip install ".[cu12]"'),
        ((13, 1), {"cuda-bindings": "12.9.4"}, 'rmm is missing: run pip install ".[cu12]"'),
        ((12, 2), FOR_12, "the driver is for CUDA 12.2: install an NVIDIA driver for CUDA 12.4 or later"),
        ((12, 8), FOR_13, 'run pip uninstall cupy-cuda13x rmm-cu13 cuda-bindings, then pip install ".[cu12]"'),
        ((13, 0), FOR_13 | {"cuda-bindings": "12.9.4"}, "different versions of CUDA: cupy-cuda13x (13), rmm-cu13 (13)"),
        ((13, 0), FOR_12 | FOR_13, 'uninstall cupy-cuda12x cupy-cuda13x rmm-cu12 rmm-cu13, then pip install ".[cu13]"'),
    ],
)
def test_the_error_at_first_use_names_the_extra(monkeypatch, driver, packages, advice):
    monkeypatch.setattr(install, "driver_version", lambda: driver)
    monkeypatch.setattr(install, "version_of", packages.get)
    monkeypatch.setitem(sys.modules, "rmm", None)
    with pytest.raises(pa.CudaError, match=re.escape(advice)):
        devices.cuda.__wrapped__()


def test_a_package_that_refuses_to_import_is_quoted(monkeypatch, tmp_path):
    (tmp_path / "rmm.py").write_text("raise ImportError('needs newer bindings')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "rmm", raising=False)
    with pytest.raises(pa.CudaError, match=r"an import failed \(needs newer bindings\): run pip install"):
        devices.cuda.__wrapped__()


@pytest.mark.parametrize(("version", "is_refused"), [("12.4.127", True), ("12.6.77", False), ("13.0.88", False)])
def test_an_nvrtc_that_sorts_wrongly_is_refused(monkeypatch, version, is_refused):
    banner = f"// Cuda compilation tools, release {version[:4]}, V{version}".encode()
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *arguments: compiler.Cubin(banner, "k"))
    monkeypatch.setattr(compiler, "_versions", compiler._versions.__wrapped__)
    if is_refused:
        with pytest.raises(pa.CudaError, match=r'NVRTC 12\.4\.127 is too old.*"nvidia-cuda-nvrtc-cu12>=12\.6"'):
            compiler.compile_all([compiler.Source("", "k")], 90)
    else:
        assert version in compiler.versions()


@pytest.mark.parametrize(("says", "extra"), [("12.4", "cu12"), ("13.0", "cu13"), ("N/A", "cu13")])
def test_make_demo_picks_the_extra(tmp_path, says, extra):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '| NVIDIA-SMI   CUDA Version: {says}   |'")
    tool.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["make", "-nB", "demo"], cwd=ROOT, env=environment, text=True)
    assert re.findall(r'install .*"\.\[(.*)\]"', printed) == [extra]


def test_both_extras_have_the_same_libraries():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    names = [[re.sub(r"(-cu(da)?1[23]x?)?([\[<>=].*)?$", "", each) for each in extras[x]] for x in ("cu12", "cu13")]
    assert names[0] == names[1]


def test_the_version_is_the_packages():
    assert re.fullmatch(r"\d+\.\d+\.\d+", pa.__version__)
    assert {each.version for each in importlib.metadata.distributions(name="poolalgo")} <= {pa.__version__}
