"""Storage that fails for a moment ends no feed, and never passes for missing or damaged data."""

import errno
import itertools
import os
import re
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import actfeed
from actfeed.errors import AccessDeniedError, StorageError
from actfeed_proto import status
from actfeed_server.engine.folders import find_store, open_confined
from actfeed_storage.io import local_files
from actfeed_storage.kernels import loops
from actfeed_storage.kernels.reference import read as reference
from actfeed_storage.read.opening import ReadOptions, open_store
from tests.daemons import serve
from tests.storage.zarrs import numbered, open_reader, write_array
from tests.support import ids_of, rows_for, run_cli, write_store

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")

HASTY = ReadOptions(direct_io=True, retry_seconds=0)
"""With these a daemon leaves the waiting to its client."""


def path_of(target):
    return os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)


@pytest.fixture(autouse=True)
def reads_through_python(monkeypatch):
    """Faults are put into `os`, which the kernel in C does not call. Its twin does."""
    monkeypatch.setattr(loops, "read_chunks", reference.read_chunks)


@pytest.fixture
def fail(monkeypatch):
    """Makes system calls fail on paths that hold `part`. Returns a list that grows as they do."""

    def inject(call, part, number=errno.EIO, times=None):
        real, calls, failed = getattr(os, call), itertools.count(), []
        pattern = part if isinstance(part, re.Pattern) else re.compile(re.escape(str(part)))

        def faulty(target, *arguments, **options):
            probe = call == "preadv" and len(arguments) > 2  # It only asks about the page cache.
            if pattern.search(path_of(target)) and not probe and (not times or next(calls) < times):
                failed.append(target)
                raise OSError(number, os.strerror(number))
            return real(target, *arguments, **options)

        monkeypatch.setattr(os, call, faulty)
        return failed

    return inject


@pytest.fixture
def nfs(monkeypatch, fail, tmp_path):
    """As when another host writes: a descriptor whose file was replaced is stale."""
    replaced = re.compile(rf"{re.escape(str(tmp_path))}.* \(deleted\)")
    failed = [fail(call, replaced, errno.ESTALE) for call in ("preadv", "fstat")]
    # A writer on another host cannot close this process's files, nor can another test's daemon.
    for module in ("actfeed_storage.write.shards", "actfeed_server.app.daemon"):
        monkeypatch.setattr(f"{module}.close_idle_files", lambda: None)
    return lambda: sum(map(len, failed))


@pytest.mark.parametrize(("compression", "direct"), [(None, False), (None, True), ("zstd", False)])
def test_an_append_from_another_host_does_not_end_a_reader(
    tmp_path, nfs, monkeypatch, compression, direct
):
    monkeypatch.setattr(local_files._DirectPolicy, "use_direct", lambda self, *_: self.enabled)
    path = write_store(tmp_path / "s", 41, 8192, chunk_rows=2, compression=compression)
    reader = open_reader(path, "x", direct_io=direct, retry_seconds=0)
    for _ in range(2):
        assert_array_equal(reader.read_rows(0, 41), rows_for(range(41), 8192))
        write_store(path, 7, 8192, mode="a", chunk_rows=2, compression=compression)
    assert nfs()


def test_an_append_from_another_host_does_not_end_a_feed(tmp_path, nfs, open_feed):
    path = write_store(tmp_path / "s", 8000, 256, shard_rows=16384)
    with serve({"s": path}, "4MiB", read=HASTY) as daemon:
        feed = open_feed("s", server=daemon.address, shuffle=actfeed.Window(rows=1024))
        batches = ids_of(feed.iter_steps(3))
        write_store(path, 100, 256, mode="a", shard_rows=16384)
        assert sorted(itertools.chain(*batches, *ids_of(feed))) == list(range(8000))
    assert nfs()


def test_a_shard_opened_again_is_not_read_through_its_old_index(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((40, 64), "f4")
    write_array(tmp_path / "s", values, (4, 64), shards=(40, 64))
    reader = open_reader(tmp_path / "s")
    reader.read_rows(0, 4)
    values[:20] = 1
    write_array(tmp_path / "new", values, (4, 64), shards=(40, 64))
    (tmp_path / "new/c/0/0").replace(tmp_path / "s/c/0/0")
    real = os.preadv

    def stale(descriptor, *arguments):  # NFS may answer `fstat` from its cache.
        if path_of(descriptor).endswith(" (deleted)"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", stale)
    assert_array_equal(reader.read_rows(0, 40), values)


def test_a_path_opened_again_may_not_leave_a_served_folder(tmp_path, nfs):
    path = write_store(tmp_path / "s")
    reader = open_confined(path, HASTY).reader("x")
    reader.read_rows(0, 1)
    (tmp_path / "outside").write_bytes((path / "x/c/0/0").read_bytes())
    (path / "x/c/0/0").unlink()
    (path / "x/c/0/0").symlink_to(tmp_path / "outside")
    with pytest.raises(AccessDeniedError, match="leaves its store"):
        reader.read_rows(0, 1)


def test_a_stale_file_is_not_taken_for_an_absent_chunk(tmp_path, nfs):
    write_array(tmp_path / "s", numbered((8, 4)), (4, 4))
    reader = open_reader(tmp_path / "s", missing_chunks="fill", retry_seconds=0)
    reader.read_rows(0, 8)
    (tmp_path / "s/c/1/0").unlink()
    with pytest.raises(StorageError, match="Stale file handle"):
        reader.read_rows(0, 8)


def test_a_fault_hides_no_array_and_no_store(tmp_path, fail):
    for name in ("a", "b"):
        write_array(tmp_path / "s", numbered((8, 4)), (4, 4), name)
    failed = fail("stat", tmp_path / "s/b", times=1)
    assert list(open_store(tmp_path / "s").arrays) == ["a", "b"]
    assert failed
    for call in ("lstat", "stat"):
        fail(call, tmp_path / "s/")
        with pytest.raises(StorageError, match="Input/output error"):
            find_store(tmp_path, "s")


CALLS = {
    "stream": lambda feed: ids_of(feed.iter_steps(3)),
    "gather": lambda feed: feed.gather([5, 900])["x"].tolist(),
    "moments": lambda feed: feed.moments("x").mean.tolist(),
    "state": lambda feed: feed.load_state_dict(feed.state_dict()) or feed.row_ids(2).tolist(),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_call_outlasts_a_fault(tmp_path, fail, open_feed, call):
    path, options = write_store(tmp_path / "s"), {"where": "token > 3", "timeout": 60}
    with serve({"s": path}, read=HASTY) as daemon:
        opening = fail("open", path, errno.ETIMEDOUT, times=3)
        feed = open_feed("s", server=daemon.address, **options)
        reading = fail("preadv", path / ("zarr.json" if call == "state" else "x/c"), times=5)
        assert CALLS[call](feed) == CALLS[call](open_feed(**options))
    assert (len(opening), len(reading)) == (3, 5)


@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
def test_a_lasting_fault_is_named_and_loses_nothing(
    tmp_path, fail, open_feed, monkeypatch, transport
):
    path = write_store(tmp_path / "s")
    with serve({"s": path}, read=HASTY) as daemon:
        feed = open_feed("s", server=daemon.address, timeout=1, transport=transport)
        fail("preadv", path / "x/c")
        with pytest.raises(StorageError, match=r"for 1 s.*x/c/0/0: Input/output error.*timeout="):
            next(iter(feed))
        monkeypatch.undo()
        assert ids_of(feed) == ids_of(open_feed())


def test_progress_before_each_failure_does_not_put_off_the_timeout(
    tmp_path, fail, open_feed, monkeypatch
):
    path = write_store(tmp_path / "s")
    with serve({"s": path}, read=HASTY) as daemon:
        feed = open_feed("s", server=daemon.address, where="token > 3", timeout=2)
        fail("preadv", path / "x/c")
        failing = os.preadv

        def slow(descriptor, *arguments):  # Long enough for a heartbeat.
            time.sleep(0.3 * ("x/c" in path_of(descriptor)))
            return failing(descriptor, *arguments)

        monkeypatch.setattr(os, "preadv", slow)
        with pytest.raises(StorageError, match="Input/output error"):
            feed.gather([5])


def test_denied_access_is_not_retried(tmp_path, fail, open_feed):
    path = write_store(tmp_path / "s")
    with serve({"s": path}) as daemon:
        failed = fail("open", path, errno.EACCES)
        with pytest.raises(StorageError, match="Permission denied"):
            open_feed("s", server=daemon.address, timeout=60)
    assert len(failed) == 1


def test_a_client_that_does_not_know_the_error_retries_it(tmp_path, fail, open_feed, monkeypatch):
    path = write_store(tmp_path / "s")
    monkeypatch.delitem(status._BY_NAME, "StorageUnavailableError")
    with serve({"s": path}, read=HASTY) as daemon:
        failed = fail("preadv", path / "x/c", times=6)
        assert ids_of(open_feed("s", server=daemon.address)) == ids_of(open_feed())
    assert len(failed) == 6


@pytest.mark.parametrize("command", ["info", "verify", "convert"])
def test_commands_ride_out_a_fault(tmp_path, fail, command):
    path = write_store(tmp_path / "s")
    failed = [fail(call, path, times=2) for call in ("open", "preadv")]
    outcome = run_cli(command, path, *[tmp_path / "out"] * (command == "convert"))
    assert outcome.code == 0, outcome.err
    assert all(failed)
