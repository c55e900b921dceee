"""Followers of a store in a bucket, which is all that they share with its writer."""

import functools

import pytest

import actfeed
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.following import LAYOUT, append, in_background
from tests.support import ids_of


@pytest.fixture
def daemon(bucket_url, store):
    with serve({"live": bucket_url, "acts": store}) as running:
        yield running


@pytest.fixture
def follow(open_feed):
    return functools.partial(open_feed, source="live", batch_size=24, follow=True)


def rows_of(batches):
    return sorted(row for batch in ids_of(batches) for row in batch)


@pytest.mark.parametrize("keep", [None, pytest.param(38_000, marks=pytest.mark.slow)])
def test_followers_get_every_row_once(s3, bucket_url, follow, keep):
    rows, most = 1500 if keep else 200, 0

    def write():
        with actfeed.Writer(bucket_url, keep=keep, **LAYOUT) as writer:
            for _ in range(rows // 100):
                append(writer, 100)
                writer.commit()

    def watched(feed):
        nonlocal most
        for batch in feed:
            most = max(most, sum(s3.sizes(bucket_url.split("/", 3)[3] + "/x/c").values()))
            yield batch

    writing = in_background(write)
    feeds = [follow(seed=seed) for seed in range(2)]
    for served in [in_background(rows_of, watched(feed)) for feed in feeds]:
        assert served.result(200) == list(range(rows))
    writing.result(60)
    if keep:
        assert keep / 2 < most <= keep
        assert open_store(bucket_url).manifest.dropped
