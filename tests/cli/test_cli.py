import ctypes
import io
import json
import pickle
import re
import shutil
import sys
import textwrap
import types

import numpy as np
import pytest

import poolalgo as pa
from poolalgo.backends import devices, install
from poolalgo.cli import doctor, main
from poolalgo.diagnostics.hints import hints
from tests.support import ROOT, run_python


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `poolalgo` in this process and in an empty folder. Returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())


@pytest.fixture
def run(command, tmp_path):
    def run(script, *options, arguments=()):
        (tmp_path / "script.py").write_text(textwrap.dedent(script).lstrip())
        return command("run", *options, "script.py", *arguments)

    return run


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_the_demo_as_a_module():
    done = run_python("import runpy; runpy.run_module('poolalgo', run_name='__main__')", "demo", "--steps", 23)
    assert "50,000 at the start" in done.stdout and "agrees with NumPy exactly" in done.stdout
    assert ("the host (NumPy)" in done.stdout) == (devices.backend_for(None).device == "cpu")
    assert "time a step" in done.stdout and "tag: particles" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(
    "points",
    [
        np.random.default_rng(0).normal(1e6, 1, (3000, 3)),
        np.asfortranarray(np.random.default_rng(1).integers(-99, 99, (500, 2)).astype(">i2")),
        np.array([[-1.7e308] * 3, [1.7e308] * 3]),
        np.zeros((1, 3), "f2"),
    ],
    ids=["far", "flat", "huge", "one"],
)
def test_the_demo_on_a_file(command, tmp_path, points):
    np.save(tmp_path / "points.npy", points)
    code, out, _ = command("demo", "--points", "points.npy", "--steps", 7)
    assert code == 0 and f"{len(points):,} at the start" in out and "agrees with NumPy" in out


def test_the_demo_notices_a_wrong_result(command, monkeypatch):
    monkeypatch.setattr(pa, "sort_by_key", lambda *arguments, **options: None)
    code, out, error = command("demo", "--steps", 2, "--device", "cpu")
    assert (code, out) == (1, "") and "differs from NumPy" in error


BAD_POINTS = [
    (None, "No such file"),
    (b"", "is truncated"),
    (npy(np.ones((9, 3)))[:40], "is truncated"),
    (npy(np.ones((9, 3)))[:-1], "is truncated"),
    (npy(np.ones((9, 3))).replace(b"(9, 3), }" + b" " * 12, b"(9000000000000, 3), }"), "is truncated"),
    (npy(np.ones((9, 3))).replace(b"(9, 3)", b"(9, 3("), "damaged header"),
    (npy(np.array([[{}] * 3])), "pickled objects"),
    (pickle.dumps(np.ones((9, 3))), "is a pickle"),
    (b"PK\x03\x04rest", ".npz archive"),
    (b"1,2,3\n", "not a .npy file"),
    (npy(np.ones(9)), "has shape (9,)"),
    (npy(np.ones((3, 9))), "has shape (3, 9)"),
    (npy(np.ones((0, 3))), "has 0 points"),
    (npy(np.ones((9, 3), complex)), "complex128"),
    (npy(np.array([[1, 2], [3, np.nan]])), "NaN or infinity, first in row 1"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_POINTS, ids=[cause for _, cause in BAD_POINTS])
def test_a_bad_file_gets_one_line(command, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "points.npy").write_bytes(content)
    code, out, error = command("demo", "--points", "points.npy")
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert "points.npy" in error and cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("demo --steps 0", "--steps is 0"),
        ("demo --device tpu", "'tpu' is not a device"),
        ("demo --device 99", "this machine shows"),
        ("run missing.py", "no such file"),
        ("run --size lots script.py", "is not a size"),
        ("run --report script.py script.py", "would replace"),
        ("run --report a --trace a script.py", "would replace"),
        ("run --trace nowhere/a.json script.py", "there is no folder"),
        ("report missing.json", "No such file"),
        ("report script.py", "not a poolalgo trace"),
        ("report trace.json -o trace.json", "would replace"),
        ("report trace.json -o .", "it is a folder"),
    ],
)
def test_a_bad_option_gets_one_line_and_nothing_runs(command, tmp_path, arguments, cause):
    (tmp_path / "script.py").write_text("print('ran')")
    shutil.copy(ROOT / "tests/diagnostics/trace_v1.json", tmp_path / "trace.json")
    code, out, error = command(*arguments.split())
    assert (code, out, error.count("\n")) == (1, "", 1) and cause in error


def test_run_lists_the_waits_and_writes_the_files(run, tmp_path):
    (tmp_path / "beside_the_script.py").write_text("SIZE = 1000")
    script = """
        import os, sys, poolalgo as pa
        from beside_the_script import SIZE
        x = pa.empty(SIZE, "u1")
        for _ in range(3):
            pa.to_host(x)
        os.chdir("..")
        print(__name__, sys.argv[1:], pa.current_pool().stats().limit)
    """
    options = "--size", "8MiB", "--report", "page.html", "--trace", "trace.json"
    code, out, error = run(script, *options, arguments=["--size", "a b"])
    assert (code, out) == (0, "__main__ ['--size', 'a b'] 8388608\n")
    assert "script.py:5: pa.to_host(x)\n      to_host, 3 x" in error and "instead: pa.fetch(x)" in error
    assert "tag: untagged" in error and 'pa.configure("1MiB")' in error
    assert "script.py:5" in (tmp_path / "page.html").read_text()
    assert json.loads((tmp_path / "trace.json").read_text())["holders"][0]["line"].endswith("script.py:3")


@pytest.mark.parametrize(
    ("script", "code", "message"),
    [
        ("raise SystemExit", 0, ""),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no data')", 1, "no data\n"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("1 +", 1, "SyntaxError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_run_keeps_the_exit_code(run, script, code, message):
    actual, _, error = run(script)
    assert actual == code and message in error
    assert "Lines that waited: none" in error and "runpy" not in error


def test_run_lets_a_script_configure_its_own_pool(run):
    before = pa.configure
    code, _, error = run("from poolalgo import configure, empty\nconfigure('24MiB')\nx = empty(2 << 20, 'u1')")
    assert code == 0 and "Lines that waited: none" in error
    assert "24 MiB" in error and 'pa.configure("3MiB")' in error
    assert pa.configure is before


def test_run_goes_on_watching_after_a_configure_that_failed(run):
    script = """
        import contextlib, poolalgo as pa
        with contextlib.suppress(pa.ArgumentError):
            pa.configure("lots")
        pa.to_host(pa.empty(2 << 20, "u1"))
    """
    code, _, error = run(script, "--size", "8MiB")
    assert code == 0 and "script.py:4: pa.to_host" in error
    assert "8 MiB" in error and 'pa.configure("3MiB")' in error and "a pool of its own" not in error


@pytest.mark.parametrize("options", [(), ("--",)])
@pytest.mark.parametrize("arguments", [[], ["--", "-x"], ["-h", "--", "--"]])
def test_run_passes_the_arguments_on_as_they_are(run, options, arguments):
    assert run("import sys; print(sys.argv[1:])", *options, arguments=arguments)[:2] == (0, f"{arguments}\n")


def test_run_advises_no_pool_for_a_script_that_used_none(run):
    _, _, error = run("print(1)")
    assert "Nothing was allocated from the pool" in error and "configure" not in error


@pytest.mark.gpu
def test_run_on_a_training_script(tmp_path):
    lines = [
        "import torch",
        "w, labels = torch.randn(999, device='cuda', requires_grad=True), torch.arange(999, device='cuda')",
        "loss = w[w > 0].sum()",
        "labels[labels > 5]",
        "loss.backward()",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    code = "import sys; from poolalgo.cli import main; main(['run', sys.argv[1]])"
    error = run_python(code, tmp_path / "train.py").stderr
    waits = dict(re.findall(r"train.py:(\d): (.*(?:\n {6}.*)*)", error.partition("Lines that allocated")[0]))
    assert "loss.backward()" in waits["5"] and "no Python line" not in error and "pa.configure" not in error
    assert "pa.select" in waits["4"] and "pa.select" not in waits["3"]


@pytest.mark.gpu
def test_run_on_a_cupy_script(run):
    script = """
        import cupy
        x = cupy.arange(1 << 20, dtype="i4")
        mask = x > 5
        y = x[mask]
        print(y.size)
    """
    code, out, error = run(script, "--size", "64MiB")
    assert (code, out) == (0, f"{(1 << 20) - 6}\n")
    assert "Lines that waited: 1\n" in error and "script.py:4: y = x[mask]" in error and "instead: pa.select" in error
    assert pa.current_pool().stats().peak > 8 << 20


@pytest.mark.parametrize(
    ("source", "suggested"),
    [
        ("y = x[keep]", ["pa.select"]),
        ("y = x[(x[:, 0] > 0) & ok]", ["pa.select"]),
        ("x[x < 0] = 0", ["pa.transform"]),
        ("total = float(x[i])", ["pa.fetch"]),
        ("y = x[~dead].get()", ["pa.select", "pa.fetch"]),
        ("(i,) = cp.where(x > 0)", ["pa.nonzero"]),
        ("u = cupy.unique(x)  # sort(x)", ["pa.unique"]),
        ("i = cp.argsort(x)", ["pa.argsort"]),
        ("while error > 1e-6:", ["pa.capture"]),
        ("solve(a, b)", []),
    ],
)
def test_hints(source, suggested):
    assert [hint.partition("(")[0] for hint in hints(source, ["cudaStreamSynchronize"])] == suggested


def test_doctor_on_a_sound_machine(command):
    code, out, _ = command("doctor")
    assert code == 0 and "agree with NumPy" in out and "kernel cache" in out and "No problems found" in out


def test_doctor_gives_the_fix_for_a_bad_cache_and_a_wrong_result(command, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POOLALGO_CACHE_DIR", str(tmp_path / "file/cache"))
    monkeypatch.setattr(pa, "sort", lambda x: x)
    code, out, _ = command("doctor", "--device", "cpu")
    assert code == 1 and "set POOLALGO_CACHE_DIR" in out and "a wrong result" in out and "Problems found: 2" in out


@pytest.fixture
def old_machine(monkeypatch):
    def answering(value):
        return lambda answer, *arguments: answer.__setitem__(0, value(*arguments))

    old = types.SimpleNamespace(
        cuDeviceGet=answering(lambda ordinal: ordinal),
        cuDeviceGetAttribute=answering(lambda attribute, device: {75: 7, 76: 0}[attribute]),
        cuDeviceGetName=lambda name, size, device: setattr(name, "value", b"Tesla V100"),
    )
    monkeypatch.setattr(doctor, "ctypes", types.SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: old}))
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    monkeypatch.setattr(install, "driver_version", lambda: (12, 2))
    monkeypatch.setattr(install, "builds", lambda: {"cupy-cuda12x": 12, "cupy-cuda13x": 13})
    monkeypatch.setitem(sys.modules, "rmm", None)
    monkeypatch.delenv("POOLALGO_DEVICE", raising=False)


def test_doctor_gives_the_fix_for_an_old_driver_an_old_card_and_a_missing_package(command, old_machine):
    code, out, _ = command("doctor", "--device", "5")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    fixes = {line: lines[index + 1] for index, line in enumerate(lines) if line.startswith("FAIL")}
    assert code == 1
    assert "CUDA 12.4 or later" in fixes["FAIL driver for CUDA 12.2"]
    assert "sm_75" in fixes["FAIL GPU 0 Tesla V100, sm_70"]
    assert ".[cu12]" in fixes["FAIL rmm-cu12 missing"]
    mix = "FAIL builds the packages are for different versions of CUDA: cupy-cuda12x (12), cupy-cuda13x (13)"
    assert 'pip uninstall cupy-cuda12x cupy-cuda13x, then pip install ".[cu12]"' in fixes[mix]


def test_doctor_passes_an_old_machine_once_it_is_set_to_the_host(command, old_machine, monkeypatch):
    monkeypatch.setenv("POOLALGO_DEVICE", "cpu")
    code, out, _ = command("doctor")
    assert code == 0 and "sm_70" in out and "No problems found" in out
