import collections
import hashlib
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from actfeed_storage.order.items import ItemOrder, Items
from actfeed_storage.order.permutation import Permutation, derive_key
from actfeed_storage.order.rows import RowOrder, Share
from actfeed_storage.order.selection import Prefix, from_sorted_ids
from actfeed_storage.order.shuffle import Window, resolve_shuffle

windows = st.builds(
    Window, rows=st.integers(1, 400), block_rows=st.integers(1, 40), lanes=st.integers(1, 9)
)
shuffles = st.sampled_from([False, "global"]) | windows | windows


@st.composite
def orders(draw):
    total = draw(st.integers(1, 600) | st.just(300_000))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.integers(1, min(total, 600)))
    kind = draw(st.sampled_from(["all", "some", "repeats"]))
    ids = np.arange(min(total, 600))
    if kind != "all":
        ids = np.sort(rng.choice(total, count, replace=kind == "repeats"))
    batch_size = draw(st.integers(max(1, len(ids) // 20), 150))
    seed = draw(st.integers(0, 2**64 - 1))
    return RowOrder(from_sorted_ids(ids), total, seed, draw(shuffles), batch_size), ids


def epoch_of(order, epoch=0):
    return order.batches(epoch, 0, order.batch_count).ids


@given(orders(), st.integers(0, 3))
def test_an_epoch_holds_each_selected_row_once(case, epoch):
    order, ids = case
    np.testing.assert_array_equal(np.sort(epoch_of(order, epoch)), ids)


@given(orders(), st.integers(1, 9))
def test_ranks_join_to_the_one_rank_batch(case, world):
    order, _ = case
    whole = order.batches(1, 0, order.batch_count)
    for rank in range(world):
        mine = order.batches(1, 0, order.batch_count, Share(rank, rank + 1, world))
        for batch, own in zip(
            np.split(whole.ids, whole.ends[1:-1]), np.split(mine.ids, mine.ends[1:-1]), strict=True
        ):
            low, high = rank * len(batch) // world, (rank + 1) * len(batch) // world
            assert own.tolist() == batch[low:high].tolist()


@given(orders())
def test_seeking_to_a_batch_gives_what_reading_up_to_it_does(case):
    order, _ = case
    singly = [order.batches(2, batch, batch + 1).ids for batch in range(order.batch_count)]
    np.testing.assert_array_equal(np.concatenate(singly), epoch_of(order, 2))


def test_seed_and_epoch_are_mixed_not_added():
    epochs = [
        tuple(epoch_of(RowOrder(Prefix(50), 50, seed, "global", 50), epoch))
        for seed in range(6)
        for epoch in range(6)
    ]
    assert len(set(epochs)) == 36


def test_lanes_read_different_blocks_in_near_equal_windows():
    order = RowOrder(Prefix(100_000), 100_000, 0, Window(rows=30_000, block_rows=10, lanes=4), 400)
    blocks = epoch_of(order).reshape(250, 4, 100) // 10
    assert sum(len(np.unique(blocks[:, lane])) for lane in range(4)) == 10_000
    ends = sorted({order.window_end(batch) for batch in range(250)})
    assert ends == [62, 125, 187, 250]
    assert [len(np.unique(part)) for part in np.split(blocks, ends[:-1])] == [2480, 2520] * 2


def test_a_huge_store_is_planned_without_a_pass_over_it():
    total = 10**13
    for shuffle in ("global", Window(rows=700_000, block_rows=64, lanes=8)):
        ids = RowOrder(Prefix(total), total, 0, shuffle, 4096).batches(3, 10**9, 10**9 + 1).ids
        assert len(np.unique(ids)) == 4096
        assert ids.min() < total // 50 < total - total // 50 < ids.max() < total


def test_true_means_global_only_while_the_selection_fits_the_default_window():
    default = Window(rows=1000, block_rows=16)
    assert resolve_shuffle(True, 1000, default) == "global"
    assert resolve_shuffle(True, 1001, default) == Window(rows=1000, block_rows=16, lanes=8)
    assert resolve_shuffle(Window(lanes=2), 5, default) == Window(rows=1000, block_rows=16, lanes=2)


GOLDEN_WINDOW = Window(rows=50_000, block_rows=48, lanes=8)


@pytest.mark.parametrize(
    ("total", "stride", "shuffle", "digest"),
    [
        (1000, 1, "global", "6c1b22f4cdc97646"),
        (3_000_017, 1, "global", "b1a3420b6aea6e7b"),
        (200_003, 1, GOLDEN_WINDOW, "314c75ba5d7a86e9"),
        (200_003, 3, GOLDEN_WINDOW, "9d36e593fc269785"),
        (10**10 + 7, 1, GOLDEN_WINDOW, "0e7251260867c7a4"),
        (10**10 + 7, 99_991, GOLDEN_WINDOW, "5c3c12fb3b4f220e"),
    ],
)
def test_the_order_never_changes(total, stride, shuffle, digest):
    selection = Prefix(total) if stride == 1 else from_sorted_ids(np.arange(0, total, stride))
    order = RowOrder(selection, total, 1234, shuffle, 100)
    ids = order.batches(2, order.batch_count - 5, order.batch_count).ids
    assert hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_every_permutation_of_a_tiny_set_is_equally_likely(n):
    seen = collections.Counter(
        tuple(Permutation(n, derive_key(seed))(np.arange(n))) for seed in range(3000)
    )
    assert len(seen) == math.factorial(n)
    assert stats.chisquare(list(seen.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [100_003, 2**20 + 1, 3_000_000, 2**33 + 5])
def test_a_large_permutation_shows_no_pattern(n):
    places = np.arange(100_000)
    values = Permutation(n, derive_key(1))(places)
    cells = values * 32 // n
    other_key = Permutation(n, derive_key(2))(places) * 32 // n
    for first, second in [
        (cells[:-1], cells[1:]),
        (cells[:-1024], cells[1024:]),
        (values[:-1] % 32, values[1:] % 32),
        (places % 32, values % 32),
        (places * 32 // len(places), cells),
        (cells, other_key),
    ]:
        table = np.bincount(first * 32 + second, minlength=1024).reshape(32, 32)
        assert 1e-4 < stats.chi2_contingency(table).pvalue < 1 - 1e-4


@pytest.mark.parametrize("n", [1, 77, 2**20 + 1])
def test_a_permutation_is_a_bijection_with_an_inverse(n):
    permutation = Permutation(n, 9)
    values = permutation(np.arange(n))
    assert 0 <= values.min() <= values.max() < n
    np.testing.assert_array_equal(permutation.inverse(values), np.arange(n))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60), shuffles, st.integers(1, 20))
def test_an_epoch_of_items_holds_each_item_whole_less_its_filtered_rows(lengths, shuffle, size):
    ends = np.cumsum(lengths)
    kept = np.flatnonzero(np.arange(ends[-1]) % 3)
    items, everything = Items(ends, from_sorted_ids(kept)), Prefix(len(ends))
    assert items.count_rows(everything) == len(kept)
    order = ItemOrder(items, everything, len(kept), 0, shuffle, size)
    batches = order.batches(0, 0, order.batch_count)
    served = np.split(batches.ids, np.cumsum(batches.item_rows)[:-1])
    stored = np.split(kept, np.searchsorted(kept, ends[:-1]))
    assert sorted(map(list, served)) == sorted(map(list, stored))
