import contextlib
import os
import resource

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_proto.errors import (
    CorruptDataError,
    InvalidArgumentError,
    LimitError,
    StoreExistsError,
)
from actfeed_storage.derived.subsets import list_subsets, load_subset, save_subset
from actfeed_storage.order.selection import from_sorted_ids
from actfeed_storage.read.opening import ReadOptions, open_store
from actfeed_storage.tools.convert import runs
from actfeed_storage.tools.convert.converting import convert_store
from actfeed_storage.tools.convert.shuffle import shuffle_order
from actfeed_storage.tools.convert.sources import Conversion
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.rows import WriteOptions
from tests.support import rows_for, write_store

SMALL = WriteOptions(chunk_rows=8, shard_rows=256)
TINY_MEMORY = 32 << 10
GOLDEN = [2075, 429, 1159, 1745]  # The first of 3,000 rows under seed 7, in every version.


@pytest.fixture
def source(tmp_path):
    return write_store(tmp_path / "in.zarr", 3000, shard_rows=512)


def convert(source, name="out.zarr", options=SMALL, task=None, **settings):
    """The new store's arrays, the store, and the notes."""
    notes = []
    task = Task(source.parent / name, options, note=notes.append, **(task or {}))
    convert_store(Conversion([str(source)], **settings), task)
    store = open_store(task.root)
    return (
        {name: store.reader(name).read_rows(0, store.rows) for name in store.arrays},
        store,
        notes,
    )


def assert_rows_come_from(got, ids):
    np.testing.assert_array_equal(got["source_row"], ids)
    np.testing.assert_array_equal(got["x"], rows_for(ids, got["x"].shape[1]))
    np.testing.assert_array_equal(got["token"], ids % 997)


def members(selection):
    return selection.select(np.arange(selection.count))


def interrupted(stage, at):
    """A `Task.stage` that stops one stage once `at` rows are done, as Ctrl-C would."""

    @contextlib.contextmanager
    def watch(label):
        def progress(done, total):
            if label == stage and done >= at:
                raise KeyboardInterrupt

        yield progress

    return {"stage": watch}


def test_a_copy_takes_a_new_layout_codec_and_type(source):
    options = WriteOptions(dtype="bfloat16", compression="zstd", chunk_rows=140, shard_rows=700)
    got, store, notes = convert(source, options=options)
    expected = rows_for(range(3000)).astype(got["x"].dtype)
    assert (got["x"].dtype.name, got["x"].tobytes()) == ("bfloat16", expected.tobytes())
    np.testing.assert_array_equal(got["token"], np.arange(3000, dtype="i4") % 997, strict=True)
    assert (store.arrays["x"].chunk_rows, store.manifest.compression) == (140, "zstd")
    assert (list(got), notes) == (["x", "token"], [])


def test_a_subset_and_a_filter_intersect_and_may_use_a_column_that_is_not_kept(source):
    ids = np.array([0, 5, 5, 5, 40, 996, 1002, 2999])
    save_subset(source, "some", from_sorted_ids(ids))
    got, _, _ = convert(source, subset="some", where="token < 41", arrays=["x"])
    assert list(got) == ["x", "source_row"]
    assert got["source_row"].tolist() == [0, 5, 5, 5, 40, 1002, 2999]
    np.testing.assert_array_equal(got["x"], rows_for(got["source_row"]))


@pytest.mark.parametrize(
    ("settings", "ends", "note"),
    [
        ({}, [3, 3, 5, 10], ""),
        ({"where": "token not in (1, 3, 4)"}, [2, 7], "2 of the 4 items change"),
        ({"seed": 0}, [], "the copy has none"),
    ],
)
def test_items_are_kept_or_their_loss_is_noted(tmp_path, settings, ends, note):
    with actfeed.Writer(tmp_path / "in.zarr", provenance={"model": "m"}) as writer:
        writer.append({"x": rows_for(range(10)), "token": np.arange(10)}, lengths=[3, 0, 2, 5])
    _, store, notes = convert(tmp_path / "in.zarr", **settings)
    assert (store.item_ends(store.items).tolist() if store.items else []) == ends
    assert note in "".join(notes) if note else not notes
    assert store.provenance["model"] == "m"


@pytest.mark.parametrize(
    "settings", [{}, {"where": "row_id >= 9"}, {"where": "row_id >= 9", "seed": 1}]
)
def test_stored_subsets_follow_their_rows(source, settings):
    subsets = {"odd": np.arange(1, 3000, 2), "repeats": np.array([2, 70, 70]), "head": np.arange(9)}
    for name, ids in subsets.items():
        save_subset(source, name, from_sorted_ids(ids))
    got, store, notes = convert(source, **settings)
    origins = got.get("source_row", np.arange(3000))
    for info in list_subsets(store):
        expected = subsets.pop(info.name)
        found = np.sort(origins[members(load_subset(store, info.name))])
        np.testing.assert_array_equal(found, expected[expected >= origins.min()])
    assert list(subsets) == (["head"] if settings else [])
    assert any("'head' has none" in note for note in notes) == bool(settings)


def test_a_shuffle_is_exact_and_depends_on_the_seed_but_not_on_the_memory(source):
    got, _, _ = convert(source, seed=7)
    order = got["source_row"]
    assert_rows_come_from(got, order)
    assert sorted(order) == list(range(3000))
    assert abs(np.corrcoef(order, np.arange(3000))[0, 1]) < 0.1
    assert order[:4].tolist() == GOLDEN
    assert_rows_come_from(convert(source, "tiny.zarr", seed=7, memory=TINY_MEMORY)[0], order)
    assert (convert(source, "other.zarr", seed=8)[0]["source_row"] != order).mean() > 0.99
    assert not list(source.parent.glob("*.shuffle"))


def test_hundreds_of_runs_are_merged_in_several_passes_with_few_files_open(tmp_path):
    source = write_store(tmp_path / "in.zarr", 9000, 16, chunk_rows=1, shard_rows=1023)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, limits[1]))
    try:
        got, _, _ = convert(source, options=WriteOptions(), seed=0, memory=6000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_rows_come_from(got, shuffle_order(9000, 0)(np.arange(9000)))


@pytest.mark.parametrize("stage", ["Shuffling", "Writing"])
@pytest.mark.parametrize("memory", [TINY_MEMORY * 7 // 8, TINY_MEMORY, 1 << 30])
def test_an_interrupted_shuffle_resumes_under_any_memory(source, stage, memory):
    order = convert(source, "whole.zarr", seed=3)[0]["source_row"]
    with pytest.raises(KeyboardInterrupt):
        convert(source, seed=3, memory=TINY_MEMORY, task=interrupted(stage, 1500))
    if memory >= TINY_MEMORY:  # The runs are used again, so the rows that they hold are not read.
        (source / "x/c/0/0").write_bytes(b"")
    assert_rows_come_from(convert(source, seed=3, memory=memory)[0], order)
    assert not list(source.parent.glob("*.shuffle"))


def test_a_copy_does_not_go_on_with_a_columns_new_values(source):
    with pytest.raises(KeyboardInterrupt):
        convert(source, seed=3, task=interrupted("Writing", 1500))
    actfeed.add_column(source, "token", np.full(3000, -1, np.int32), overwrite=True)
    with pytest.raises(StoreExistsError, match="source"):
        convert(source, seed=3)
    assert set(convert(source, seed=3, task={"overwrite": True})[0]["token"]) == {-1}


def test_runs_of_another_seed_are_not_used(source):
    with pytest.raises(KeyboardInterrupt):
        convert(source, seed=1, memory=TINY_MEMORY, task=interrupted("Shuffling", 1500))
    assert convert(source, seed=7, memory=TINY_MEMORY)[0]["source_row"][:4].tolist() == GOLDEN


@pytest.mark.parametrize("damage", [lambda data: data[:-99] + bytes(99), lambda data: data[:-8]])
def test_a_damaged_run_never_reaches_the_store(source, damage):
    with pytest.raises(KeyboardInterrupt):
        convert(source, seed=1, task=interrupted("Writing", 0))
    (run,) = source.parent.glob("out.zarr.shuffle/*.run")
    run.write_bytes(damage(run.read_bytes()))
    with pytest.raises(CorruptDataError, match="remove that folder"):
        convert(source, seed=1)


def test_a_run_is_searched_correctly_even_when_its_places_are_uneven(tmp_path):
    places = np.concatenate([np.arange(500), np.arange(99_500, 100_000)])
    run = runs.SortedRun(tmp_path / "a.run", len(places), 100_000, 2)
    run.write([np.stack([places, places], axis=1).astype(np.uint64)])
    for place in (100_000, 250, 99_999, 0, 50_000, 99_501):
        assert run.find(place) == np.searchsorted(places, place)


def test_a_finished_copy_is_left_alone_and_another_job_needs_overwrite(source):
    first = convert(source, seed=1)[1]
    (source / "x/c/0/0").rename(source.parent / "aside")
    assert convert(source, seed=1)[1].manifest == first.manifest
    with pytest.raises(StoreExistsError, match="seed is 1 there and 7 here"):
        convert(source, seed=7)
    (source.parent / "aside").rename(source / "x/c/0/0")
    assert convert(source, seed=7, task={"overwrite": True})[0]["source_row"][:4].tolist() == GOLDEN


@pytest.mark.parametrize("name", ["in.zarr", "in.zarr/copy", "link/copy", "in.zarr/x/..", "."])
def test_the_source_is_never_written_to(source, name):
    (source.parent / "link").symlink_to(source)
    with pytest.raises(InvalidArgumentError, match="choose a folder apart"):
        convert(source, name, task={"overwrite": True})
    assert open_store(source).rows == 3000


def test_a_folder_in_the_way_of_the_runs_is_left_alone(source):
    theirs = source.parent / "out.zarr.shuffle" / "mine.run"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    with pytest.raises(StoreExistsError, match="scratch="):
        convert(source, seed=7)
    got, _, _ = convert(source, seed=7, scratch=source.parent / "elsewhere")
    assert (got["source_row"][:4].tolist(), theirs.read_text()) == (GOLDEN, "mine")


def test_what_cannot_work_is_refused_before_anything_is_written(source):
    with pytest.raises(LimitError, match="memory"):
        convert(source, memory=1000)
    with pytest.raises(InvalidArgumentError, match="none of the 3,000 rows"):
        convert(source, where="token < 0")
    with pytest.raises(InvalidArgumentError, match="shard_rows"):
        convert(source, options=WriteOptions(chunk_rows=7, shard_rows=10), seed=0)
    assert list(source.parent.iterdir()) == [source]


def test_another_tools_nested_arrays_get_names_of_ours(tmp_path):
    group = zarr.open_group(tmp_path / "in.zarr", zarr_format=2)
    group.create_array("layers/0", data=rows_for(range(500)), chunks=(300, 5))
    group.create_array("token", data=np.arange(500), chunks=(77,))
    group.create_array("vocabulary", data=np.arange(9))
    got, _, notes = convert(tmp_path / "in.zarr", seed=0, memory=2 << 20)
    assert_rows_come_from({"x": got["layers.0"], **got}, got["token"])
    assert "'layers/0' is stored as 'layers.0'" in notes
    assert any("'vocabulary' is left out" in note for note in notes)


def test_views_of_three_axes_become_arrays(tmp_path):
    x = rows_for(range(60)).reshape(20, 3, 16)
    zarr.open_group(tmp_path / "in.zarr").create_array("acts", data=x, chunks=(7, 3, 16))
    got, _, _ = convert(tmp_path / "in.zarr", arrays=["acts[*]"])
    np.testing.assert_array_equal(got["acts"], x.reshape(60, 16))
    got, _, _ = convert(tmp_path / "in.zarr", "layer.zarr", arrays=["acts[2]"])
    np.testing.assert_array_equal(got["acts_2"], x[:, 2])


def test_subsets_survive_a_layer_view_and_their_loss_to_a_token_view_is_noted(tmp_path):
    with actfeed.Writer(tmp_path / "in.zarr") as writer:
        writer.append({"acts": rows_for(range(60)).reshape(20, 3, 16)})
    save_subset(tmp_path / "in.zarr", "some", from_sorted_ids(np.array([4, 9])))
    _, store, _ = convert(tmp_path / "in.zarr", arrays=["acts[1]"])
    assert members(load_subset(store, "some")).tolist() == [4, 9]
    _, store, notes = convert(tmp_path / "in.zarr", "tokens.zarr", arrays=["acts[*]"])
    assert (list_subsets(store), store.items) == ([], 20)
    assert "subsets are dropped" in notes[0]


def test_an_absent_chunk_is_an_error_unless_it_is_accepted(tmp_path):
    x = rows_for(range(1, 31))
    zarr.open_group(tmp_path / "in.zarr").create_array("x", data=x, chunks=(10, 16))
    (tmp_path / "in.zarr/x/c/1/0").unlink()
    with pytest.raises(CorruptDataError, match="--missing-chunks fill"):
        convert(tmp_path / "in.zarr")
    x[10:20] = 0
    got, _, _ = convert(tmp_path / "in.zarr", reading=ReadOptions(missing_chunks="fill"))
    np.testing.assert_array_equal(got["x"], x)


def test_a_half_done_shuffle_that_a_writer_marked_finished_resumes(source):
    order = convert(source, "whole.zarr", seed=3)[0]["source_row"]
    with pytest.raises(KeyboardInterrupt):
        convert(source, seed=3, task=interrupted("Writing", 1500))
    actfeed.Writer(source.parent / "out.zarr", mode="a").close()
    half = open_store(source.parent / "out.zarr")
    assert (half.finished, 0 < half.rows < 3000) == (True, True)
    assert_rows_come_from(convert(source, seed=3)[0], order)


def test_attributes_that_json_cannot_hold_are_kept_as_text(tmp_path):
    attributes = {"loss": float("nan"), "range": [0.5, float("inf")], "layer": 3}
    group = zarr.open_group(tmp_path / "in.zarr", mode="w", attributes=attributes)
    group.create_array("x", data=rows_for(np.arange(8), 4))
    _, store, notes = convert(tmp_path / "in.zarr")
    assert [store.provenance[name] for name in attributes] == ["NaN", [0.5, "Infinity"], 3]
    assert notes == ["NaN and infinity become text in the provenance's 'loss', 'range'"]
