"""Filters, moments, item boundaries and subsets keep many requests in flight, in bounded memory."""

import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import actfeed
from actfeed_proto.errors import CorruptDataError
from actfeed_storage.derived.moments import compute_moments, moments_bytes
from actfeed_storage.derived.subsets import load_subset, save_subset
from actfeed_storage.derived.where import evaluate_where, where_bytes
from actfeed_storage.order.selection import Prefix, from_sorted_ids
from actfeed_storage.read.opening import open_store
from actfeed_storage.read.scan import SERIAL, Scan, ScanOptions, full_speed
from actfeed_storage.read.take import take_rows
from tests.slow_s3 import SlowS3
from tests.storage.zarrs import numbered, open_reader, write_array

ROWS, CHUNK_ROWS, WINDOW_REQUESTS = 1 << 20, 1024, 64
REPEATED = from_sorted_ids(np.arange(ROWS // 2).repeat(2))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("scan") / "s.zarr"
    x = np.random.default_rng(0).standard_normal((ROWS, 2), "f4")
    with actfeed.Writer(path, chunk_rows=CHUNK_ROWS) as writer:
        columns = {"x": x, "position": np.arange(ROWS, dtype="i4") % 16}
        writer.append(columns, lengths=np.full(ROWS // 16, 16))
    save_subset(path, "twice", REPEATED)
    return path


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def s3(path, monkeypatch):
    pytest.importorskip("obstore")
    with SlowS3(path.parent) as s3:
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
        yield s3


@pytest.fixture
def threads():
    with ThreadPoolExecutor(128) as pool:
        yield pool


WORK = {
    "filter": lambda s, options: evaluate_where(s, "position > 0", ROWS, None, options).digest,
    "sample": lambda s, options: compute_moments(
        s, "x", ROWS, Prefix(ROWS), 200, options=options
    ).variance.tobytes(),
    "items": lambda s, options: s.item_ends(s.items, options).tobytes(),
    "subset": lambda s, options: load_subset(s, "twice", options).digest,
}


@pytest.mark.parametrize(
    ("work", "files", "together", "chunks"),
    [
        ("filter", "position/c/", WINDOW_REQUESTS, ROWS // CHUNK_ROWS),
        ("sample", "x/c/", WINDOW_REQUESTS, 200),
        ("items", "item_ends/c/", WINDOW_REQUESTS, ROWS // 16 // 512),
    ],
)
def test_the_chunks_needed_are_read_once_and_many_at_a_time(
    path, s3, threads, work, files, together, chunks
):
    store, heard = open_store(s3.url(path)), []
    depth, memory = full_speed(store.files)
    options = ScanOptions(threads, depth, memory, lambda *read: heard.append(read))
    s3.watch(files, together)
    found = WORK[work](store, options)
    assert together <= s3.peak <= depth
    assert sum(nbytes for _, nbytes, _ in heard) == s3.bytes
    assert 0.95 * chunks <= sum(count for count, _, _ in heard) <= chunks
    assert s3.bytes <= chunks * (8192 + 24)
    assert found == WORK[work](open_store(path), SERIAL)


def test_a_large_subset_is_read_in_several_requests_at_once(path, s3, threads):
    store, heard, delay = open_store(s3.url(path)), [], s3.delay

    def after_its_size_is_known(key, nbytes):
        s3.together = 8 if nbytes else 0
        delay(key, nbytes)

    s3.watch("files/[0-9a-f]{32}")
    s3.delay = after_its_size_is_known
    options = ScanOptions(threads, *full_speed(store.files), lambda *read: heard.append(read[1]))
    assert load_subset(store, "twice", options).digest == REPEATED.digest
    assert (s3.peak, s3.bytes, sum(heard)) == (8, 8 * ROWS, 8 * ROWS)


@pytest.mark.parametrize("memory", [0, 1 << 20, 6 << 20])
def test_reading_ahead_stays_within_the_memory_allowed(path, tmp_path, threads, memory):
    store = open_store(shutil.copytree(path, tmp_path / "s"))
    options, where = ScanOptions(threads, 4, memory), "position > median(position)"
    for declared, work in (
        (
            where_bytes(ROWS, store, where),
            lambda: evaluate_where(store, where, ROWS, None, options),
        ),
        (
            moments_bytes(store, "x"),
            lambda: compute_moments(store, "x", ROWS, REPEATED, options=options),
        ),
    ):
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < declared + memory


def test_a_scan_holds_no_more_than_its_memory_however_slow_its_user(path, threads):
    reader, heard = open_store(path).reader("x"), []
    options = ScanOptions(threads, 8, 1 << 20, lambda *read: heard.append(read[1]))
    with Scan.of_range(reader, range(ROWS), options) as scan:
        scan.take(range(1))
    assert len(heard) > 1
    assert sum(heard) <= 1 << 20


@pytest.mark.parametrize("work", WORK)
def test_no_result_is_used_or_kept_unless_it_is_confirmed(path, tmp_path, work):
    store, heard = open_store(shutil.copytree(path, tmp_path / "s")), []
    shutil.rmtree(tmp_path / "s/x/moments", ignore_errors=True)

    def refuse():
        raise TimeoutError(len(heard))

    for _ in range(2):
        heard.clear()
        with pytest.raises(TimeoutError) as refusal:
            WORK[work](store, ScanOptions(on_read=lambda *read: heard.append(read), confirm=refuse))
        assert refusal.value.args[0] == len(heard) > 0


def test_a_damaged_chunk_fails_a_sample_though_other_rows_of_it_were_drawn(path, tmp_path, threads):
    copy = shutil.copytree(path, tmp_path / "s")
    with (copy / "x/c/0/0").open("r+b") as shard:
        shard.write(b"\xff")
    store = open_store(copy)
    options = ScanOptions(threads, *full_speed(store.files))
    with pytest.raises(CorruptDataError, match="rows 0 to 1,023 fails its checksum"):
        compute_moments(store, "x", ROWS, Prefix(ROWS), 2000, options=options)


@pytest.mark.parametrize("chunk_rows", [7, 5000])
def test_any_pieces_of_any_ascending_ids_are_taken_from_one_read_of_each_chunk(
    tmp_path, chunk_rows
):
    values = numbered((700, 3))
    write_array(tmp_path, values, (chunk_rows, 3), shards=(35_000, 3))
    ids, heard = np.sort(np.random.default_rng(0).integers(700, size=150)), []
    pieces = np.split(ids, [1, 2, 60, 61, 140])
    options = ScanOptions(on_read=lambda *read: heard.append(read[0]))
    with Scan.of_ids(open_reader(tmp_path), pieces, len(ids), options, 300) as scan:
        assert_array_equal(np.concatenate([scan.take(piece) for piece in pieces]), values[ids])
    assert sum(heard) == len(np.unique(ids // chunk_rows))
    scattered = np.random.default_rng(1).integers(700, size=(5, 4))
    assert_array_equal(take_rows(open_reader(tmp_path), scattered), values[scattered])
