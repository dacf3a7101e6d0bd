"""The cases that every algorithm has, on tensors: straight, through the operators, and in PyTorch's graphs."""

import numpy as np
import pytest
import torch

import poolalgo as pa
import poolalgo.torch as pt
from poolalgo import context
from poolalgo.torch.packing import tensors_in
from tests.algorithms.shared import each, leaves
from tests.support import assert_same
from tests.torch.support import CASES, DEVICE, Dispatched, busy, call_of, form, host, over_cases, tensor, vector

both_forms = pytest.mark.parametrize("as_vectors", [False, True], ids=["tensors", "vectors"])


def check(case, result, arguments):
    with np.errstate(all="ignore"):
        assert_same(host(result), case.expect(*arguments), case.compare)


def spoil(result):
    for x in leaves(each(lambda x: (x.data, x.count) if isinstance(x, pt.Vector) else x, result)):
        x.view(-1).view(torch.uint8).fill_(1)


def takes_a_function(args, options):
    return any(map(callable, (*args, *options.values())))


def test_the_cases_reach_every_algorithm():
    reached = {call_of(case, case.arguments(3))[0].__name__ for case in CASES}
    assert reached == {name for name in pt.__all__ if name.islower()} - {"mapped"}


@over_cases
@both_forms
def test_results_and_that_no_pool_is_opened(case, as_vectors):
    for n in (0, 33, case.usual_size):
        function, args, options = call_of(case, arguments := case.arguments(n), as_vectors)
        check(case, function(*args, **options), arguments)
        assert not context.pools


@over_cases
@both_forms
def test_shape_functions_agree_with_the_planners(case, as_vectors):
    dtypes = [dtype for dtype in case.dtypes if hasattr(torch, np.dtype(dtype).name)]
    for n, dtype in [(0, None), (1, None), *((40, dtype) for dtype in dtypes)]:
        arguments, results = case.arguments(n, dtype), []
        for mode in (torch.no_grad(), Dispatched()):
            function, args, options = call_of(case, arguments, as_vectors)
            with mode:
                results.append(function(*args, **options))
            check(case, results[-1], arguments)
        assert form(results[0]) == form(results[1])
        assert len(mode.calls) == (not takes_a_function(args, options))


@over_cases
def test_shape_functions_with_any_one_vector(case):
    def outcome(mode, at, change):
        function, args, options = call_of(case, case.arguments(40))
        given = dict(enumerate(args)) | options
        given[at] = each(lambda x: change(x) if isinstance(x, torch.Tensor) and x.ndim else x, given[at])
        try:
            with mode:
                result = function(*[given.pop(index) for index in range(len(args))], **given)
            return form(result), each(lambda x: x.shape, host(result))
        except (pa.ArgumentError, pa.ArgumentTypeError) as error:
            return str(error)

    _, args, options = call_of(case, case.arguments(40))
    for at in [at for at, x in [*enumerate(args), *options.items()] if tensors_in(x)]:
        for change in (lambda x: vector(x, len(x)), lambda x: vector(torch.cat([x, x]), len(x))):
            assert outcome(Dispatched(), at, change) == outcome(torch.no_grad(), at, change)


def test_shape_functions_that_broadcast():
    def outcomes():
        random, one, rows = pt.Random(0, device=DEVICE), tensor([[1.0, 2.0]]), vector(tensor([[1.0], [2.0], [3.0]]), 2)
        picked = pt.take_along_axis(one, vector(tensor([[1], [0], [1]]), 2))
        return picked, random.normal(one, rows), random.normal(tensor(1.0), rows), random.normal(one[0], size=(3, 2))

    with Dispatched():
        found = outcomes()
        with pytest.raises(pa.ArgumentError, match="0-d"):
            pt.offsets(tensor(1))
    assert form(found) == form(outcomes())
    assert_same(host(found), host(outcomes()))


@over_cases
def test_views_and_out(case):
    def strided(x):
        return torch.stack([x, x], -1)[..., 1] if isinstance(x, torch.Tensor) and x.dtype.is_signed else x

    arguments = case.arguments(100)
    function, args, options = call_of(case, arguments)
    check(case, out := function(*each(strided, args), **options), arguments)
    if options["out"] is None:
        for mode in (torch.no_grad(), Dispatched()):
            function, args, options = call_of(case, arguments)
            spoil(out)
            with mode:
                assert function(*args, **options | {"out": out}) is out
            check(case, out, arguments)


@over_cases
def test_compiled_with_symbolic_shapes(case):
    function, args, options = call_of(case, arguments := case.arguments(40), as_vectors=True)
    is_whole = not takes_a_function(args, options)
    compiled = torch.compile(lambda: function(*args, **options), backend="aot_eager", dynamic=True, fullgraph=is_whole)
    check(case, compiled(), arguments)


@pytest.mark.gpu
@over_cases
def test_on_a_busy_side_stream_and_in_a_cuda_graph(case):
    function, args, options = call_of(case, arguments := case.arguments(), as_vectors=True)
    graph, (_, other_args, other_options) = torch.cuda.CUDAGraph(), call_of(case, arguments, as_vectors=True)
    with torch.cuda.graph(graph):
        result = function(*args, **options)
    graph.replay()
    check(case, result, arguments)
    if options["out"] is None and case.name != "sample":
        spoil(result)
        graph.replay()
        check(case, result, arguments)
    with torch.cuda.stream(torch.cuda.Stream()):
        function(*args, **options)
        with busy():
            result = function(*other_args, **other_options)
        check(case, result, arguments)
