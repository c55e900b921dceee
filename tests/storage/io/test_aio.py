"""Reads made together give what reads made one by one would, whatever the kernel allows."""

import contextlib
import ctypes
import errno
import fcntl
import importlib
import itertools
import mmap
import os
import platform
import resource
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.io import aio, local_files
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.read.opening import ReadOptions, open_store
from tests.support import rows_for, write_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

CALLS = {
    "x86_64": {206: "io_setup", 208: "io_getevents", 209: "io_submit"},
    "aarch64": {0: "io_setup", 2: "io_submit", 4: "io_getevents"},
}
PAGE, PAGES = 4096, 200
WIDTH = 8192  # One row is a chunk large enough to lie on sectors.
SCATTERED = [*range(0, 290, 2), 291, 292, 293]


def aligned(count, size):
    return np.frombuffer(mmap.mmap(-1, count * size), np.uint8).reshape(count, size)


@pytest.fixture
def descriptor(tmp_path):
    """Of a file whose page `n` is full of the byte `n`."""
    (tmp_path / "pages").write_bytes(np.arange(PAGES, dtype=np.uint8).repeat(PAGE).tobytes())
    try:
        number = os.open(tmp_path / "pages", os.O_RDONLY | os.O_DIRECT)
    except OSError:
        pytest.skip("the temporary folder has no O_DIRECT")
    with aio.borrowed_queue() as queue:
        if queue is None:
            pytest.skip("the kernel offers no asynchronous I/O")
    yield number
    os.close(number)


@pytest.fixture
def cold(tmp_path, descriptor, monkeypatch):
    """A store of 100 shards, read as if the page cache lacked it, and a check of some chunks."""
    path = write_store(tmp_path / "s", 300, WIDTH, chunk_rows=1, shard_rows=3)
    preadv = os.preadv

    def nothing_is_cached(number, buffers, offset, flags=0):
        if flags & os.RWF_NOWAIT:
            raise BlockingIOError(errno.EAGAIN, "the page is not in memory")
        return preadv(number, buffers, offset)

    monkeypatch.setattr(os, "preadv", nothing_is_cached)
    reader = open_store(path, ReadOptions(direct_io=True)).reader("x")

    def check(chunks):
        data = aligned(len(chunks), WIDTH * 4)
        assert reader.read(chunks, list(data)) == len(chunks) * reader.read_bytes
        assert data.tobytes() == rows_for(chunks, WIDTH).tobytes()

    return path, check


def read_together(reads):
    with aio.borrowed_queue() as queue:
        return queue.read(reads)


@pytest.fixture
def kernel(descriptor, monkeypatch):
    """As in a new process. A function put here under a system call's name takes its place."""
    replaced, libc = {}, ctypes.CDLL(None, use_errno=True)

    def real(*call):
        return libc.syscall(*map(ctypes.c_long, call))

    def syscall(*arguments):
        call = [argument.value for argument in arguments]
        replacement = replaced.get(CALLS[platform.machine()].get(call[0]))
        return replacement(real, *call) if replacement else real(*call)

    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda *_, **__: types.SimpleNamespace(syscall=syscall))
        importlib.reload(aio)
    yield replaced
    importlib.reload(aio)


@contextlib.contextmanager
def queues_left(count):
    """Other threads are using all the rest."""
    with contextlib.ExitStack() as stack:
        for _ in range(aio.QUEUES - count):
            assert stack.enter_context(aio.borrowed_queue())
        yield


def test_each_read_fills_its_own_buffers(descriptor):
    firsts = np.random.default_rng(0).permutation(PAGES - 1)[: aio.DEPTH]
    data = aligned(2 * len(firsts), PAGE).reshape(-1, 2, PAGE)
    reads = [(descriptor, n * PAGE, [b, a]) for n, (a, b) in zip(firsts, data, strict=True)]
    assert all(read_together(reads))
    assert (data == (firsts[:, None] + [1, 0])[..., None]).all()


def test_reads_that_fail_or_fall_short_are_left_to_the_caller(descriptor):
    places = [(descriptor, 0), (descriptor, (PAGES - 1) * PAGE), (1 << 20, 0), (descriptor, 0)]
    reads = [(*place, [buffer]) for place, buffer in zip(places, aligned(4, 2 * PAGE), strict=True)]
    assert read_together(reads) == [True, False, False, False]  # A refusal ends the submission.
    assert read_together(reads[:1] * 2) == [True, True]  # No event was left in the queue.


def test_an_interrupt_waits_for_the_reads_under_way(descriptor, kernel):
    def interrupt(*_):
        del kernel["io_getevents"]
        raise KeyboardInterrupt

    kernel["io_getevents"] = interrupt
    data = aligned(aio.DEPTH, PAGE)
    reads = [(descriptor, (n + 1) * PAGE, [page]) for n, page in enumerate(data)]
    with queues_left(1):
        with pytest.raises(KeyboardInterrupt):
            read_together(reads)
        assert data[::-1, -1].tolist() == list(range(aio.DEPTH, 0, -1))
        assert all(read_together(reads))  # A new queue has taken its place.


def test_scattered_chunks_take_few_system_calls(cold, kernel, monkeypatch):
    submitted, preadv = [], os.preadv
    kernel["io_submit"] = lambda real, *call: submitted.append(call[2]) or real(*call)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 16, 1 << 16))
    # Only a look at the page cache has flags, so any read made alone fails here.
    monkeypatch.setattr(
        os, "preadv", lambda number, into, at, flags: preadv(number, into, at, flags)
    )
    cold[1](SCATTERED[:130])
    cold[1](SCATTERED[130:])
    assert submitted == [64, 64, 2, 16]


def refuse(*_):
    return -1


def accept_one(real, number, queue, count, requests):
    return real(number, queue, 1, requests)


TURNS = itertools.cycle([True, False])


def one_event_between_signals(real, number, queue, least, most, *rest):
    if next(TURNS):
        return real(number, queue, 1, 1, *rest)
    ctypes.set_errno(errno.EINTR)
    return -1


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        ("io_setup", refuse),
        ("io_submit", refuse),
        ("io_submit", accept_one),
        ("io_getevents", one_event_between_signals),
    ],
)
def test_chunks_arrive_from_a_kernel_that_does_less(cold, kernel, call, answer):
    asked = []
    kernel[call] = lambda *arguments: asked.append(call) or answer(*arguments)
    cold[1](SCATTERED)
    assert asked


def test_threads_share_few_queues(cold):
    with queues_left(1), ThreadPoolExecutor(16) as threads:
        list(threads.map(cold[1], [range(n % 7, 300, 7) for n in range(64)]))


@pytest.mark.parametrize(("allowed", "queue_free", "most"), [(1024, True, 4), (1 << 16, False, 1)])
def test_reads_under_way_hold_few_files(cold, monkeypatch, allowed, queue_free, most):
    """Each read holds two descriptors, and any number of threads may be without a queue."""
    monkeypatch.setattr(resource, "getrlimit", lambda _: (allowed, allowed))
    files, buffers = local_files.LocalFiles(cold[0], direct=True), [aligned(1, PAGE)[0]]
    close_idle_files()
    before, held = len(os.listdir("/proc/self/fd")), []

    def reads():
        for shard in range(100):
            held.append(len(os.listdir("/proc/self/fd")) - before)
            yield files.open_anew(f"x/c/{shard}/0"), 0, buffers

    with queues_left(int(queue_free)):
        assert list(files.read_each(reads(), aligned=True)) == [PAGE] * 100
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
