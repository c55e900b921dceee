"""`Mixture` and `Aligned` with unit="items"."""

import contextlib
import json

import numpy as np
import pytest
import torch
import zarr

import actfeed
from actfeed import sparse
from actfeed.errors import MismatchError
from tests.daemons import serve
from tests.support import ids_of, rows_for

LENGTHS = {"short": [0, 3, 1, 0, 2, 5] * 3, "long": [20, 0, 7, 31] * 8}
LENGTHS |= {"narrow": LENGTHS["short"], "shifted": [0, 3, 1, 0, 3, 4] * 3, "fewer": [11] * 3}
LENGTHS |= {f"{name}-grids": LENGTHS[name] for name in ("short", "long")}
OPTIONS = {"unit": "items", "arrays": ["x", "row_id"], "batch_size": 8}
MIXED = {**OPTIONS, "arrays": ["x", "row_id", "source_id"], "weights": [3, 5]}


def coords_for(ids):
    return np.stack(np.unravel_index(np.asarray(ids, np.int64) % 64, (4, 4, 4)), axis=1)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    for name, lengths in LENGTHS.items():
        ids = np.arange(sum(lengths))
        rows = {"x": rows_for(ids, 4 if name == "narrow" else 16), "token": ids}
        with actfeed.Writer(folder / name) as writer:
            writer.append(
                rows | ({"coords": coords_for(ids)} if "grids" in name else {}), lengths=lengths
            )
    group = zarr.open_group(folder / "folded", mode="w")
    group.create_array("x", data=rows_for(np.arange(60)).reshape(12, 5, 16), chunks=(1, 5, 16))
    with serve({name: folder / name for name in [*LENGTHS, "folded"]}) as daemon:
        yield daemon.address


@pytest.fixture
def opened(address):
    with contextlib.ExitStack() as stack:
        yield lambda kind, given, **options: stack.enter_context(
            kind(given, server=address, **options)
        )


def items_of(batch):
    """The row ids of each item, once its rows are found to be right."""
    (ids,) = ids_of([{name: batch[name].feats for name in ("x", "row_id")}])
    assert batch["x"].layout == batch["row_id"].layout
    return [ids[rows] for rows in batch["x"].layout]


def mixed_items(batches):
    return [list(zip(b["source_id"].tolist(), items_of(b), strict=True)) for b in batches]


@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_step_holds_that_step_of_each_source_item_by_item(opened, prefetch):
    sources = [
        {"source": "short", "seed": 1},
        {"source": "long", "seed": 2, "where": "token % 3 > 0"},
    ]
    mixture = opened(actfeed.Mixture, sources, **MIXED, prefetch=prefetch)
    assert (mixture.counts, len(mixture)) == ((3, 5), 6)
    steps = mixed_items(mixture.iter_steps(14))
    for index, source in enumerate(sources):
        options = {**OPTIONS, **source, "batch_size": mixture.counts[index]}
        alone = opened(actfeed.Feed, options.pop("source"), **options)
        own = [[rows for at, rows in step if at == index] for step in steps]
        assert own == list(map(items_of, alone.iter_steps(14)))
    for number, step in enumerate(steps):
        assert [at for at, _ in step] == [1, 0, 1, 0, 1, 1, 0, 1]
        pairs = torch.stack(mixture.row_ids(number), dim=1).tolist()
        assert pairs == [[at, row] for at, rows in step for row in rows]


@pytest.mark.parametrize("names", [["short", "long"], ["short-grids", "long-grids"]])
@pytest.mark.parametrize("world_size", [3, 9])
def test_ranks_join_to_the_one_rank_batch_after_a_resume(opened, names, world_size):
    whole = opened(actfeed.Mixture, names, **MIXED)
    whole.seek(4)
    state, slices = json.loads(json.dumps(whole.state_dict())), []
    expected = mixed_items(whole.iter_steps(4))
    for rank in range(world_size):
        with opened(actfeed.Mixture, names, **MIXED, rank=rank, world_size=world_size) as own:
            own.load_state_dict(state)
            slices.append(mixed_items(own.iter_steps(4)))
            assert own.state_dict() == whole.state_dict()
    assert [[i for own in step for i in own] for step in zip(*slices, strict=True)] == expected
    with pytest.raises(MismatchError, match="unit='items'"):
        opened(actfeed.Mixture, names, **{**MIXED, "unit": "rows"}).load_state_dict(state)


def test_mixed_grids_share_their_coordinates_and_have_their_neighbours_ready(opened, monkeypatch):
    built, build = [], sparse.neighbor_map
    monkeypatch.setattr(sparse, "neighbor_map", lambda x, **how: built.append(build(x, **how)))
    options = {**MIXED, "neighbor_maps": [{"kernel_size": 3}], "prefetch": 0}
    batch = next(iter(opened(actfeed.Mixture, ["short-grids", "long-grids"], **options)))
    x, items = batch["x"], items_of(batch)
    expected = [[at, *xyz] for at, rows in enumerate(items) for xyz in coords_for(rows).tolist()]
    assert (type(x), x.batch_size, x.coords.tolist()) == (sparse.SparseTensor, 8, expected)
    (ready,) = built
    assert build(batch["row_id"]) is ready
    assert torch.equal(ready, build(sparse.SparseTensor(x.feats, x.coords, x.layout)))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_items_are_joined_on_their_device(opened, device):
    names = ["short", "long"]
    there, here = (
        next(iter(opened(actfeed.Mixture, names, **MIXED, device=d))) for d in (device, None)
    )
    assert {value.device.type for value in there.values()} == {device}
    assert there["x"].layout == here["x"].layout
    torch.testing.assert_close(there["x"].feats, here["x"].feats.to(device))


def test_normalize_weighs_the_sources_by_their_rows_in_a_batch(opened):
    options = {**MIXED, "weights": [18, 32], "batch_size": 50, "normalize": "standardize"}
    (batch,) = opened(actfeed.Mixture, ["short", "long"], **options)  # Every item, once.
    x = batch["x"].feats
    torch.testing.assert_close(x.mean(0), torch.zeros(16), atol=1e-4, rtol=0)
    torch.testing.assert_close(x.var(0, correction=0), torch.ones(16), atol=1e-4, rtol=0)


def test_the_sequences_of_a_view_mix_with_items(opened):
    view = {"source": "folded", "arrays": {"x": "x[*]", "row_id": "row_id"}}
    mixture = opened(actfeed.Mixture, [view, "long"], **MIXED)
    (step,) = mixed_items(mixture.iter_steps(1))
    assert [len(rows) for at, rows in step if at == 0] == [5] * 3
    assert mixture.row_ids(0)[1].tolist() == [row for _, rows in step for row in rows]


def test_aligned_stores_give_the_same_items_and_resume_and_mix(opened):
    stores, ranks = {"a": "short", "b": "narrow"}, {"rank": 1, "world_size": 2}
    aligned = opened(actfeed.Aligned, stores, **OPTIONS, **ranks)
    expected = list(map(items_of, opened(actfeed.Feed, "short", **OPTIONS, **ranks)))
    assert [len(items) for items in expected] == [4, 4, 1]
    assert [(items_of(b["a"]), items_of(b["b"])) for b in aligned] == [(i, i) for i in expected]
    resumed = opened(actfeed.Aligned, stores, **OPTIONS)
    resumed.load_state_dict(aligned.state_dict())
    assert next(iter(resumed))["b"]["row_id"].feats.tolist() == aligned.row_ids(2).tolist()

    mixture = opened(actfeed.Mixture, [{"source": stores}] * 2, **MIXED)
    batch = next(iter(mixture))
    assert items_of(batch["a"]) == items_of(batch["b"])
    assert batch["b"]["row_id"].feats.tolist() == mixture.row_ids(0)[1].tolist()


def test_items_that_do_not_fit_together_are_refused(opened):
    for kind, given, options, message in [
        (actfeed.Aligned, {"a": "short", "b": "shifted"}, OPTIONS, "item 4 has other rows in 'b'"),
        (actfeed.Aligned, {"a": "short", "b": "fewer"}, OPTIONS, "18 and 3 items"),
        (actfeed.Mixture, ["short", "long-grids"], MIXED, "source 1 gives .* at coords"),
        (actfeed.Mixture, ["short", "fewer"], MIXED, "give 5 items to each batch, but selects 3"),
    ]:
        with pytest.raises(actfeed.Error, match=message):
            opened(kind, given, **options)
