import numpy as np
import pytest
from scipy.stats import hypergeom

from actfeed_storage.order.mixing import distinct_by_window, expected_stretches, stretch_mixing
from actfeed_storage.order.rows import RowOrder
from actfeed_storage.order.selection import Prefix, from_user
from actfeed_storage.order.shuffle import Window


@pytest.mark.parametrize(
    "ids",
    [np.arange(5), np.arange(300_000), np.arange(700) ** 2, np.arange(90_000) ** 2 // 9000],
    ids=["tiny", "whole", "sparse", "repeated"],
)
@pytest.mark.parametrize("batch_size", [1, 5, 256])
def test_the_expectation_is_that_of_drawing_without_replacement(ids, batch_size):
    batch_size = min(batch_size, len(ids))
    sizes = np.unique(ids // 1024, return_counts=True)[1]
    exact = (1 - hypergeom.pmf(0, len(ids), sizes, batch_size)).sum()
    selection = from_user(ids, 1_000_000)
    assert expected_stretches(selection, batch_size) == pytest.approx(exact, rel=0.005)


def test_orders_are_ranked_by_how_well_they_mix():
    rows = Prefix(500_000)
    stored, narrow, exact = (
        stretch_mixing(RowOrder(rows, rows.count, 0, shuffle, 512), rows)
        for shuffle in (False, Window(rows=4096, block_rows=64, lanes=8), "global")
    )
    assert stored.mean == 1
    assert 50 < narrow.worst < narrow.mean < 72
    assert exact.ratio == pytest.approx(1, abs=0.03)


def test_each_window_is_counted_once_and_the_partial_batch_never():
    order = RowOrder(Prefix(1001), 1001, 0, Window(rows=200, block_rows=4, lanes=1), 50)
    assert distinct_by_window(order, lambda ids: ids) == [50] * 6
