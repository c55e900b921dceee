import pickle

import actfeed


def test_a_feed_says_what_it_reads_and_where_it_is(open_feed):
    feed = open_feed(where="token < 500", dtype="float16", normalize="standardize")
    list(feed.iter_steps(7))
    assert repr(feed) == (
        "<Feed 'acts', {'x': float16 [16], 'row_id': int64 []}, 503 rows, where='token < 500', "
        "normalize='standardize', batch_size=96, step=7, epoch=1>"
    )
    assert repr(pickle.loads(pickle.dumps(feed))).startswith("<copy of a feed that process ")


def test_a_closed_follower_is_described_without_its_daemon(store):
    feed = actfeed.NumpyFeed(store, follow=True, batch_size=10, rank=1, world_size=2)
    feed.close()
    assert repr(feed) == (
        f"<NumpyFeed '{store}', x float32 [16], following, batch_size=10, rank 1 of 2, "
        "step=0, epoch=0, closed>"
    )


def test_aligned_stores_and_mixtures_list_their_members(daemon):
    options = {"server": daemon.address, "batch_size": 40}
    each, end = "('acts', x float32 [16], 1,000 rows)", "batch_size=40, step=0, epoch=0>"
    with actfeed.Aligned({"a": "acts", "b": "acts"}, **options) as aligned:
        assert repr(aligned) == f"<Aligned a={each}, b={each}, {end}"
    with actfeed.Mixture(["acts"] * 2, weights=[3, 1], **options) as mixture:
        assert repr(mixture) == f"<Mixture 30 of {each} + 10 of {each}, {end}"


def test_a_writer_says_how_far_it_is(tmp_path):
    with actfeed.Writer(tmp_path) as writer:
        writer.append({"token": range(1200)})
        assert repr(writer) == f"<Writer of '{tmp_path}': 1,200 rows, open>"
    assert repr(writer) == f"<Writer of '{tmp_path}': 1,200 rows, closed>"
