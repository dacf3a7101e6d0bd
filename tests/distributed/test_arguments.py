"""Calls are checked on the client, at once, and run nothing."""

import dask.array as da
import numpy as np
import pytest

import poolalgo as pa
from poolalgo import context
from poolalgo import distributed as pad
from tests.distributed.clusters import of_unknown_sizes
from tests.support import run_python

X = da.zeros(10, chunks=5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad.sort(np.zeros(3)), "sort: keys is a ndarray; give a Dask array"),
        (lambda: pad.sort(()), "keys has 0 columns"),
        (lambda: pad.sort(X.reshape(2, 5)), "give a 1-D array"),
        (lambda: pad.sort(X.astype("c8")), "keys has dtype complex64"),
        (lambda: pad.sort(X, descending="yes"), "descending"),
        (lambda: pad.sort_by_key(X, X[1:]), r"\[10, 9\] rows"),
        (lambda: pad.sort_by_key(X, X.astype(object)), "values.dtype"),
        (lambda: pad.sort_by_key(of_unknown_sizes(X), X.rechunk(2)), "compute_chunk_sizes"),
        (lambda: pad.group_reduce(X, X, "mean"), "op is 'mean'"),
        (lambda: pad.group_reduce(X, X, "xor"), "takes no floats"),
        (lambda: pad.group_reduce(X, X, lambda a: a), "called with 2 arguments"),
        (lambda: pad.top_k(X, -1), "k is -1"),
        (lambda: pad.select(X, lambda x: 1 if x else 0), "select: where"),
        (lambda: pad.select(X, (X, X)), "where is a tuple"),
        (lambda: pad.select(X, np.ones(10)), "where is a ndarray; give a Dask array, as dask.array.from_array makes$"),
        (lambda: pad.histogram(X, 4), "needs range"),
        (lambda: pad.histogram(X, [0, 1], (0, 1)), "leave out range"),
        (lambda: pad.histogram(X, [0, 2, 1]), "do not decrease"),
        (lambda: pad.histogram(X, [[0], [1, 2]]), "two or more edges"),
        (lambda: pad.histogram(X, X), r"bins.compute\(\)"),
        (lambda: pad.PoolPlugin("lots"), "size='lots' is not a size"),
        (lambda: pad.PoolPlugin("120%"), "more than all"),
        (lambda: pad.PoolPlugin("2GiB", max_size="1GiB"), "above max_size"),
        (lambda: pad.PoolPlugin(kind="arena"), "kind='arena'"),
        (lambda: pad.PoolPlugin(device="cuda"), "not a device"),
        (lambda: pad.PoolPlugin(upstream=np.zeros(9)), "a function that makes it"),
        (lambda: pad.PoolPlugin(kind="async", upstream=object), "takes no upstream"),
        (lambda: pad.cluster_stats("tcp://scheduler"), "give a distributed.Client"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(pa.PoolalgoError, match=message):
        call()


def test_calls_are_lazy_and_open_no_pool_on_the_client():
    x = X.map_blocks(lambda block: pytest.fail("a chunk was computed"), meta=X._meta)
    results = pad.sort(x), *pad.group_reduce(x, x), *pad.top_k(x, 1), pad.select(x, x), pad.histogram(x, 2, (0, 1))
    pad.PoolPlugin("50%", max_size="1TiB", device=7)
    assert all(isinstance(result, da.Array) for result in results) and not context.pools


def test_only_equal_calls_share_their_tasks():
    assert pad.sort(X).name == pad.sort(X).name != pad.sort(X, descending=True).name


def test_without_dask_the_import_names_the_extra():
    code = "import sys; sys.modules['dask'] = None; import poolalgo; print('core'); import poolalgo.distributed"
    done = run_python(code, check=False)
    assert done.stdout == "core\n" and 'pip install ".[dask]"' in done.stderr
