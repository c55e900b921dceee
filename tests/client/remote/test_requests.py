"""What the client asks of a daemon."""

import numpy as np
import pytest

import actfeed
from actfeed._remote.link import Link
from tests.support import ids_of


@pytest.fixture
def sent(monkeypatch):
    """The messages of each kind of call."""
    calls, replies = {"Stream": [], "Gather": []}, Link.replies

    def noted(link, method, request, **options):
        if method == "Gather":
            calls[method].append(request)
        elif method == "Stream":
            request = (calls[method].append(message) or message for message in request)
        return replies(link, method, request, **options)

    monkeypatch.setattr(Link, "replies", noted)
    return calls


@pytest.mark.parametrize(
    ("world_size", "prefetch", "batches"), [(1, 4, 1), (8, 4, 8), (96, 4, 64), (8, 0, 1)]
)
def test_each_of_many_ranks_starts_with_as_many_batches_in_a_parcel(
    open_feed, sent, world_size, prefetch, batches
):
    feed = open_feed(rank=0, world_size=world_size, prefetch=prefetch)
    expected = [feed.row_ids(step)[: 96 // world_size].tolist() for step in range(12)]
    assert ids_of(feed.iter_steps(12)) == expected
    assert sent["Stream"][1].credit.batches == batches


def test_the_sources_of_a_mixture_go_by_their_own_shares(daemon, sent):
    options = {"weights": [1, 3], "batch_size": 64, "rank": 1, "world_size": 4}
    with actfeed.Mixture(["acts"] * 2, server=daemon.address, **options) as mixture:
        next(iter(mixture))
    assert {m.credit.batches for m in sent["Stream"] if m.HasField("credit")} == {4}


def test_a_large_gather_is_asked_for_in_small_requests(open_feed, sent):
    ids = np.arange(40_000) % 1000
    assert ids_of([open_feed().gather(ids)]) == [ids.tolist()]
    assert [len(request.row_ids) // 8 for request in sent["Gather"]] == [16_384, 16_384, 7232]
