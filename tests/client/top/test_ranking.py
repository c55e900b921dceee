"""`top_examples` against a plain sort of every row's strengths."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist

import actfeed
from actfeed._top import ranking
from tests.ranks import run_ranks
from tests.support import rows_for

FEATURES, K = 12, 5


def encode(x):
    """Features with many ties, and then one that fires on two rows and one that never does."""
    ids = x[:, :1].long()
    strengths = (ids * torch.arange(7, 7 + FEATURES - 2) * 37 % 101 - 60).float()
    return torch.cat([strengths, (ids > 997) * 0.5, -ids], dim=1)


def assert_is_the_top_of(top, ids, encode=encode):
    ids = torch.as_tensor(ids)
    density = (encode(torch.from_numpy(rows_for(ids))) > 0).double().mean(dim=0)
    torch.testing.assert_close(top.density, density)
    assert top.num_rows == len(ids)
    ids = ids.unique()
    strengths = encode(torch.from_numpy(rows_for(ids))).float().relu()
    values, places = strengths.T.sort(descending=True, stable=True)
    assert torch.equal(top.values, values[:, :K])
    assert torch.equal(top.row_ids, torch.where(values > 0, ids[places], -1)[:, :K])


@pytest.mark.parametrize(
    "options", [{}, {"seed": 1, "batch_size": 37}, {"shuffle": False}, {"batch_size": 4096}]
)
def test_the_result_is_the_same_in_any_order(open_feed, options):
    top = actfeed.top_examples(open_feed(arrays="x", **options), encode, k=K)
    assert_is_the_top_of(top, range(1000))
    assert top.row_ids[-2:].tolist() == [[998, 999, -1, -1, -1], [-1] * K]


def test_the_pass_is_whole_and_the_feed_stays_where_it_was(open_feed):
    feed = open_feed(drop_last=True, where="token > 99")
    steps = feed.iter_steps()
    next(steps)
    top = actfeed.top_examples(feed, lambda batch: encode(batch["x"]), k=K)
    assert_is_the_top_of(top, range(100, 997))
    assert torch.equal(next(steps)["row_id"], feed.row_ids(1))


def test_a_row_that_is_served_again_takes_one_place(open_feed):
    ids = [*range(300), *range(300), *[999] * 9]
    top = actfeed.top_examples(open_feed(arrays="x", subset=ids), encode, k=K)
    assert_is_the_top_of(top, ids)


def test_a_weighted_feed_is_searched_as_drawn(open_feed):
    feed = open_feed(weights=np.arange(1000) % 4)
    top = actfeed.top_examples(feed, lambda batch: encode(batch["x"]), k=K)
    assert_is_the_top_of(top, torch.cat([batch["row_id"] for batch in feed]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32])
def test_strengths_may_have_any_type(open_feed, dtype):
    top = actfeed.top_examples(open_feed(arrays="x"), lambda x: encode(x).to(dtype), k=K)
    assert_is_the_top_of(top, range(1000), lambda x: encode(x).to(dtype))


def test_values_and_indices_stand_for_the_dense_strengths(open_feed, monkeypatch):
    def dense(x):
        values, indices = encode(x).topk(3)
        return torch.zeros(len(x), FEATURES + 1).scatter(1, indices, values)

    monkeypatch.setattr(ranking, "_MOST_CONTENDERS", 20)
    feed = open_feed(arrays="x")
    top = actfeed.top_examples(feed, lambda x: encode(x).topk(3), k=K, features=FEATURES + 1)
    assert_is_the_top_of(top, range(1000), dense)


def test_what_is_held_stays_bounded_when_every_row_beats_the_last(monkeypatch):
    monkeypatch.setattr(ranking, "_MOST_CONTENDERS", 100)
    best, sizes = ranking.Ranking(FEATURES, K, torch.device("cpu")), []
    order = ranking._order
    monkeypatch.setattr(ranking, "_order", lambda a, b: sizes.append(len(a)) or order(a, b))
    for keys in torch.arange(1, 2001).split(500):
        best.add_batch(keys[:, None].float().expand(-1, FEATURES), None, keys)
    assert best.table()[1].tolist() == [[2000, 1999, 1998, 1997, 1996]] * FEATURES
    assert max(sizes) <= 2 * FEATURES * K + 100


def test_aligned_stores_and_followers_are_searched_too(daemon, open_feed):
    options = {"server": daemon.address, "arrays": "x", "batch_size": 96}
    with actfeed.Aligned({"a": "acts", "b": "acts"}, **options) as feed:
        top = actfeed.top_examples(feed, lambda batch: encode(batch["b"]), k=K)
    assert_is_the_top_of(top, range(1000))
    follower = open_feed(arrays="x", follow=True, span_rows=256)
    assert_is_the_top_of(actfeed.top_examples(follower, encode, k=K), range(1000))


def test_a_numpy_feeds_encoder_may_return_arrays(daemon):
    def numpy_encode(x):
        return encode(torch.tensor(x)).numpy().astype(ml_dtypes.bfloat16)

    with actfeed.NumpyFeed("acts", server=daemon.address, arrays="x") as feed:
        assert_is_the_top_of(actfeed.top_examples(feed, numpy_encode, k=K), range(1000))


def test_a_mixtures_rows_come_with_their_sources(daemon):
    halves = [{"source": "acts", "where": where} for where in ("row_id < 500", "row_id >= 500")]
    with actfeed.Mixture(
        halves, weights=[1, 1], server=daemon.address, arrays="x", batch_size=100
    ) as feed:
        top = actfeed.top_examples(feed, encode, k=K)
    assert_is_the_top_of(top, range(1000))
    assert torch.equal(top.source_ids, top.row_ids // 500)


def test_features_keep_their_numbers_when_picked(open_feed):
    top = actfeed.top_examples(open_feed(arrays="x"), encode, k=K)
    assert top[top.density < 0.01].features.tolist() == [10, 11]
    assert top[2:][np.array([3, 1])].features.tolist() == [5, 3]
    assert torch.equal(top[4].row_ids, top.row_ids[4:5])
    assert repr(top) == "<TopExamples: 12 features, top 5 of 1,000 rows, 1 never fired>"
    with pytest.raises(TypeError, match="save their row_ids"):
        pickle.dumps(top)


@pytest.mark.parametrize(
    ("encoder", "options", "message"),
    [
        (lambda x: x[:, None], {}, r"float32 \[96, 1, 16\].*flatten"),
        (lambda x: x.T, {}, "for a batch of 96 rows"),
        (lambda x: {"codes": x}, {}, "returned a dict"),
        (lambda x: (x, x), {}, "integer indices"),
        (lambda x: x.topk(2), {}, "give features="),
        (lambda x: x.topk(2), {"features": 3}, "from 0 to 2"),
        (lambda x: x, {"features": 3}, "16 features, not 3"),
        (lambda x: x[:, : len(x) // 10], {}, "4 features, not 9"),
        (lambda x: x * torch.nan, {}, "NaN"),
        (lambda x: x, {"k": 0}, "k .0. must be"),
        (torch.eye(16), {}, "give a function"),
    ],
)
def test_what_cannot_be_ranked_is_refused(open_feed, encoder, options, message):
    with pytest.raises(ValueError, match=message):
        actfeed.top_examples(open_feed(arrays="x"), encoder, **options)


def test_strengths_may_be_a_sparse_tensor(open_feed):
    top = actfeed.top_examples(open_feed(arrays="x"), lambda x: encode(x).to_sparse(), k=K)
    assert_is_the_top_of(top, range(1000))


def test_one_ranks_slice_is_not_taken_for_the_whole(open_feed):
    with pytest.raises(ValueError, match="split over 2 ranks, but 1 would pool"):
        actfeed.top_examples(open_feed(arrays="x", rank=0, world_size=2), encode)


def search_together(address):
    def feed(**options):
        return actfeed.Feed("acts", server=address, arrays="x", batch_size=111, **options)

    # The last batch has one row, so two of the three ranks get none of it.
    assert_is_the_top_of(actfeed.top_examples(feed(), encode, k=K), range(1000))
    pair = dist.new_group([0, 2])
    options = {"world_size": 1} if dist.get_rank() == 1 else {"group": pair}
    top = actfeed.top_examples(feed(**options), encode, k=K, group=options.get("group"))
    assert_is_the_top_of(top, range(1000))
    with pytest.raises(ValueError, match="slices of one feed"):
        actfeed.top_examples(feed(seed=dist.get_rank()), encode)
    with pytest.raises(ValueError, match="NaN or infinity"):
        actfeed.top_examples(feed(), lambda x: (x + 1) / (dist.get_rank() != 2))


@pytest.mark.slow
def test_ranks_pool_their_rows_and_fail_together(daemon):
    run_ranks(3, search_together, daemon.address)
