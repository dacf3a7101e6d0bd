import numpy as np
import pytest

from poolalgo import distributed as pad
from tests.algorithms import data
from tests.distributed.clusters import ROWS, check, chunked, of_unknown_sizes, stable_order

pytestmark = pytest.mark.xdist_group("dask")

KEYS = data.few(np.random.default_rng(0), ROWS, "f4")
POSITIONS = np.arange(ROWS)


@pytest.mark.parametrize(("k", "largest"), [(0, True), (300, True), (300, False), (ROWS + 1, True)])
def test_top_k_breaks_ties_by_position(client, k, largest):
    order = stable_order(KEYS, largest)[:k]
    result = pad.top_k(chunked(KEYS), k, largest=largest)
    assert result[0].shape == result[1].shape == order.shape
    check(client, result, (KEYS[order], order))


def test_top_k_through_a_deep_tree_of_unknown_sizes(client):
    order = stable_order(KEYS, True)[:300]
    check(client, pad.top_k(of_unknown_sizes(chunked(KEYS, 70)), 300), (KEYS[order], order))


def test_select_by_a_function_of_the_columns(client):
    for least in (100, 4000, ROWS):  # Each threshold must be a graph of its own.
        kept = (KEYS > 0) & (least <= POSITIONS)
        result = pad.select((chunked(KEYS), chunked(POSITIONS)), lambda x, at, least=least: (x > 0) & (at >= least))
        check(client, result, (KEYS[kept], POSITIONS[kept]))


def test_select_rows_by_a_mask_with_other_chunks(client):
    rows, mask = np.arange(3 * ROWS).reshape(ROWS, 3), POSITIONS % 3 == 0
    check(client, pad.select(chunked(rows), chunked(mask, 999)), rows[mask])


def test_one_result_feeds_the_next_and_dask_itself(client):
    kept = pad.select(chunked(KEYS), lambda x: x > 0)
    check(client, -pad.sort(kept), -np.sort(KEYS[KEYS > 0]))


@pytest.mark.parametrize("bins", [(7, (-1, 2)), ([-2, -0.5, 0, 0, 3],)], ids=["equal", "edges"])
def test_histogram(client, bins):
    values = np.random.default_rng(1).normal(size=ROWS).astype("f4")
    counts = np.histogram(values, *bins)[0]
    check(client, pad.histogram(chunked(values), *bins), counts)
    check(client, pad.histogram(chunked(values.reshape(100, 50), 30).rechunk({1: 20}), *bins), counts)
