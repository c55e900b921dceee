import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.order.rows import RowOrder, Share
from actfeed_storage.order.selection import Prefix, from_sorted_ids
from actfeed_storage.order.shuffle import Window
from actfeed_storage.order.weights import Weights
from tests.storage.order.test_order import epoch_of, shuffles


def weighted(values, shuffle, batch_size, seed=0, selection=None, total=None):
    selection = selection or Prefix(len(values))
    weights = Weights(selection, np.array_split(np.asarray(values), 3), "weights")
    return RowOrder(selection, total or len(values), seed, shuffle, batch_size, weights=weights)


@st.composite
def orders(draw):
    total = draw(st.integers(1, 600) | st.just(300_000))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ids = np.sort(rng.choice(total, draw(st.integers(1, min(total, 600))), draw(st.booleans())))
    values = rng.lognormal(0, draw(st.sampled_from([0, 1, 8])), len(ids))
    values[1:] *= rng.random(len(ids) - 1) < draw(st.sampled_from([0.05, 1]))
    batch_size = draw(st.integers(max(1, len(ids) // 20), 150))
    seed = draw(st.integers(0, 2**64 - 1))
    return (
        weighted(values, draw(shuffles), batch_size, seed, from_sorted_ids(ids), total),
        np.bincount(ids, values, total) * len(ids) / values.sum(),
    )


@settings(max_examples=40)
@given(orders(), st.integers(0, 3))
def test_an_epoch_holds_each_row_about_as_often_as_is_due(case, epoch):
    order, due = case
    ids = epoch_of(order, epoch)
    counts = np.bincount(ids, minlength=len(due))
    assert len(ids) == round(due.sum())
    assert np.abs(counts - due).max() < 2
    assert not counts[due == 0].any()
    drawn = order.rows_of(epoch)
    np.testing.assert_array_equal(np.sort(ids), drawn.select(np.arange(drawn.count)))
    np.testing.assert_array_equal(drawn.rank(np.arange(1, len(due) + 1)), counts.cumsum())


@settings(max_examples=40)
@given(orders(), st.integers(1, 5))
def test_any_ranks_share_of_any_batch_is_found_by_itself(case, world):
    order, _ = case
    whole = order.batches(1, 0, order.batch_count)
    for batch in {0, order.batch_count // 2, order.batch_count - 1}:
        shares = (Share(rank, rank + 1, world) for rank in range(world))
        joined = np.concatenate([order.batches(1, batch, batch + 1, s).ids for s in shares])
        np.testing.assert_array_equal(joined, whole.ids[whole.ends[batch] : whole.ends[batch + 1]])


@pytest.mark.parametrize("rows", [1, 7, 1000, 65_537])
@pytest.mark.parametrize("shuffle", ["global", Window(rows=999, block_rows=8, lanes=2)])
def test_equal_weights_serve_each_row_once(rows, shuffle):
    order = weighted(np.full(rows, 0.1), shuffle, 100)
    np.testing.assert_array_equal(np.sort(epoch_of(order)), np.arange(rows))


def test_over_epochs_even_the_lightest_rows_get_their_due():
    values = np.tile([0.02, 0.3, 0.0, 3.68], 25)
    order, epochs = weighted(values, False, 100), 1500
    counts = np.array([np.bincount(epoch_of(order, e), minlength=100) for e in range(epochs)])
    assert (np.abs(counts.mean(0) - values) <= 4 * np.sqrt(values.clip(0, 0.5) / epochs)).all()
    # Weights that repeat, as by position, do not make an epoch pick the same place in every period.
    assert np.corrcoef(counts[:, 1], counts[:, 5])[0, 1] < 0.1


def test_heavy_rows_that_lie_together_are_spread_over_the_epoch_and_read_by_blocks():
    values = np.where(np.arange(200_000) < 2000, 99.0, 1.0)
    order = weighted(values, Window(rows=20_000, block_rows=16, lanes=8), 1000)
    windows = epoch_of(order).reshape(10, -1)
    assert np.abs((windows < 2000).mean(axis=1) - 0.5).max() < 0.05
    assert max(np.bincount(window).max() for window in windows) < 20  # Of 50 in the epoch.
    assert max(len(np.unique(window // 16)) for window in windows) < 2 * 20_000 / 16


def test_the_order_never_changes():
    values = np.arange(5000) % 13 * (1 + 40 * (np.arange(5000) < 200)) / 7
    digest = hashlib.sha256()
    for shuffle in (False, "global", Window(rows=1000, block_rows=16, lanes=4)):
        digest.update(epoch_of(weighted(values, shuffle, 64, seed=3), 2).astype("<i8").data)
    assert digest.hexdigest()[:16] == "0f7a05de41af4e63"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 1, -0.5], "is -0.5 in row 30"),
        ([1, np.nan, 1], "is nan in row 20"),
        ([np.inf, 1, 1], "is inf in row 10"),
        ([0, 0, 0], "gives 0 to all 3 selected rows"),
        ([1e308, 1e308, 1], "scale the weights down"),
    ],
)
def test_weights_that_have_no_proportions_are_refused(values, message):
    with pytest.raises(InvalidArgumentError, match=message):
        weighted(values, False, 1, selection=from_sorted_ids(np.array([10, 20, 30])), total=40)
