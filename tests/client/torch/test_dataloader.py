import itertools
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import actfeed
from tests.ranks import forkserver
from tests.support import ids_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def loader_of(dataset, workers=2, method="fork", **options):
    if workers:
        options.update(multiprocessing_context=method, timeout=60)
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


def assert_refused(loader, message):
    """Runs to the end: workers that are left to the garbage collector take seconds to stop."""
    batches = iter(loader)
    for _ in range(max(1, loader.num_workers)):
        with pytest.raises(ValueError, match=message):
            next(batches)
    assert list(batches) == []


class Calls(IterableDataset):
    """A user's dataset around a feed. Being a generator, it reaches the feed only on `next`."""

    def __init__(self, function):
        self.function = function

    def __iter__(self):
        yield from self.function()


@pytest.mark.parametrize(
    ("workers", "method", "persistent"),
    [
        (0, None, False),
        (1, "fork", False),
        (3, "fork", False),
        (2, "fork", True),
        (1, "spawn", True),
        (2, forkserver(), False),
    ],
)
def test_each_pass_is_the_feeds_next_epoch(open_feed, store, workers, method, persistent):

    feed, plain = (open_feed(rank=1, world_size=2, server=None, source=store) for _ in "ab")
    assert ids_of(feed.iter_steps(2)) == ids_of(plain.iter_steps(2))  # Its thread runs at the fork.
    loader = loader_of(feed, workers, method, persistent_workers=persistent)
    for _ in range(3):
        torch.manual_seed(0)  # So the workers' seeds repeat.
        assert ids_of(loader) == ids_of(plain)
        assert feed.state_dict() == plain.state_dict()
    assert len(loader) == 11
    assert feed.stats()["rows"] == plain.stats()["rows"]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pass_cut_short_is_not_replayed_and_leaves_no_false_state(open_feed, persistent):
    feed, plain = open_feed(batch_size=20), open_feed(batch_size=20)
    loader = loader_of(feed, persistent_workers=persistent)
    for epoch in range(3):
        plain.seek(epoch=epoch)
        assert ids_of(itertools.islice(loader, 3)) == ids_of(plain.iter_steps(3))
        with pytest.raises(ValueError, match="part of the way"):
            feed.state_dict()
    feed.load_state_dict(plain.state_dict())
    assert ids_of(loader) == ids_of(plain)


def test_more_workers_than_batches_and_an_empty_slice(open_feed):
    feed, plain = (open_feed(batch_size=999, rank=0, world_size=2) for _ in "ab")
    batches = ids_of(loader_of(feed, 3))
    assert batches == ids_of(plain)
    assert list(map(len, batches)) == [499, 0]


def test_workers_that_run_out_of_order_still_give_each_batch_once(open_feed):
    feed = open_feed(batch_size=5)
    assert sorted(ids_of(loader_of(feed, in_order=False))) == sorted(
        ids_of(open_feed(batch_size=5))
    )


def test_a_dataset_around_a_feed_can_take_steps_and_seek(open_feed):
    feed, plain = open_feed(), open_feed()
    steps = loader_of(Calls(lambda: feed.iter_steps(13)), persistent_workers=True)
    assert ids_of(steps) + ids_of(steps) == ids_of(plain.iter_steps(26))
    assert ids_of(loader_of(Calls(lambda: feed.iter_steps(until=31)))) == ids_of(
        plain.iter_steps(5)
    )
    replay = loader_of(Calls(lambda: feed.seek(0) or feed))
    assert ids_of(replay) == ids_of(replay) == ids_of(open_feed())


def test_an_endless_pass_is_not_replayed(open_feed):
    feed = open_feed()
    loader = loader_of(Calls(feed.iter_steps))
    assert ids_of(itertools.islice(loader, 15)) == ids_of(open_feed().iter_steps(15))
    assert_refused(loader, r"call seek\(step\)")
    feed.seek(15)
    assert ids_of(itertools.islice(loader, 1)) == [feed.row_ids(15).tolist()]


def test_a_mixture_passes_through_workers(daemon):
    options = {"weights": [2, 1], "arrays": ["x", "row_id"], "batch_size": 96}
    mixture, plain = (actfeed.Mixture(["acts"] * 2, server=daemon.address, **options) for _ in "ab")
    with mixture, plain:
        assert ids_of(loader_of(mixture)) == ids_of(plain)


def test_what_a_worker_cannot_do_is_an_error_and_not_a_hang(open_feed):
    feed, closed = open_feed(), open_feed()
    next(iter(feed))
    closed.close()
    for dataset, workers, message in [
        (closed, 1, "closed"),
        (open_feed(device="meta"), 1, "leave device out"),
        (Calls(lambda: [feed.gather([0])]), 1, "another process opened"),
        (Calls(open_feed), 2, "give the same rows"),
        (Calls(open_feed), 1, "forked while its parent was reading"),
    ]:
        assert_refused(loader_of(dataset, workers), message)


def test_a_pickled_feed_holds_no_secret_and_reads_only_in_a_worker(open_feed):
    pickled = pickle.dumps(open_feed(token="sesame"))
    assert b"sesame" not in pickled
    with pytest.raises(ValueError, match="open a feed of its own"):
        iter(pickle.loads(pickled))


@pytest.mark.parametrize(("workers", "method"), [(0, None), (1, "fork"), (1, forkserver())])
def test_a_loader_that_would_stack_batches_is_refused(open_feed, workers, method):
    feed = open_feed()
    loader = DataLoader(feed, num_workers=workers, multiprocessing_context=method)
    with pytest.raises(ValueError, match="give it batch_size=None"):
        next(iter(loader))
    assert feed.step == 0


@pytest.mark.parametrize(("workers", "method"), [(0, None), (1, "fork")])
def test_feeds_added_together_keep_their_batches_or_are_refused(open_feed, workers, method):
    def three():
        return [open_feed(arrays="row_id", seed=seed) for seed in range(3)]

    first, second, third = three()
    chain = first + second + third
    stacking = DataLoader(chain, num_workers=workers, multiprocessing_context=method)
    assert_refused(stacking, "give it batch_size=None")
    expected = [batch.tolist() for feed in three() for batch in feed]
    assert [batch.tolist() for batch in loader_of(chain, workers, method)] == expected


def test_a_loader_may_batch_with_its_own_function_or_over_its_own_dataset(open_feed):
    plain = list(open_feed(arrays="row_id"))
    pairs = DataLoader(open_feed(arrays="row_id"), batch_size=2, collate_fn=torch.cat)
    assert torch.equal(next(iter(pairs)), torch.cat(plain[:2]))
    feed = open_feed(arrays="row_id")
    rows = DataLoader(Calls(lambda: itertools.chain.from_iterable(feed)), batch_size=500)
    assert torch.equal(torch.cat(list(rows)), torch.cat(plain))
