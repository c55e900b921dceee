import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import actfeed
from tests.daemons import serve
from tests.ranks import run_ranks
from tests.support import rows_for

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Joined with dots, as a checkpoint's keys are, these names run into each other.
ARRAYS = ["blocks.0", "blocks.0.shift", "row_id"]


def open_all(server, **options):
    options.update(server=server, arrays=ARRAYS, batch_size=50)
    pair = {"model.a": "s", "model.b": "s"}
    sources = ["s", {"source": "s", "where": "token < 99"}]
    return {
        "feed": actfeed.Feed("s", normalize="standardize", seed=-1, **options),
        "aligned": actfeed.Aligned(pair, normalize="mean_norm_sqrt_d", **options),
        "mixture": actfeed.Mixture(sources, weights=[3, 2], normalize="standardize", **options),
    }


def unbroken(server):
    """The batches of steps 6 to 11, and the partial batch of one row."""
    readers = open_all(server, world_size=1)
    partial = list(readers["feed"])[-1]
    readers["feed"].seek(0)
    return {key: list(reader.iter_steps(12))[6:] for key, reader in readers.items()}, partial


def mine(batch):
    if isinstance(batch, dict):
        return {key: mine(value) for key, value in batch.items()}
    rank, size = dist.get_rank(), dist.get_world_size()
    return batch[rank * len(batch) // size : (rank + 1) * len(batch) // size]


def blank(batch):
    if isinstance(batch, dict):
        return {key: blank(value) for key, value in batch.items()}
    return torch.zeros_like(batch)


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def save(server, folder):
    readers = open_all(server)
    feed = readers["feed"]
    batches = {"partial": feed.as_global(list(feed)[-1])}  # Rank 0's slice is empty.
    feed.seek(0)
    for key, reader in readers.items():
        batches[key] = reader.as_global(list(reader.iter_steps(7))[-1])
    dcp.save({**readers, "batches": batches}, checkpoint_id=folder / "sync")
    dcp.async_save({**readers, "batches": batches}, checkpoint_id=folder / "async").result()


def load(server, folder):
    expected, partial = unbroken(server)
    for kind in ("sync", "async"):
        readers = open_all(server)
        batches = {key: readers[key].as_global(blank(mine(expected[key][0]))) for key in readers}
        batches["partial"] = blank(partial)
        dcp.load({**readers, "batches": batches}, checkpoint_id=folder / kind)
        assert_same(batches["partial"], partial)
        for key, reader in readers.items():
            assert_same([batches[key], *reader.iter_steps(until=12)], [*map(mine, expected[key])])

    # Columns split in two, and rows in two swapped pieces, in a tensor larger than the batch.
    whole, half = expected["feed"][0]["blocks.0"], 8 * (dist.get_rank() % 2)
    local, wanted = torch.full((2, 64, 10), -1.0)
    wanted[1:31, 2:], wanted[40:60, :8] = whole[20:, half : half + 8], whole[:20, half : half + 8]
    places = [(20, half), (0, half)], [(1, 2), (40, 0)], [(30, 8), (20, 8)]
    padded = actfeed.Pieces(local, (50, 16), *places).as_tensor()
    dcp.load({"batches": {"feed": {"blocks.0": padded}}}, checkpoint_id=folder / "sync")
    assert_same(local, wanted)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("checkpoints"), np.arange(401)
    with actfeed.Writer(folder / "s") as writer:
        writer.append({ARRAYS[0]: rows_for(ids), ARRAYS[1]: -rows_for(ids, 4), "token": ids})
    with serve({"s": folder / "s"}) as daemon:
        run_ranks(2, save, daemon.address, folder)
        yield daemon.address, folder


@pytest.mark.parametrize("world_size", [3, 1])
@pytest.mark.slow
def test_feeds_and_batches_saved_on_two_ranks_load_on_any_number(saved, world_size):
    run_ranks(world_size, load, *saved)


def test_a_checkpoint_of_another_order_is_refused(saved):
    server, folder = saved
    feed = actfeed.Feed("s", server=server, arrays=ARRAYS, batch_size=50, normalize="standardize")
    with feed, pytest.raises(actfeed.Error, match="this feed has seed=0"):
        dcp.load({"feed": feed}, checkpoint_id=folder / "sync")


def test_a_marked_batch_has_the_four_fields_and_is_still_the_local_tensor(open_feed):
    feed = open_feed(arrays="x", rank=1, world_size=3)
    batch = next(iter(feed))
    marked = feed.as_global(batch)
    assert (marked.global_shape, marked.global_offsets) == ((96, 16), ((32, 0),))
    assert (marked.local_offsets, marked.local_sizes) == (((0, 0),), ((32, 16),))
    assert (marked.size(), marked.size(0), marked.data_ptr()) == ((32, 16), 32, batch.data_ptr())
    assert not hasattr(batch, "global_shape")
    assert not hasattr(marked + 1, "global_shape")
    with pytest.raises(ValueError, match="5 rows, but rank 1 holds 32 of this batch of 96"):
        feed.as_global(batch[:5])


def save_async_with_a_writer(state, checkpoint_id):
    """A FileSystemWriter's own staging drops the marks, so the docs say to name a stager."""
    stager = DefaultStager(StagingOptions(False, False, False, False))
    writer = dcp.FileSystemWriter(checkpoint_id)
    dcp.async_save(state, storage_writer=writer, async_stager=stager).result()
    stager.close()


@pytest.mark.parametrize("save", [dcp.save, save_async_with_a_writer])
def test_padding_is_not_saved(tmp_path, save):
    local = np.arange(12.0).reshape(6, 2)
    pieces = actfeed.Pieces(local, (3, 2), [(1, 0), (0, 0)], [(0, 0), (5, 0)], [(2, 2), (1, 2)])
    save({"x": pieces.as_tensor()}, checkpoint_id=tmp_path)
    loaded = {"x": torch.zeros(3, 2, dtype=torch.float64)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert loaded["x"].tolist() == local[[5, 0, 1]].tolist()
