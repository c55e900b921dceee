"""A store in a bucket has the promises of one in a folder. `test_crashes.py` has the kills."""

import contextlib
import copy
import itertools
import json
import re
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal, assert_equal

from actfeed import Writer
from actfeed_proto.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    StorageError,
    StoreExistsError,
    StoreLockedError,
)
from actfeed_storage.format.places import LOCK_FILE
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.verify import verify
from actfeed_storage.write import bucket, bucket_lock
from actfeed_storage.write.appender import Appender
from actfeed_storage.write.boxes import Box
from actfeed_storage.write.bulk import write_job
from actfeed_storage.write.pieces import LocalPieces, Outline
from actfeed_storage.write.rows import WriteOptions
from tests.clouds import Cloud
from tests.daemons import eventually
from tests.following import in_background
from tests.s3 import BUCKET
from tests.s3_relay import Relay, Request
from tests.storage.write.helpers import (
    ENDS,
    OPTIONS,
    SMALL,
    batch,
    broken,
    commit_often,
    committed_rows,
    facts_at,
    job,
    on_ranks,
    read,
    with_listed_commits,
)
from tests.support import rows_for
from tests.tiny_models import read_store


@pytest.fixture
def url(bucket_url):
    return bucket_url


@pytest.fixture
def prefix(url):
    return url.rpartition("/")[2]


@pytest.fixture
def relay(s3, tmp_path, monkeypatch):
    with Relay(s3, tmp_path) as relay:
        for name, value in relay.env.items():
            monkeypatch.setenv(name, value)
        yield relay


@pytest.fixture
def quick_lock(monkeypatch):
    monkeypatch.setattr(bucket_lock, "_BEAT_SECONDS", 0.2)


def write(location, ids, mode="a", **options):
    with Writer(location, mode, **SMALL, **options) as writer:
        writer.append(batch(np.asarray(ids)), lengths=[len(ids)])


def assert_holds(location, ids):
    assert read(location, "id").tolist() == list(ids)
    assert_array_equal(read(location, "x"), rows_for(ids))
    assert list(verify(open_store(location))) == []


@pytest.mark.filterwarnings("ignore::actfeed_proto.errors.ActfeedWarning")
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"quantize": 8}])
def test_a_bucket_gets_the_store_that_a_folder_gets(s3, prefix, tmp_path, options):
    url, folder = f"s3://{BUCKET}/{prefix}/my runs/100% é.zarr", tmp_path / "folder"
    for location, ids in itertools.product((url, folder), (range(70), range(70, 100))):
        write(location, ids, **options)
    assert_equal(read_store(url), read_store(folder))
    assert facts_at(open_store(url), 100)[1:] == facts_at(open_store(folder), 100)[1:]
    assert open_store(url).finished
    assert list(verify(open_store(url))) == []
    group = zarr.open_group(zarr.storage.ObjectStore(s3.client(prefix=url.split("/", 3)[3])))
    assert_array_equal(group["x"][:], zarr.open_group(folder)["x"][:])
    assert not [key for key in s3.sizes(prefix) if "/." in key]


def test_rows_show_only_once_they_are_committed(s3, url, prefix):
    with Writer(url, **SMALL) as writer:
        writer.append(batch(np.arange(10)))
        writer.commit()
        writer.append(batch(np.arange(10, 100)))
        eventually(lambda: f"{prefix}/x/c/2/0" in s3.sizes(prefix))
        assert_holds(url, range(10))
    assert_holds(url, range(100))


def test_modes_and_neighbours_are_respected(s3, url, prefix):
    write(f"{url}/a", range(100), "x", quantize=8)
    write(f"{url}/ab", range(5), "x")
    with pytest.raises(StoreExistsError, match="already holds 100 rows"):
        Writer(f"{url}/a")
    with pytest.raises(StoreExistsError, match="not a store that actfeed wrote"):
        Writer(url, "w")
    s3.client().put(f"{prefix}/a/README.md", b"Mine")
    write(f"{url}/a", range(500, 510), "w")
    assert_holds(f"{url}/a", range(500, 510))
    assert_holds(f"{url}/ab", range(5))
    sizes = s3.sizes(f"{prefix}/a")
    assert sizes[f"{prefix}/a/README.md"] == 4
    assert [key for key in sizes if "/x/c/" in key and sizes[key]] == [f"{prefix}/a/x/c/0/0"]


def test_an_overwritten_quantised_store_keeps_a_centre_of_the_same_name(url):
    write(url, range(100), quantize=8)
    before = read_store(url)
    write(url, range(100), "w", quantize=8)
    assert_equal(read_store(url), before)


def test_a_writer_that_got_no_rows_is_in_nobodys_way(url):
    with pytest.raises(KeyError), Writer(url):
        raise KeyError
    assert committed_rows(url) == 0
    write(url, range(5), "x")
    assert_holds(url, range(5))


def test_what_cannot_be_written_is_refused_at_once(url, tmp_path, monkeypatch):
    with pytest.raises(NotFoundError, match=r"bucket .* does not exist"):
        Writer("s3://no-such-bucket/x")
    with pytest.raises(InvalidArgumentError, match="give it as a str"):
        Writer(Path(url))
    with pytest.raises(LimitError, match="shard_rows"), Writer(url, shard_rows=1 << 27) as writer:
        writer.append(batch(np.arange(5)))
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        with pytest.raises(StorageError, match="set TMPDIR"):
            write(url, range(5))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(AccessDeniedError):
        Writer(url)


def test_a_job_resumes_under_other_ranks_and_makes_no_committed_row_again(url, tmp_path):
    done, made = open_store(broken(url, item_ends=ENDS)).rows, []
    assert done == 64
    work = job(log=made, item_ends=ENDS)
    assert on_ranks(3, lambda team: write_job(url, work, OPTIONS, team=team)) == [203] * 3
    assert sorted(made) == list(range(done, 203))
    write_job(tmp_path / "folder", job(item_ends=ENDS), OPTIONS)
    assert_equal(read_store(url), read_store(tmp_path / "folder"))


@pytest.mark.parametrize("quantize", [None, 8])
def test_ranks_exchange_their_pieces_through_the_bucket(s3, url, prefix, tmp_path, quantize):
    whole, scratch = rows_for(range(150)), set()

    def append(team):
        box = Box((0, 8 * team.rank), (150, 8))
        pieces = LocalPieces(Outline(whole.shape, "float32", (box,)), (whole[box.slices],))
        appender = Appender(url, "x", WriteOptions(**SMALL, quantize=quantize), team)
        put = appender._sink.files.put
        appender._sink.files.put = lambda key, data: (scratch.add(key), put(key, data))
        appender.append(lambda: ({"x": pieces}, None))
        appender.close()

    assert on_ranks(2, append) == [None, None]
    with Writer(tmp_path / "folder", **SMALL, quantize=quantize) as writer:
        writer.append({"x": whole})
    assert_equal(read_store(url), read_store(tmp_path / "folder"))
    assert scratch
    assert not [key for key in s3.sizes(prefix) if "/." in key]


def test_a_rank_with_another_url_is_refused(url):
    outcomes = on_ranks(2, lambda team: Appender(f"{url}/{team.rank}", "x", OPTIONS, team))
    assert all("give every rank the same URL" in str(error) for error in outcomes)


@pytest.mark.slow
def test_commits_move_to_pages(s3, prefix, tmp_path):
    url = s3.upload(with_listed_commits(tmp_path / "s", 1015), prefix)
    facts = commit_often(url, 20)
    store = open_store(url)
    assert store.manifest.pages
    assert all(facts_at(store, rows) == facts[rows] for rows in facts)
    assert list(verify(store)) == []


def test_a_second_writer_is_refused_while_the_first_lives(url, quick_lock):
    with Writer(url, **SMALL) as first:
        first.append(batch(np.arange(40)), lengths=[40])
        with pytest.raises(StoreLockedError, match=r"another writer \(process \d+"):
            Writer(url, "w")
    write(url, range(40, 50))
    assert_holds(url, range(50))


def test_of_writers_that_start_together_one_wins(url, quick_lock):
    def claim(team):
        try:
            return Writer(url, "a", **SMALL)
        finally:
            team.share(None)

    outcomes = on_ranks(4, claim)
    (winner,) = (each for each in outcomes if not isinstance(each, StoreLockedError))
    with winner:
        winner.append(batch(np.arange(40)))
    assert_holds(url, range(40))


def test_a_dead_hosts_lock_ends_with_its_lease(s3, url, prefix, quick_lock, monkeypatch):
    monkeypatch.setattr(bucket_lock, "_LEASE_SECONDS", 0.5)
    write(url, range(5))
    s3.client().put(f"{prefix}/{LOCK_FILE}", json.dumps({"host": "other", "pid": 1}).encode())
    write(url, range(5, 10))
    assert_holds(url, range(10))


class Stall:
    """Holds back the nth request that matches `pattern`, and every one that follows it."""

    def __init__(self, number, pattern):
        self.reached, self.resumed = threading.Event(), threading.Event()
        self._left, self._pattern = itertools.count(number, -1), pattern

    def __call__(self, request):
        matches = re.match(self._pattern, f"{request.command} {request.key}")
        if matches and not request.key.endswith(LOCK_FILE) and next(self._left) == 0:
            self.reached.set()
        if self.reached.is_set():
            self.resumed.wait(120)
        request.pass_on()


def overtake_at_each_request(relay, url, mode, pattern, step=1):
    """Another writer takes over and commits while a request is on its way. Returns how often."""
    for number in itertools.count(0, step):
        where = f"{url}/{number}"
        write(where, range(40))
        stale = Writer(where, mode, **SMALL)
        stall = relay.meddle = Stall(number, pattern)

        def finish(writer):
            with writer:
                writer.append(batch(np.arange(1000, 1040)), lengths=[40])

        stalled = in_background(finish, stale)
        eventually(lambda: stall.reached.is_set() or stalled.done(), 60)  # noqa: B023
        relay.meddle = Request.pass_on
        if not stall.reached.is_set():
            stalled.result()
            return number // step
        relay.direct.delete(f"{where.split('/', 3)[3]}/{LOCK_FILE}")  # As if its lease ended.
        with Writer(where, "a", **SMALL) as writer:
            ids = [*(read(where, "id") if writer.num_rows else ()), *range(2000, 2070)]
            writer.append(batch(np.arange(2000, 2070)), lengths=[70])
        identity = open_store(where).identity(len(ids))
        stall.resumed.set()
        if error := stalled.exception(60):
            assert isinstance(error, StoreLockedError)
        else:  # Only a writer whose rows are in the store may say that it has written them.
            assert ids[-71] == 1039
        if mode == "w":  # A late delete can take an array's metadata, which actfeed does not read.
            assert read(where, "id").tolist() == ids
            assert all(each.file.endswith("/zarr.json") for each in verify(open_store(where)))
            Writer(where, "a").close()
        assert_holds(where, ids)
        assert open_store(where).identity(len(ids)) == identity
        assert open_store(where).item_ends(open_store(where).items)[-1] == len(ids)
    return None


def test_a_stale_writers_late_upload_changes_no_row(relay, url):
    assert overtake_at_each_request(relay, url, "a", "PUT .*/x/c/1/0") == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize(("pattern", "step"), [("PUT|DELETE|POST", 1), ("HEAD", 2)])
def test_a_writer_that_stalls_anywhere_changes_no_row(relay, url, mode, pattern, step):
    assert overtake_at_each_request(relay, url, mode, pattern, step) >= 5


@pytest.mark.parametrize("provider", ["ignores them", "answers 501", "has them turned off"])
def test_a_provider_without_conditional_writes_is_refused(
    relay, url, prefix, provider, monkeypatch
):
    def without(request):
        if request.command != "PUT":
            request.pass_on()
        elif provider == "answers 501":
            request.answer(501)
        else:
            tag = relay.direct.put(request.key, request.body)["e_tag"]
            request.answer(200, headers={"ETag": tag})

    if provider == "has them turned off":
        monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    else:
        relay.meddle = without
    with pytest.raises(InvalidArgumentError, match=r"lacks conditional writes.*write to a folder"):
        Writer(url)
    assert not relay.s3.sizes(prefix)


@pytest.mark.parametrize("fault", ["503", "409", "lost answer"])
def test_each_write_may_fail_once(relay, url, fault):
    tried = set()

    def fail_once(request):
        if request.command != "PUT" or request.key in tried:
            tried.discard(request.command == "PUT" and request.key)
            return request.pass_on()
        tried.add(request.key)
        if fault != "lost answer":
            return request.answer(int(fault))
        request.deliver()
        request.close_connection = True
        return None

    relay.meddle = fail_once
    write(url, range(40))
    assert_holds(url, range(40))
    assert len(open_store(url).manifest.commits) == 1


def test_a_commit_that_lands_after_it_failed_finds_its_shards(relay, url, prefix, monkeypatch):
    monkeypatch.setattr(bucket, "_RETRY_SECONDS", 0)
    late = []

    def delay_the_commit(request):
        if request.key == f"{prefix}/zarr.json" and b'"x"' in request.body:
            late.append(copy.copy(request))
            return request.answer(503)
        return request.pass_on()

    relay.meddle = delay_the_commit
    with pytest.raises(StorageError, match="503"):
        write(url, range(70))
    assert committed_rows(url) == 0
    assert late[0].deliver()[0] == 200
    assert_holds(url, range(70))


def test_uploads_overlap_the_work_in_bounded_scratch_space(relay, url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    waiting, resumed, appended = [], threading.Event(), []

    def hold_shards(request):
        if request.command == "PUT" and "/c/" in request.key:
            waiting.append(request.key)
            resumed.wait(120)
        request.pass_on()

    def work():
        with Writer(url, **SMALL) as writer:
            for start in range(0, 30 * 32, 32):
                writer.append({"x": rows_for(range(start, start + 32))})
                appended.append(start)

    def spooled():
        links = set()
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                links.add(str(link.readlink()))
        return sum(link.startswith(str(tmp_path)) for link in links)

    relay.meddle = hold_shards
    writing = in_background(work)
    try:
        eventually(lambda: len(waiting) == len(appended) == 8 and spooled() == 9)
        with pytest.raises(TimeoutError):
            writing.result(0.3)
        assert (len(waiting), len(appended), spooled()) == (8, 8, 9)
    finally:
        resumed.set()
    writing.result(60)
    assert spooled() == 0
    assert_array_equal(read(url, "x"), rows_for(range(30 * 32)))


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_google_and_azure_are_written_under_their_own_conditions(scheme, quick_lock, monkeypatch):
    pytest.importorskip("obstore")
    url = f"{scheme}://stores/runs/s.zarr"
    with Cloud() as cloud:
        for name, value in cloud.env.items():
            monkeypatch.setenv(name, value)
        write(url, range(100))
        write(url, range(40), "w")
        stale = Writer(url, "a", **SMALL)
        with pytest.raises(StoreLockedError, match="another writer"):
            Writer(url, "a")
        del cloud.objects[f"runs/s.zarr/{LOCK_FILE}"]
        write(url, range(40, 70))
        with pytest.raises(StoreLockedError, match="no longer holds"), stale:
            stale.append(batch(np.arange(1000, 1040)), lengths=[40])
        assert_holds(url, range(70))
        assert not [key for key in cloud.objects if "/." in key]
