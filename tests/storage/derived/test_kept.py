"""A filter's result is kept on disk, computed by one process, and never stale."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_storage.derived import kept
from actfeed_storage.derived.moments import compute_moments
from actfeed_storage.derived.where import kept_where
from actfeed_storage.io import local_files
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import ReadOptions, open_store
from actfeed_storage.read.scan import ScanOptions
from tests.s3 import S3Server
from tests.storage.zarrs import write_array

ROWS = 2000
COLUMN = np.arange(ROWS, dtype="i4") % 100 + 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(local_files, "SETTLED_SECONDS", -1)
    return tmp_path / "cache/actfeed/filters"


def write(path, kind):
    """The store, and where zarr-python finds its column `activations`."""
    if kind == "ours":
        with actfeed.Writer(path, chunk_rows=50, shard_rows=100) as writer:
            writer.append({"activations": COLUMN})
    else:
        name = None if kind == "bare" else "activations"
        write_array(path, COLUMN, (100,), name, zarr_format=2 if kind == "v2" else 3)
    return path, path if kind == "bare" else path / "activations"


def filtered(store, where="activations > 50", rows=ROWS, **options):
    """The rows, and whether any was read."""
    store, heard = store if hasattr(store, "rows") else open_store(store), []
    options = ScanOptions(on_read=lambda *read: heard.append(read), **options)
    selection = kept_where(store, where, rows, options=options)
    return selection.select(np.arange(selection.count)).tolist(), bool(heard)


def rows_of(mask):
    return np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("least", [-1, 50, 99, 100], ids=["all", "bits", "ids", "none"])
def test_a_result_of_any_form_is_found_again_without_a_read(tmp_path, least):
    path, _ = write(tmp_path / "s", "ours")
    assert filtered(path, f"activations > {least}") == (rows_of(least < COLUMN), True)
    assert filtered(path, f"activations>{least}") == (rows_of(least < COLUMN), False)
    assert filtered(path, f"activations > {least}", 777) == (rows_of(least < COLUMN[:777]), True)


@pytest.mark.parametrize("kind", ["ours", "v2", "v3", "bare"])
def test_a_change_to_any_chunk_is_seen_even_by_a_store_that_is_open(tmp_path, kind):
    path, column = write(tmp_path / "s", kind)
    store = open_store(path)
    store.reader("activations").read_rows(0, ROWS)
    assert filtered(store) == (rows_of(COLUMN > 50), True)
    assert filtered(path) == (rows_of(COLUMN > 50), False)
    changed, identity = COLUMN.copy(), store.identity(ROWS)
    zarr.open_array(column)[301] = changed[301] = 77
    assert open_store(path).identity(ROWS) == identity
    assert filtered(store) == (rows_of(changed > 50), True)
    assert filtered(path) == (rows_of(changed > 50), False)


def test_a_change_to_an_object_is_seen(tmp_path, monkeypatch):
    path, column = write(tmp_path / "s", "v2")
    options = ReadOptions(disk_cache=tmp_path / "pages", disk_cache_bytes=8 << 20)
    (tmp_path / "s3").mkdir()
    with S3Server(tmp_path / "s3") as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        url = s3.upload(path, "my runs/100% é.zarr")
        assert filtered(store := open_store(url, options)) == (rows_of(COLUMN > 50), True)
        assert filtered(url) == (rows_of(COLUMN > 50), False)
        changed = COLUMN.copy()
        zarr.open_array(column)[301] = changed[301] = 77
        s3.client().put("my runs/100% é.zarr/activations/3", (column / "3").read_bytes())
        assert filtered(store) == (rows_of(changed > 50), True)


def test_a_result_outlives_an_append(tmp_path):
    path, _ = write(tmp_path / "s", "ours")
    filtered(path)
    with actfeed.Writer(path, "a") as writer:
        writer.append({"activations": COLUMN})
    assert filtered(path) == (rows_of(COLUMN > 50), False)


def test_nothing_is_kept_where_a_change_could_go_unseen(tmp_path, folder, monkeypatch):
    path, column = write(tmp_path / "s", "v3")
    filtered(path, confirm=lambda: zarr.open_array(column).__setitem__(301, 77))
    with monkeypatch.context() as patch:
        patch.setattr(local_files, "SETTLED_SECONDS", 3600)
        filtered(path)
    (column / "c").rename(tmp_path / "elsewhere")
    (column / "c").symlink_to(tmp_path / "elsewhere")
    assert len(filtered(path)[0]) == ROWS // 2 + 1
    assert not folder.exists()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-8], lambda b: b[:-9] + bytes(9)])
def test_a_damaged_result_is_computed_again(tmp_path, folder, damage):
    path, _ = write(tmp_path / "s", "v2")
    filtered(path)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert filtered(path) == (rows_of(COLUMN > 50), True)
    assert filtered(path) == (rows_of(COLUMN > 50), False)


def test_a_filter_works_with_nowhere_to_keep_it(tmp_path):
    (tmp_path / "cache").touch()
    assert filtered(write(tmp_path / "s", "v2")[0]) == (rows_of(COLUMN > 50), True)


def test_the_results_used_longest_ago_make_room(tmp_path, folder, monkeypatch):
    path, _ = write(tmp_path / "s", "v2")
    monkeypatch.setattr(kept, "MOST_BYTES", 700)
    for least in (1, 2, 1, 3):
        filtered(path, f"activations > {least}")
        for file in folder.iterdir():  # Older by more than a tick of the file system's clock.
            os.utime(file, (0, file.stat().st_mtime - 10))
    assert len(os.listdir(folder)) == 2
    assert not filtered(path, "activations > 1")[1]


def a_filter(store, progress, options):
    return kept_where(store, "activations > 50", ROWS, progress, options).digest


def some_moments(store, progress, options):
    return float(
        compute_moments(store, "activations", ROWS, Prefix(999), None, 0, progress, options).mean
    )


@pytest.mark.parametrize("work", [a_filter, some_moments])
@pytest.mark.parametrize(("first", "readers"), [("finishes", 1), ("fails", 2), ("hangs", 2)])
def test_those_who_want_one_result_take_turns(tmp_path, folder, monkeypatch, work, first, readers):
    """A lock on a file sets threads apart as it does processes."""
    path, _ = write(tmp_path / "s", "v2")
    monkeypatch.setattr(kept, "PATIENCE_SECONDS", 0.1 if first == "hangs" else 60)
    reading, waiting, answered, heard = *(threading.Event() for _ in range(3)), set()

    def hold():
        reading.set()
        assert (answered if first == "hangs" else waiting).wait(60)
        if first == "fails":
            raise TimeoutError

    def ask(who, progress=lambda done, total: None, **options):
        on_read = lambda *_: heard.add(who)  # noqa: E731
        return work(open_store(path), progress, ScanOptions(on_read=on_read, **options))

    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(ask, "first", confirm=hold)
        assert reading.wait(60)
        found = ask("second", lambda done, total: waiting.set())
        answered.set()
    assert len(heard) == readers
    assert (
        isinstance(leader.exception(), TimeoutError)
        if first == "fails"
        else leader.result() == found
    )
    assert not os.listdir(folder.parent / "locks")
