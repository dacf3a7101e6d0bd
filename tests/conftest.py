"""Tests run on the GPU if there is one, else on the host back end; POOLALGO_DEVICE=cpu chooses the host."""

import signal

import numpy as np
import pytest

import poolalgo as pa
from poolalgo import context
from poolalgo.backends import devices
from tests.imitations import IMITATIONS

pytest.register_assert_rewrite("tests.support", "tests.algorithms.shared")
vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 cannot compile without it, and NumPy 2.5 has none.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU-only tests that would be skipped")
    parser.addoption("--imitate", choices=IMITATIONS, action="append", default=[], help="see tests/imitations.py")


def pytest_configure(config):
    for name in config.getoption("--imitate"):
        IMITATIONS[name](pytest.MonkeyPatch())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and devices.backend_for(None).device == "cpu":
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("--require-gpu"):
        report.outcome, report.longrepr = "failed", f"--require-gpu, but it was skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def close_pools():
    """Closing raises any fault that the test did not expect."""
    yield
    for core in list(context.pools.values()):
        core.public.close()


@pytest.fixture
def pool():
    return pa.configure(staging="4MiB")
