"""Each use of cuda.bindings fits the installed release, and CUDA 12.4's driver. See also `make check-cu12`."""

import ast
import inspect
import operator
import re
from pathlib import Path

import pytest
from cuda.bindings import driver, nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from poolalgo.backends import install
from poolalgo.backends.cuda import versions
from tests.support import ROOT

MODULES = {"cu": driver, "nvrtc": nvrtc, "versions": versions}
PACKAGE = {path: ast.parse(path.read_text()) for path in (ROOT / "poolalgo").rglob("*.py")}


def named(node):
    """The object that a dotted name such as `cu.CUresult.CUDA_SUCCESS` stands for, or None for any other node."""
    if isinstance(node, ast.Attribute) and (found := re.fullmatch(r"(cu|nvrtc|versions)\.([\w.]+)", ast.unparse(node))):
        return operator.attrgetter(found[2])(MODULES[found[1]])
    return None


def calls_in(tree):
    """Each function with its number of arguments. `relaxed` and `call` pass theirs on."""
    for node in ast.walk(tree):
        named(node)
        if isinstance(node, ast.Call) and not any(isinstance(each, ast.Starred) for each in node.args):
            passes_on = ast.unparse(node.func) in ("relaxed", "call")
            function, *arguments = node.args if passes_on else [node.func, *node.args]
            if inspect.isroutine(found := named(function)):
                yield found, len(arguments)


def check_calls(tree):
    return [inspect.signature(function).bind(*range(count)) for function, count in calls_in(tree)]


def test_every_name_exists_and_every_call_fits_its_signature():
    assert sum(len(check_calls(tree)) for tree in PACKAGE.values()) > 100


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("cu.CUresult.CUDA_ERROR_NO_SUCH", AttributeError),
        ("cu.cuEventRecord(event)", TypeError),
        ("relaxed(cu.cuEventQuery, event, 0)", TypeError),
        ("versions.add_node(graph, last, len(last), node)", TypeError),
    ],
)
def test_a_wrong_use_would_be_noticed(code, error):
    with pytest.raises(error):
        check_calls(ast.parse(code))


@pytest.mark.skipif(install.driver_version() is not None, reason="with a driver, every capture makes these calls")
def test_the_calls_that_differ_get_as_far_as_the_driver():
    """The bindings check a call's arguments, and the lengths of its lists, before they look for it."""
    node, parameters = driver.CUgraphNode(), driver.CUgraphNodeParams()
    for call in (lambda: versions.add_node(0, [node], parameters), lambda: versions.go_on_after(0, node)):
        with pytest.raises(RuntimeError, match="libcuda|driver library"):
            call()


def test_only_one_module_needs_a_driver_after_the_oldest():
    """The toolkit's header has a typedef for each version of each function."""
    header = Path(find_nvidia_header_directory("cudart"), "cudaTypedefs.h").read_text()
    first = {}
    for name, version in re.findall(r"\*\s*PFN_(cu\w+?)_v(\d+)(?:_pt\w+)?\)", header):
        first[name] = min(int(version), first.get(name, 10**6))
    used = {(path.name, name) for path in PACKAGE for name in re.findall(r"\bcu\.(cu[A-Z]\w+)", path.read_text())}
    assert {(file, name) for file, name in used if first[name] > 12040} == {("versions.py", "cuCtxRecordEvent")}
