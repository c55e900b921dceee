"""What the daemon reads in order to open a feed: counted, checked, and many requests at a time."""

import shutil
import threading

import numpy as np
import pytest

import actfeed
from actfeed_storage.derived.subsets import save_subset
from actfeed_storage.io import local_files
from actfeed_storage.order.selection import from_sorted_ids
from actfeed_storage.read.tagged_reader import TaggedReader
from tests.daemons import metric, serve
from tests.slow_s3 import SlowS3

ROWS = 1 << 18
COLUMN_BYTES = ROWS // 1024 * (4096 + 24)


def append(path, mode, shift=0):
    with actfeed.Writer(path, mode, chunk_rows=1024) as writer:
        position = (np.arange(ROWS, dtype="i4") + shift) % 4
        columns = {"x": np.ones((ROWS, 2), "f2"), "position": position}
        writer.append(columns, lengths=np.full(ROWS // 4, 4))
    return path


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(local_files, "SETTLED_SECONDS", -1)
    return append(tmp_path / "s.zarr", "x")


def opened(daemon, **options):
    return actfeed.Feed("s", server=daemon.address, prefetch=0, **options)


def test_every_read_is_counted_and_made_with_others_in_flight(path, monkeypatch):
    pytest.importorskip("obstore")
    save_subset(path, "odd", from_sorted_ids(np.arange(1, ROWS, 2)))
    with SlowS3(path.parent) as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        with serve({"s": s3.url(path)}, "1GiB") as daemon, opened(daemon) as feed:
            for files, together, ask in (
                ("position/c/", 64, lambda: opened(daemon, where="position > 0").close()),
                ("x/c/", 64, lambda: feed.moments(sample=100)),
                ("item_ends/c/", 64, lambda: opened(daemon, unit="items").close()),
                ("files/[0-9a-f]{32}", 1, lambda: opened(daemon, subset="odd").close()),
            ):
                before = metric(daemon, "actfeed_read_bytes_total")
                s3.watch(files, together)
                ask()
                assert s3.peak >= together
                assert metric(daemon, "actfeed_read_bytes_total") - before == s3.bytes > 0


def test_a_restarted_daemon_does_not_filter_again(path):
    for read in (COLUMN_BYTES, 0):
        with serve({"s": path}) as daemon, opened(daemon, where="position > 0") as feed:
            assert feed.num_rows == ROWS * 3 // 4
            assert metric(daemon, "actfeed_read_bytes_total") == read


@pytest.mark.parametrize("work", ["filter", "moments"])
def test_no_result_comes_from_a_copy_that_was_moved_into_place(path, tmp_path, monkeypatch, work):
    copy = append(shutil.copytree(path, tmp_path / "copy"), "a", shift=1)
    append(path, "a")
    read, waiting = TaggedReader.read, [copy]

    def swap_then_read(reader, chunks, buffers):
        with lock:
            if waiting:
                path.rename(tmp_path / "old")
                waiting.pop().rename(path)
        return read(reader, chunks, buffers)

    lock = threading.Lock()
    with serve({"s": path}) as daemon, opened(daemon) as feed:
        monkeypatch.setattr(TaggedReader, "read", swap_then_read)
        with pytest.raises(actfeed.errors.MismatchError, match="other data"):
            opened(daemon, where="position > 0") if work == "filter" else feed.moments("position")
    assert not [*tmp_path.rglob("filters/*"), *tmp_path.rglob("moments/*")]
