import itertools

import pytest
from torch.utils.data import DataLoader

import actfeed
from tests.support import ids_of


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"follow": True}], ids=str)
def test_every_pass_is_the_whole_first_epoch(open_feed, options):
    feed, expected = open_feed(restart=True, **options), ids_of(open_feed(**options))
    unfinished = iter(feed)
    assert ids_of(itertools.islice(unfinished, 2)) == expected[:2]
    assert ids_of(feed) == ids_of(feed) == expected
    feed.seek(15)
    assert ids_of(feed) == expected
    assert ids_of(unfinished) == expected[2:]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_restart_too(open_feed, persistent):
    feed, expected = open_feed(restart=True), ids_of(open_feed())
    loader = DataLoader(feed, batch_size=None, num_workers=2, persistent_workers=persistent)
    next(iter(loader))
    assert ids_of(loader) == ids_of(loader) == expected


def test_a_mixture_restarts_as_a_whole(daemon):
    options = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 200}
    with actfeed.Mixture(["acts"] * 2, weights=[1, 3], restart=True, **options) as mixture:
        first = ids_of(mixture)
        assert len(first) == 6
        assert ids_of(mixture) == first
    with pytest.raises(ValueError, match="'restart' cannot differ"):
        actfeed.Mixture([{"source": "acts", "restart": True}], weights=[1], **options)
