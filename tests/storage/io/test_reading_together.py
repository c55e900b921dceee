"""Reads made together give what reads made one by one would, whatever the kernel allows."""

import contextlib
import errno
import fcntl
import mmap
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.io import local_files, queues
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.kernels import loops
from actfeed_storage.kernels.reference import read as reference
from actfeed_storage.read.opening import ReadOptions, open_store
from tests.storage.zarrs import open_reader, read_chunks, write_array
from tests.support import rows_for, write_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PAGE = 4096
WIDTH = 8192  # One row is a chunk large enough to lie on sectors.
SCATTERED = [*range(0, 290, 2), 291, 292, 293]


def aligned(count, size):
    return np.frombuffer(mmap.mmap(-1, count * size), np.uint8).reshape(count, size)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """A store of 100 shards, read as if the page cache lacked it, and a check of some chunks."""
    (tmp_path / "pages").write_bytes(bytes(PAGE))
    try:
        os.close(os.open(tmp_path / "pages", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no O_DIRECT")
    path = write_store(tmp_path / "s", 300, WIDTH, chunk_rows=1, shard_rows=3)
    monkeypatch.setattr(local_files._DirectPolicy, "use_direct", lambda self, *_: self.enabled)
    reader = open_store(path, ReadOptions(direct_io=True)).reader("x")

    def check(chunks):
        data = aligned(len(chunks), WIDTH * 4)
        assert reader.read(chunks, list(data)) == len(chunks) * reader.read_bytes
        assert data.tobytes() == rows_for(chunks, WIDTH).tobytes()

    return path, check


@pytest.fixture
def calls(monkeypatch):
    """The chunks in each call of the kernel. Its queues are new, and there are descriptors."""
    counts, real = [], loops.read_chunks

    def counted(files, *arguments):
        counts.append(sum(len(chunks.offsets) for *_, chunks in files))
        return real(files, *arguments)

    if not (queue := loops.new_queue()):
        pytest.skip("needs the C kernels, and asynchronous I/O")
    monkeypatch.setattr(queues, "borrowed_queue", lambda: contextlib.nullcontext(queue))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 16, 1 << 16))
    monkeypatch.setattr(loops, "read_chunks", counted)
    return counts


@contextlib.contextmanager
def queues_left(count):
    """Other threads are using all the rest."""
    with contextlib.ExitStack() as stack:
        for _ in range(queues.QUEUES - count):
            stack.enter_context(queues.borrowed_queue())
        yield


def test_scattered_chunks_take_few_calls_and_none_is_read_alone(cold, calls, monkeypatch):
    monkeypatch.delattr(os, "preadv")
    cold[1](SCATTERED)
    assert calls == [96, 52]  # Up to 64 files each.


def foreign(path, shards, checksums):
    values = np.random.default_rng(0).random((96, 128), "f4")
    codecs = [{"name": "crc32c"}] if checksums else None
    write_array(path, values, (4, 128), shards=shards, compressors=codecs)
    return values.reshape(24, 4, 128), open_reader(path, direct_io=True)


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("shards", [None, (32, 128)])
def test_other_programs_uncompressed_chunks_are_read_together(
    tmp_path, calls, monkeypatch, shards, checksums
):
    values, reader = foreign(tmp_path / "s", shards, checksums)
    read_chunks(reader, [0, 8, 16])  # The indexes.
    calls.clear()
    monkeypatch.delattr(os, "preadv")
    monkeypatch.setattr(local_files._DirectPolicy, "use_direct", lambda self, *_: self.enabled)
    rows, count = read_chunks(reader, chunks := [1, 2, 3, 9, 15, 16, 23])
    assert rows.tobytes() == values[chunks].tobytes()
    assert (calls, count) == ([7], rows.nbytes + 7 * 4 * checksums)


@pytest.mark.parametrize(("shards", "file"), [(None, "c/8/0"), ((32, 128), "c/1/0")])
def test_their_checksums_are_checked_on_the_way(tmp_path, shards, file):
    _, reader = foreign(tmp_path / "s", shards, True)
    with (tmp_path / "s" / file).open("r+b") as stored:
        stored.write(b"\xff" * 4)
    with pytest.raises(CorruptDataError, match=f"{file}.*fails its checksum"):
        read_chunks(reader, range(24))


def test_chunks_arrive_from_a_kernel_without_queues(cold, monkeypatch):
    asked = []
    monkeypatch.setattr(queues, "_queues", queues._Queues())
    monkeypatch.setattr(loops, "new_queue", lambda: asked.append(1) or 0)
    for first in range(queues.QUEUES + 5):
        cold[1]([first, first + 7])
    assert len(asked) == queues.QUEUES


def test_threads_share_few_queues(cold):
    with queues_left(1), ThreadPoolExecutor(16) as threads:
        list(threads.map(cold[1], [range(n % 7, 300, 7) for n in range(64)]))


@pytest.mark.parametrize(("allowed", "queue_free", "most"), [(1024, True, 4), (1 << 16, False, 1)])
def test_reads_under_way_hold_few_files(cold, monkeypatch, allowed, queue_free, most):
    """Each file holds two descriptors, and any number of threads may be without a queue."""
    monkeypatch.setattr(resource, "getrlimit", lambda _: (allowed, allowed))
    files = local_files.LocalFiles(cold[0], direct=True)
    chunks = loops.Chunks(np.array([0]), list(aligned(1, PAGE)), np.empty((1, 0), np.uint8))
    close_idle_files()
    before, held = len(os.listdir("/proc/self/fd")), []

    def each_file():
        for shard in range(100):
            held.append(len(os.listdir("/proc/self/fd")) - before)
            yield files.open_anew(f"x/c/{shard}/0"), chunks, None

    with queues_left(int(queue_free)):
        assert files.read_together(each_file(), 0) == b"\1" * 100
    assert max(held) < most


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damage_among_other_reads_names_its_own_file(cold, harm):
    path, check = cold
    shard = path / "x/c/40/0"
    if harm == "remove":
        shard.unlink()
    else:
        with shard.open("r+b") as file:
            file.write(b"\xff" * 4) if harm == "flip" else file.truncate(1000)
    with pytest.raises(CorruptDataError, match="x/c/40/0"):
        check(SCATTERED)
    check(SCATTERED[:50])


def test_a_direct_read_stays_with_the_file_that_was_opened(cold, tmp_path):
    shard, data = cold[0] / "x/c/0/0", aligned(1, PAGE)[0]
    before = shard.read_bytes()[:PAGE]
    file = local_files.LocalFiles(cold[0], direct=True).open_anew("x/c/0/0")
    shard.unlink()
    shard.symlink_to(tmp_path / "pages")
    assert file.read_into(0, [data], aligned=True) == PAGE
    assert data.tobytes() == before
    opened = [n for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")]
    ours = [int(n) for n in opened if os.readlink(f"/proc/self/fd/{n}").startswith(str(shard))]
    assert any(fcntl.fcntl(number, fcntl.F_GETFL) & os.O_DIRECT for number in ours)


def test_chunks_off_the_sectors_have_no_say_in_bypassing_the_page_cache(tmp_path, monkeypatch):
    """They are always cached, so a probe of one would turn direct reads off for the whole store."""
    path = write_store(tmp_path / "narrow", 8, 4, chunk_rows=1, shard_rows=4)
    ours = open_store(path, ReadOptions(direct_io=True)).reader("x")
    _, theirs = foreign(tmp_path / "checked", None, True)
    monkeypatch.delattr(local_files._DirectPolicy, "use_direct")
    for reader in (ours, theirs):
        read_chunks(reader, range(8))


def test_a_disk_with_larger_sectors_is_asked_once(tmp_path, monkeypatch, cold):
    values, reader = foreign(tmp_path / "theirs", (32, 128), False)
    read_chunks(reader, [0])  # The index.
    refused, real = [], os.preadv

    def preadv(descriptor, buffers, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            refused.append(offset)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(loops, "read_chunks", reference.read_chunks)
    for is_first in (True, False):
        refused.clear()
        data = aligned(2, values[0].nbytes)
        assert reader.read([1, 2], list(data)) == data.nbytes
        assert data.tobytes() == values[[1, 2]].tobytes()
        assert bool(refused) == is_first


def test_reads_that_fail_are_not_counted(cold, monkeypatch):
    def fail(files, *_):
        return bytes(sum(len(chunks.offsets) for *_, chunks in files)), 0.0

    monkeypatch.setattr(loops, "read_chunks", fail)
    cold[1](SCATTERED)


def test_more_files_than_are_kept_are_each_opened_once(tmp_path, monkeypatch):
    values, reader = foreign(tmp_path / "s", None, False)
    opened, real = [], local_files.LocalFiles._open
    monkeypatch.setattr(local_files.LocalFiles, "_most_kept", lambda _: 4)
    monkeypatch.setattr(local_files.LocalFiles, "_open", lambda *a: opened.append(1) or real(*a))
    assert read_chunks(reader, range(24))[0].tobytes() == values.tobytes()
    assert len(opened) == 24


def test_chunks_of_another_version_of_a_file_do_not_count_as_arrived(tmp_path):
    (tmp_path / "f").write_bytes(bytes(PAGE))
    files = local_files.LocalFiles(tmp_path)
    file = files.open_anew("f")
    chunks = loops.Chunks(np.array([0]), list(aligned(1, PAGE)), np.empty((1, 0), np.uint8))
    versions = file.stat()._replace(stamp="earlier"), file.stat()
    assert files.read_together([(file, chunks, stat) for stat in versions], 0) == b"\0\1"


@pytest.mark.parametrize("good_calls", [0, 1])
def test_a_queue_that_fails_is_replaced_and_loses_no_chunk(tmp_path, cold, monkeypatch, good_calls):
    values, theirs = foreign(tmp_path / "theirs", None, False)
    made, left = [], [good_calls]

    def failing(*arguments):
        if not left[0]:
            left[0] = good_calls
            raise BrokenPipeError
        left[0] -= 1
        return reference.read_chunks(*arguments)

    monkeypatch.setattr(queues, "_queues", queues._Queues())
    monkeypatch.setattr(local_files, "_MOST_FILES", 4)
    monkeypatch.setattr(loops, "new_queue", lambda: made.append(1) or len(made))
    monkeypatch.setattr(loops, "read_chunks", failing)
    cold[1](SCATTERED)
    for _ in range(queues.QUEUES):
        assert read_chunks(theirs, range(24))[0].tobytes() == values.tobytes()
    assert len(made) == queues.QUEUES + 1


def test_a_call_takes_a_bounded_number_of_chunks(tmp_path, calls):
    path = write_store(tmp_path / "s", 700, 4, chunk_rows=1, shard_rows=600)
    rows, _ = read_chunks(open_store(path).reader("x"), range(700))
    assert rows.tobytes() == rows_for(range(700), 4).tobytes()
    assert calls == [256, 256, 188]
