import numpy as np
import pytest
import torch

import actfeed
from actfeed import sparse
from tests.daemons import serve
from tests.support import ids_of, rows_for

LENGTHS = np.array([0, 3, 1, 0, 900, 12, 7, 0, 0, 40, 2, 130] * 10 + [0])
ENDS = np.cumsum(LENGTHS)
STORED = [list(range(end - length, end)) for end, length in zip(ENDS, LENGTHS, strict=True)]
WINDOW = actfeed.Window(rows=3000, block_rows=200, lanes=2)


def append(path, lengths, mode="x"):
    with actfeed.Writer(path, mode, chunk_rows=16) as writer:
        ids = writer.num_rows + np.arange(sum(lengths))
        writer.append({"x": rows_for(ids), "token": ids % 997}, lengths=lengths)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return append(tmp_path_factory.mktemp("items") / "s", LENGTHS)


@pytest.fixture
def items(path, open_feed):
    defaults = {"source": path, "server": None, "unit": "items", "batch_size": 7}
    return lambda **options: open_feed(**{**defaults, **options})


def items_of(batches):
    """For each batch, the row ids of each of its items."""
    listed = []
    for batch in batches:
        assert type(batch["x"]) is sparse.VarLenTensor
        (ids,) = ids_of([{name: value.feats for name, value in batch.items()}])
        listed.append([ids[part] for part in batch["x"].layout])
    return listed


def joined(batches):
    return [item for batch in batches for item in batch]


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("shuffle", [True, False, WINDOW])
def test_an_epoch_holds_every_item_whole_and_once(items, shuffle, transport):
    feed = items(shuffle=shuffle, transport=transport)
    batches = items_of(feed)
    assert [len(batch) for batch in batches] == [7] * 17 + [2]
    assert sorted(joined(batches)) == sorted(STORED)
    assert (joined(batches) == STORED) == (shuffle is False)
    assert feed.row_ids(3).tolist() == joined(batches[3])
    assert (feed.num_rows, len(feed)) == (ENDS[-1], 18)


@pytest.mark.parametrize("world_size", [2, 3, 9])
def test_ranks_share_a_batchs_items(items, world_size):
    ranks = [items_of(items(rank=r, world_size=world_size)) for r in range(world_size)]
    assert [joined(slices) for slices in zip(*ranks, strict=True)] == items_of(items())


def test_a_subset_counts_items_and_a_filter_drops_rows_inside_them(items):
    feed = items(subset=[4, 9, 9, 0], where="token % 2 == 0")
    kept = [[row for row in STORED[item] if row % 997 % 2 == 0] for item in (0, 4, 9, 9)]
    assert sorted(joined(items_of(feed))) == kept
    with pytest.raises(ValueError, match="has 121 items"):
        items(subset=np.ones(ENDS[-1], bool))


def test_a_prefix_holds_only_whole_items_and_rows_are_still_served(items, path, open_feed):
    assert sorted(joined(items_of(items(store_rows=500)))) == sorted(STORED[:4])
    assert sorted(joined(ids_of(open_feed(path, server=None)))) == list(range(ENDS[-1]))


def test_a_resume_survives_appended_items_even_empty_ones(tmp_path, items):
    path = append(tmp_path / "s", LENGTHS)
    feed = items(source=path, shuffle=WINDOW)
    items_of(feed.iter_steps(5))
    append(path, [0, 0], "a")
    append(path, [5, 0], "a")
    resumed = items(source=path)
    assert sum(map(len, items_of(resumed))) == len(LENGTHS) + 4
    resumed.load_state_dict(feed.state_dict())
    assert items_of(resumed.iter_steps(30)) == items_of(feed.iter_steps(30))


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
@pytest.mark.parametrize("memory", [400_000, 700_000])
def test_very_uneven_items_stay_within_a_small_budget(items, path, memory):
    with serve({"s": path}, memory) as daemon:
        batches = []
        for batch in items(source="s", server=daemon.address, batch_size=3):
            assert sum(daemon.engine.budget.usage()[1:4]) <= memory
            batches += items_of([batch])
    assert batches == items_of(items(batch_size=3))


def test_voxels_come_as_sparse_tensors_with_their_neighbours_ready(tmp_path, items, monkeypatch):
    lengths = [30, 0, 5, 60]
    rng = np.random.default_rng(0)
    cells = np.concatenate([rng.choice(125, length, replace=False) for length in lengths])
    coords = np.stack(np.unravel_index(cells, (5, 5, 5)), axis=1).astype(np.uint8)
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"x": rows_for(range(95)), "coords": coords}, lengths=lengths)
    feed = items(source=tmp_path / "s", neighbor_maps=[{"kernel_size": 3}], dtype=torch.float64)
    built, build = [], sparse.neighbor_map
    with monkeypatch.context() as patch:
        patch.setattr(sparse, "neighbor_map", lambda x, **how: built.append(build(x, **how)))
        (batch,) = feed
    x, ids = batch["x"], batch["row_id"].feats
    assert (type(x), x.batch_size, x.dtype) == (sparse.SparseTensor, 4, torch.float64)
    np.testing.assert_array_equal(x.feats, rows_for(ids))
    np.testing.assert_array_equal(x.coords[:, 1:], coords[ids])
    fresh = sparse.SparseTensor(x.feats, x.coords, x.layout)
    assert sparse.neighbor_map(batch["row_id"]) is built[0]
    assert torch.equal(built[0], sparse.neighbor_map(fresh))
    assert torch.equal(feed.gather(ids)["x"], x.feats)
