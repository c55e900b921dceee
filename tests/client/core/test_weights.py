import dataclasses
import json

import numpy as np
import pytest
import torch

import actfeed
from actfeed.errors import (
    ActfeedWarning,
    InvalidArgumentError,
    LimitError,
    MismatchError,
    NotFoundError,
)
from actfeed_server.engine.uploads import Uploads
from actfeed_server.rpc import lookups
from tests.daemons import serve
from tests.support import ids_of, rows_for, write_store

TOKENS = (np.arange(1000) % 997).astype(np.float32)
WINDOW = actfeed.Window(rows=300, block_rows=16, lanes=2)


def epoch_counts(feed, rows=1000):
    return np.bincount(np.concatenate(ids_of(feed)), minlength=rows)


@pytest.mark.parametrize("shuffle", [False, "global", WINDOW])
def test_rows_are_served_in_proportion_and_drawn_afresh_each_epoch(open_feed, shuffle):
    feed = open_feed(weights="token", shuffle=shuffle, where="row_id % 4 != 1", seed=3)
    due = TOKENS * (np.arange(1000) % 4 != 1)
    due *= 750 / due.sum()
    first, second = epoch_counts(feed), epoch_counts(feed)
    assert feed.num_rows == first.sum() == second.sum() == 750
    assert max(np.abs(first - due).max(), np.abs(second - due).max()) < 2
    assert not first[due == 0].any()
    assert (first != second).any()


@pytest.mark.parametrize("make", [np.array, torch.tensor, np.ndarray.tolist, lambda w: w * 4.0])
def test_numbers_give_the_batches_of_a_column_with_their_proportions(open_feed, make):
    options = {"subset": range(100, 900), "shuffle": WINDOW}
    by_name, given = (open_feed(weights=w, **options) for w in ("token", make(TOKENS)))
    assert by_name.fingerprint == given.fingerprint != open_feed(**options).fingerprint
    assert ids_of(given) == ids_of(by_name)


def test_a_weighted_feed_resumes_at_every_step_under_any_number_of_ranks(open_feed):
    options = {"weights": TOKENS**2, "shuffle": WINDOW, "batch_size": 300}
    whole = open_feed(**options)
    ranks = [open_feed(rank=rank, world_size=3, **options) for rank in range(3)]
    for step in range(7):
        state = json.loads(json.dumps(whole.state_dict()))
        for feed in ranks:
            feed.load_state_dict(state)
        shares = [row for feed in ranks for row in ids_of(feed.iter_steps(1))[0]]
        assert shares == ids_of(whole.iter_steps(1))[0] == whole.row_ids(step).tolist()


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ("token", TOKENS + 1, "saved with other weights"),
        ("token", None, "with weights, and this feed has none"),
        (None, "token", "saved without weights"),
    ],
)
def test_a_state_is_refused_under_other_weights(open_feed, saved, loading, message):
    with pytest.raises(MismatchError, match=message):
        open_feed(weights=loading).load_state_dict(open_feed(weights=saved).state_dict())


def test_a_restarted_daemon_is_sent_the_numbers_as_they_were(store, open_feed):
    weights, options = TOKENS.copy(), {"subset": range(900), "prefetch": 0, "timeout": 20}
    expected = ids_of(open_feed(weights=weights, **options).iter_steps(4))
    with serve({"acts": store}) as first:
        feed = open_feed(server=first.address, weights=weights, **options)
        served = ids_of(feed.iter_steps(2))
    weights[:] = 1
    with serve({"acts": store}, listen=first.address):
        assert served + ids_of(feed.iter_steps(2)) == expected


def test_ranks_upload_the_numbers_once(open_feed, monkeypatch):
    forms, put = [], Uploads.put
    monkeypatch.setattr(Uploads, "put", lambda *given: forms.append(given[2]) or put(*given))
    for rank in range(3):
        next(iter(open_feed(weights=TOKENS + 7, subset=range(7, 77), rank=rank, world_size=3)))
    assert sorted(forms) == ["bits", "float32"]


def test_moments_and_factors_are_of_the_rows_as_served(open_feed):
    weights = (np.arange(1000) < 10) * 1.0
    feed = open_feed(weights=weights, normalize="unit_mean_squared_norm")
    np.testing.assert_allclose(feed.moments("x").mean, rows_for(range(10)).mean(0))
    rows = torch.cat([batch["x"] for batch in feed])
    assert rows.square().sum(1).mean() == pytest.approx(1, rel=1e-4)


def test_numbers_made_before_an_append_fit_the_store_as_it_was(tmp_path):
    path = write_store(write_store(tmp_path / "s.zarr", 200), 100, mode="a")
    with serve({"s": path}) as daemon:
        options = {"server": daemon.address, "arrays": ["x", "row_id"], "weights": np.ones(200)}
        with actfeed.Feed("s", **options) as feed:
            assert epoch_counts(feed, 300).tolist() == [1] * 200 + [0] * 100
        with pytest.raises(InvalidArgumentError, match="each of the 250 rows in use"):
            actfeed.Feed("s", store_rows=250, **options)


def test_skewed_weights_are_served_from_less_memory_than_a_window(tmp_path):
    path = write_store(tmp_path / "s.zarr", 20_000, 512)
    weights = np.random.default_rng(0).lognormal(0, 3, 20_000)
    options = {"arrays": ["x", "row_id"], "weights": weights, "batch_size": 256}
    options["shuffle"] = actfeed.Window(rows=10_000, block_rows=16)
    with (
        serve({"s": path}, "12MiB") as daemon,
        actfeed.Feed("s", server=daemon.address, **options) as feed,
        pytest.warns(ActfeedWarning, match="chunks are read several times"),
    ):
        assert np.abs(epoch_counts(feed, 20_000) - weights / weights.mean()).max() < 2


def test_aligned_stores_share_weights_and_each_source_of_a_mixture_has_its_own(daemon):
    options = {"server": daemon.address, "arrays": "row_id", "batch_size": 100}
    with actfeed.Aligned({"a": "acts", "b": "acts"}, weights="token", **options) as feed:
        assert all(batch["a"].equal(batch["b"]) for batch in feed)
    with pytest.raises(MismatchError, match="different weights"):
        actfeed.Aligned({"a": "acts", "b": {"source": "acts", "weights": "token"}}, **options)
    sources = [{"source": "acts", "weights": np.arange(1000) == row} for row in (5, 8)]
    with actfeed.Mixture(sources, weights=[3, 1], **options) as feed:
        assert sorted(next(iter(feed)).tolist()) == [5] * 75 + [8] * 25


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "loss"}, NotFoundError, "the columns are 'token'"),
        ({"weights": "x"}, InvalidArgumentError, "needs one number a row"),
        ({"weights": ""}, InvalidArgumentError, "empty text"),
        ({"weights": []}, InvalidArgumentError, "has 0 entries"),
        ({"weights": np.ma.masked_less(TOKENS, 5)}, InvalidArgumentError, "masked array"),
        ({"weights": 0.5}, InvalidArgumentError, r"has shape \[\]"),
        ({"weights": ["a"] * 1000}, InvalidArgumentError, "one number for each row"),
        ({"weights": np.ones(9), "subset": range(9)}, InvalidArgumentError, "the 1,000 rows"),
        ({"weights": TOKENS - 1}, InvalidArgumentError, "is -1 in row 0"),
        ({"weights": "token", "where": "token == 0"}, InvalidArgumentError, "gives 0 to all 2"),
        ({"weights": "token", "unit": "items"}, InvalidArgumentError, "weights are for rows"),
        ({"weights": TOKENS, "follow": True}, InvalidArgumentError, "leave out follow=True"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(open_feed, options, error, message):
    with pytest.raises(error, match=message):
        open_feed(**options)


def test_weights_that_do_not_fit_the_budget_are_refused(tmp_path):
    path = write_store(tmp_path / "s.zarr", 300_000, 1, chunk_rows=4096)
    with serve({"s": path}, "4MiB") as daemon, pytest.raises(LimitError, match="the weights"):
        actfeed.Feed("s", server=daemon.address, weights="token")


def test_a_daemon_that_knows_no_weights_is_refused(open_feed, monkeypatch):
    known = lookups.feed_spec
    monkeypatch.setattr(
        lookups, "feed_spec", lambda spec: dataclasses.replace(known(spec), weights_column="")
    )
    with pytest.raises(MismatchError, match="too old to weight rows"):
        open_feed(weights="token")


def test_a_repr_names_the_weights(open_feed):
    assert "weights='token'" in repr(open_feed(weights="token"))
    assert "weights=<1,000 numbers>" in repr(open_feed(weights=TOKENS))
