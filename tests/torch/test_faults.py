"""A fault is raised at the next call or `trim`, and printed at exit otherwise."""

import inspect
import threading

import pytest
import torch

import poolalgo as pa
import poolalgo.torch as pt
from tests.support import run_python
from tests.torch.support import DEVICE, tensor


def settle():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_next_call_raises_it_once_and_does_nothing_else(requires_grad):
    table, x = tensor([1.0, 2.0], requires_grad=requires_grad), tensor([2, 1])
    line, found = inspect.currentframe().f_lineno, pt.gather(table, tensor([1, 7]))
    assert found.tolist() == [2, 0]
    with pytest.raises(pa.DeviceFault, match=f'gather: index 7 .* length 2 ."{__file__}", line {line}'):
        pt.sort(x, out=x)
    assert x.tolist() == [2, 1] and pt.sort(x).tolist() == [1, 2]


def test_trim_raises_it():
    owners, _ = pt.expand(tensor([2, 3]), 4)
    with pytest.raises(pa.CapacityError, match="capacity 4 overflowed with 5"):
        owners.trim()
    assert owners.trim().tolist() == [0, 0, 1, 1]


def test_a_thread_raises_its_own_and_trim_that_of_an_ended_one():
    x, faulted, checked, raised = tensor([5]), threading.Event(), threading.Event(), []

    def work():
        pt.gather(x, x), settle(), faulted.set(), checked.wait()
        with pytest.raises(pa.DeviceFault) as error:
            pt.sort(x)
        raised.append(error)
        pt.gather(x, x + 1), settle()

    (thread := threading.Thread(target=work)).start()
    try:
        assert faulted.wait(60) and pt.nonzero(x).trim().tolist() == [0]
    finally:
        checked.set(), thread.join()
    assert len(raised) == 1
    with pytest.raises(pa.DeviceFault, match="index 6"):
        pt.nonzero(x).trim()


def test_one_that_nothing_raised_is_printed_at_exit():
    code = f"""
        import torch, poolalgo.torch as pt
        x = torch.tensor([3], device="{DEVICE}")
        pt.gather(x, x * 0)
        if x.is_cuda:
            torch.cuda._sleep(500_000_000)
        pt.gather(x, x)
    """
    assert "no wait raised this fault: gather: index 3" in run_python(code).stderr


@pytest.mark.gpu
def test_each_replay_of_a_graph_can_fault():
    x, index, graph = tensor([5, 6]), tensor([0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = pt.gather(x, index)
    for value in (2, 1, 3, 3, 0):
        index.fill_(value), graph.replay()
        assert found.item() == [5, 6, 0, 0][value]
        if value > 1:
            with pytest.raises(pa.DeviceFault, match=f"index {value}"):
                pt.sort(x)
        pt.sort(x)
