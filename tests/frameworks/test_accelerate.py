import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import actfeed
from tests.ranks import forkserver, run_ranks
from tests.support import ids_of

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow


def accelerator_with(**options):
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


class Around(IterableDataset):
    def __init__(self, feed):
        self.feed = feed

    def __iter__(self):
        return self.feed.iter_steps(5)


@pytest.mark.parametrize("dispatch", [True, False])
def test_the_batch_that_is_read_ahead_does_not_count(open_feed, dispatch):
    feed, plain = open_feed(), open_feed()
    loader = accelerator_with(dispatch_batches=dispatch).prepare(DataLoader(feed, batch_size=None))
    assert ids_of(itertools.islice(loader, 3)) == ids_of(plain.iter_steps(3))
    for _ in range(2):
        for batch, expected in zip(loader, plain, strict=True):
            assert ids_of([batch]) == ids_of([expected])
            assert feed.state_dict() == plain.state_dict()
    assert feed.epoch == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes(open_feed, tmp_path, workers):
    pytest.importorskip("torchdata")

    def prepared():
        accelerator = accelerator_with(use_stateful_dataloader=True)
        loader = DataLoader(open_feed(), batch_size=None, num_workers=workers)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = prepared()
    first = ids_of(itertools.islice(loader, 3))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    assert first + ids_of(loader) == ids_of(open_feed())


def test_a_state_is_refused_while_accelerate_holds_an_unknown_number_of_batches(open_feed):
    feed = open_feed()
    batches = iter(accelerator_with().prepare(DataLoader(Around(feed), batch_size=None)))
    next(batches)
    with pytest.raises(ValueError, match="register_for_checkpointing"):
        feed.state_dict()
    assert len(list(batches)) == 4
    assert feed.state_dict()["batch"] == 5


def prepare_on_each_rank(store):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    accelerator = accelerator_with()
    assert accelerator.num_processes == 2
    with actfeed.Feed(store, arrays="row_id", batch_size=100) as feed:
        assert accelerator.prepare(feed) is feed
        spawning = {"num_workers": 1, "multiprocessing_context": forkserver()}
        for loader in (
            accelerator.prepare(DataLoader(feed, batch_size=None)),
            accelerator.prepare(DataLoader(feed, batch_size=None, **spawning)),
            accelerator.prepare(DataLoader(Around(feed), batch_size=None)),
            accelerator_with(dispatch_batches=False).prepare(DataLoader(feed)),
        ):
            with pytest.raises(ValueError, match=r"split that again.*no prepare"):
                next(iter(loader))
        assert feed.step == 0

    with actfeed.Feed(store, arrays="row_id", batch_size=100, world_size=1) as feed:
        batches = iter(accelerator.prepare(DataLoader(feed, batch_size=None)))
        first = next(batches)
        if accelerator.is_main_process:
            with pytest.raises(ValueError, match="has read ahead"):
                feed.state_dict()
        assert sorted(accelerator.gather(torch.cat([first, *batches])).tolist()) == [*range(1000)]


def test_two_processes_give_every_row_or_stop_with_the_remedy(store):
    run_ranks(2, prepare_on_each_rank, store)
