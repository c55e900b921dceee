import copy
import itertools

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset

import actfeed
from tests.ranks import forkserver, run_ranks
from tests.support import ids_of, write_store

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'"),
]


def loader_of(dataset, workers=2, **options):
    timeout = 120 if workers else 0
    return StatefulDataLoader(
        dataset, batch_size=None, num_workers=workers, timeout=timeout, **options
    )


def epochs(loader):
    while True:
        yield from loader


def take(loader, count):
    return ids_of(itertools.islice(epochs(loader), count))


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 1},
        {"workers": 3},
        {"workers": 2, "persistent_workers": True},
        {"workers": 2, "snapshot_every_n_steps": 3},
    ],
    ids=str,
)
def test_a_state_from_any_step_resumes_exactly(open_feed, options):
    expected = take(open_feed(batch_size=220), 17)  # An epoch has five batches.
    loader = loader_of(open_feed(batch_size=220), **options)
    states = [copy.deepcopy(loader.state_dict())]
    for batch, ids in zip(epochs(loader), expected[:11], strict=False):
        assert ids_of([batch]) == [ids]
        states.append(copy.deepcopy(loader.state_dict()))
    for done, state in enumerate(states):
        resumed = loader_of(open_feed(batch_size=220), **options)
        resumed.load_state_dict(state)
        assert take(resumed, 6) == expected[done : done + 6], done


@pytest.mark.parametrize("options", [{"workers": 0}, {}, {"persistent_workers": True}], ids=str)
def test_a_state_from_between_epochs_starts_the_next(open_feed, options):
    plain, loader = open_feed(), loader_of(open_feed(), **options)
    assert ids_of(loader) == ids_of(plain)
    resumed = loader_of(open_feed(), **options)
    resumed.load_state_dict(loader.state_dict())
    assert ids_of(resumed) == ids_of(plain)


def test_resuming_again_and_again_replays_nothing(open_feed):
    state, seen = {}, []
    for count in (23, 1, 4, 2):
        feed = open_feed(batch_size=20)
        loader = loader_of(feed, 3, multiprocessing_context=forkserver())
        loader.load_state_dict(state)
        seen += take(loader, count)
        state = loader.state_dict()
    assert seen == take(open_feed(batch_size=20), 30)
    assert feed.stats()["batches"] < 20


def test_workers_resume_over_the_rows_that_the_state_pinned(tmp_path):
    path, options = write_store(tmp_path / "a.zarr"), {"arrays": ["x", "row_id"], "batch_size": 96}
    with actfeed.Feed(path, **options) as feed:
        loader, expected = loader_of(feed), take(feed, 14)
        feed.seek(0)
        take(loader, 3)
        state = loader.state_dict()
    write_store(path, mode="a")
    with actfeed.Feed(path, **options) as feed:
        loader = loader_of(feed)
        loader.load_state_dict(state)
        assert take(loader, 11) == expected[3:]


def test_workers_refuse_the_state_of_another_order(open_feed):
    loader, other = loader_of(open_feed()), loader_of(open_feed(seed=1))
    take(loader, 3)
    other.load_state_dict(loader.state_dict())
    with pytest.raises(actfeed.errors.MismatchError, match="saved with seed=0"):
        iter(other)


class Around(IterableDataset):
    def __init__(self, feed, batches):
        self.feed, self.batches = feed, batches
        self.state_dict, self.load_state_dict = feed.state_dict, feed.load_state_dict

    def __iter__(self):
        return self.batches(self.feed)


def test_a_dataset_around_a_feed_resumes_or_is_refused(open_feed):
    def endless():
        return loader_of(Around(open_feed(), actfeed.Feed.iter_steps))

    def late(feed):
        yield from feed

    loader, resumed = endless(), endless()
    first = take(loader, 13)
    resumed.load_state_dict(loader.state_dict())
    assert first + take(resumed, 12) == ids_of(open_feed().iter_steps(25))
    with pytest.raises(ValueError, match=r"return iter\(feed\)"):
        iter(loader_of(Around(open_feed(), late)))


def resume_on_each_rank(store, state):
    with actfeed.Feed(store, arrays=["x", "row_id"], batch_size=96) as feed:
        loader = loader_of(feed)
        loader.load_state_dict(state)
        both = [None, None]
        dist.all_gather_object(both, take(loader, 5))
        assert [a + b for a, b in zip(*both, strict=True)] == [
            feed.row_ids(step).tolist() for step in range(3, 8)
        ]


def test_one_process_saves_and_two_resume(open_feed, store):
    loader = loader_of(open_feed(source=store, server=None))
    take(loader, 3)
    run_ranks(2, resume_on_each_rank, store, loader.state_dict())
