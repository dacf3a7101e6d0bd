"""The expected results that several families need, worked out without poolalgo."""

import itertools

import numpy as np

from tests.algorithms import data
from tests.algorithms.shared import each, leaves


def ranks(keys):
    """Python values that compare as the rows should."""
    with np.errstate(invalid="ignore"):
        columns = [(c.astype("f8") if data.is_float(c.dtype) else c).tolist() for c in leaves(keys)]
    return [tuple((1, 0) if x != x else (0, x) for x in row) for row in zip(*columns, strict=True)]


def stable_order(keys, descending=False):
    rows = ranks(keys)
    return np.array(sorted(range(len(rows)), key=rows.__getitem__, reverse=descending), "i8")


def in_order(keys, descending=False):
    order = stable_order(keys, descending)
    return each(lambda column: column[order], keys)


def running_sum(x):
    if data.is_float(x.dtype):
        return x.astype("f8").cumsum(-1).astype(x.dtype)
    return x.cumsum(-1, "u8" if x.dtype.kind == "u" else "i8")


def in_segments(scan, x, bounds):
    result = x.astype(scan(x[:1]).dtype)
    for begin, end in itertools.pairwise(bounds):
        if begin < end:
            result[begin:end] = scan(x[begin:end])
    return result


def by_column(function, rows):
    return np.stack([function(column) for column in rows.T], 1)


def sums_before(x):
    return np.concatenate([np.full_like(x, 7, shape=1), x]).cumsum(dtype=x.dtype)[:-1]


def compose(f, g):
    """Of two maps x -> a * x + b: associative, but not commutative."""
    return f[0] * g[0], f[1] * g[0] + g[1]


def composed(a, b, init):
    rows = itertools.accumulate(
        zip(a.tolist(), b.tolist(), strict=True), lambda f, g: [x % 2**32 for x in compose(f, g)], initial=init
    )
    return tuple(np.array(list(rows), "u4")[1:].T)
