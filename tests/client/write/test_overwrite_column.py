import contextlib
import json
import os
import shutil
import threading

import numpy as np
import pytest
import tensorstore
import torch
import zarr

import actfeed
from actfeed.errors import MismatchError, StorageError, StoreExistsError
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.storage.write.helpers import read, snapshot
from tests.support import ids_of, rows_for, run_cli, write_store

ROWS = 5000
OLD = (np.arange(ROWS) % 7).astype(np.float32)
NEW = OLD[::-1] + 10
USES = [{"arrays": "loss"}, {"where": "loss > 3"}, {"weights": "loss"}]


@pytest.fixture
def path(tmp_path):
    path = write_store(tmp_path / "s.zarr", ROWS, shard_rows=2048)
    actfeed.add_column(path, "loss", OLD, overwrite=True)
    return path


@pytest.fixture
def feed(path):
    with serve({"s": path}) as daemon, contextlib.ExitStack() as stack:
        defaults = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 500}
        yield lambda **options: stack.enter_context(actfeed.Feed("s", **{**defaults, **options}))


def overwrite(path, values, **options):
    actfeed.add_column(path, "loss", values, overwrite=True, **options)


def version(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["actfeed"]["format_version"]


def shard_files(path):
    return [
        file for file in (path / "loss").rglob("*") if file.is_file() and file.name[-1].isdigit()
    ]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_reader_gets_the_newest_values_and_the_old_ones_are_removed(tmp_path, compression):
    path = write_store(tmp_path, ROWS, shard_rows=2048, compression=compression)
    overwrite(path, OLD)
    assert version(path) == 1
    for values in (NEW, NEW.astype(np.int8), OLD > 2):
        overwrite(path, values)
        spec = {"driver": "zarr3", "kvstore": f"file://{path}/loss"}
        others = zarr.open_group(path)["loss"][:], tensorstore.open(spec).result().read().result()
        for found in (read(path, "loss"), *others):
            np.testing.assert_array_equal(found, values, strict=True)
        assert (version(path), len(shard_files(path))) == (2, 3)
        assert run_cli("verify", path).code == 0


def test_a_column_in_a_bucket_is_overwritten(bucket_url):
    write_store(bucket_url, ROWS, shard_rows=2048)
    overwrite(bucket_url, OLD)
    for values in (NEW, OLD, NEW + 1):
        reader = open_store(bucket_url).reader("loss")
        overwrite(bucket_url, values)
        np.testing.assert_array_equal(read(bucket_url, "loss"), values)
        with pytest.raises(MismatchError, match="has been overwritten"):
            reader.read_rows(0, ROWS)


def test_an_overwritten_column_grows_with_its_store(path):
    actfeed.add_column(path, "token", np.zeros(ROWS, np.int8), overwrite=True)
    overwrite(path, NEW)
    with actfeed.Writer(path, "a") as writer:
        writer.append({"x": rows_for([ROWS]), "token": np.int8([1]), "loss": np.float32([-1])})
    assert read(path, "loss").tolist() == [*NEW, -1]
    assert read(path, "token").tolist() == [0] * ROWS + [1]


def test_names_come_and_go_with_the_values(path):
    overwrite(path, ["b", "a"] * (ROWS // 2))
    overwrite(path, ["c", "a"] * (ROWS // 2))
    assert open_store(path).names == {"loss": ("c", "a")}
    overwrite(path, OLD)
    assert (open_store(path).names, open_store(path).open_names) == ({}, ())


def test_only_a_column_is_overwritten_and_only_on_request(path):
    before = snapshot(path)
    with pytest.raises(StoreExistsError, match="or pass overwrite=True"):
        actfeed.add_column(path, "loss", NEW)
    with pytest.raises(StoreExistsError, match="only a column can be overwritten"):
        actfeed.add_column(path, "x", NEW, overwrite=True)
    assert snapshot(path) == before


def test_the_same_values_change_nothing_unless_the_column_is_damaged(path):
    before = snapshot(path)
    overwrite(path, OLD.copy())
    assert snapshot(path) == before
    shard_files(path)[0].unlink()
    overwrite(path, OLD)
    np.testing.assert_array_equal(read(path, "loss"), OLD)


def test_a_crash_at_any_point_leaves_the_old_values_or_the_new(path, monkeypatch):
    crashes, turn = [], threading.Lock()

    def replace(source, target, real=os.replace):
        with turn:
            real(source, target)
            copy = path.with_name(f"crash-{len(crashes)}")
            shutil.copytree(path, copy, ignore=shutil.ignore_patterns(".*"))
            crashes.append((copy, NEW if os.fspath(target) == f"{path}/zarr.json" else OLD))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        overwrite(path, NEW)
    assert [len(shard_files(copy)) for copy, _ in crashes[:3]] == [4, 5, 6]
    assert crashes[-1][1] is NEW
    for copy, expected in crashes:
        np.testing.assert_array_equal(read(copy, "loss"), expected)
        actfeed.Writer(copy, "a").close()
        np.testing.assert_array_equal(zarr.open_group(copy)["loss"][:], expected)
        assert len(shard_files(copy)) == 3


def test_a_failed_commit_keeps_the_old_values(path, monkeypatch):
    def replace(source, target, real=os.replace):
        if os.fspath(target) == f"{path}/zarr.json":
            raise OSError("the disk failed")
        real(source, target)

    before = snapshot(path)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(StorageError, match="the disk failed"):
        overwrite(path, NEW)
    assert snapshot(path) == before


@pytest.mark.parametrize("times", [1, 2])
def test_a_reader_of_the_old_values_is_told_what_became_of_them(path, times):
    reader = open_store(path).reader("loss")
    for more in range(times):
        overwrite(path, NEW + more)
    with pytest.raises(MismatchError, match=r"column 'loss' .* has been overwritten"):
        reader.read_rows(0, ROWS)


@pytest.mark.parametrize("use", [*USES, {"arrays": "loss", "follow": True}])
def test_a_feed_or_state_that_used_the_old_values_is_refused(path, feed, use):
    for values in (NEW, NEW + 1):
        old = feed(**use, prefetch=0)
        state = old.state_dict()
        feed(**use).load_state_dict(state)
        overwrite(path, values)
        with pytest.raises(MismatchError, match="'loss' of store 's' has been overwritten"):
            next(iter(old))
        with pytest.raises(MismatchError, match="'loss' of store 's' has been overwritten"):
            feed(**use).load_state_dict(state)


def test_a_state_of_the_new_values_is_refused_by_a_copy_with_the_old(path, feed):
    copy = shutil.copytree(path, path.with_name("copy.zarr"))
    overwrite(path, NEW)
    with serve({"s": copy}) as daemon, pytest.raises(MismatchError, match="overwritten"):
        feed(server=daemon.address, arrays="loss").load_state_dict(feed(arrays="loss").state_dict())


def test_a_running_feed_gives_old_values_or_stops(path, feed):
    running = feed(arrays=["loss", "row_id"], shuffle=False, prefetch=0)
    batches = list(running.iter_steps(1))
    overwrite(path, NEW)
    with contextlib.suppress(MismatchError):
        batches.extend(running.iter_steps(20))
    with contextlib.suppress(MismatchError):
        batches.append(running.gather(range(ROWS)))
    for batch in batches:
        np.testing.assert_array_equal(batch["loss"], OLD[batch["row_id"]])


def test_a_running_follower_never_filters_on_the_new_values(path, feed):
    follower = feed(where="loss > 3", follow=True, span_rows=2048, prefetch=0)
    served = ids_of(follower.iter_steps(1))
    overwrite(path, NEW)
    with pytest.raises(MismatchError, match="has been overwritten"):
        served.extend(ids_of([batch])[0] for batch in follower)
    assert OLD[np.concatenate(served)].min() > 3


def test_feeds_and_states_that_did_not_use_the_column_go_on(path, feed):
    running, weighted = feed(where="token > 5"), feed(weights="loss")
    state, expected = running.state_dict(), ids_of(feed(where="token > 5"))
    overwrite(path, NEW)
    resumed = feed(where="token > 5")
    resumed.load_state_dict(state)
    assert ids_of(running) == ids_of(resumed) == expected
    assert ids_of([weighted.gather([4, 2])]) == [[4, 2]]


def test_new_feeds_of_one_daemon_get_the_new_values_everywhere(path, feed):
    for row in (1, 2, 3):
        overwrite(path, values := np.float32(np.arange(ROWS) == row))
        assert torch.cat(list(feed(arrays="loss", shuffle=False))).tolist() == values.tolist()
        assert feed().moments("loss").mean == pytest.approx(1 / ROWS)
        assert ids_of(feed(where="loss > 0")) == [[row]]
        assert ids_of(feed(where="loss > 0", follow=True)) == [[row]]
        assert set(ids_of(feed(weights="loss"))[0]) == {row}
