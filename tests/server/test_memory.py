"""The budget changes how much is read, and never which rows are served."""

import contextlib
import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import actfeed
from actfeed.errors import ActfeedWarning, CorruptDataError, LimitError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE
from actfeed_server.cache.budget import Budget
from actfeed_server.fetch import loader, reader
from actfeed_server.sizing import Sizing
from actfeed_storage.tagged_reader import TaggedReader
from tests.daemons import eventually, metric, serve
from tests.support import ids_of, rows_for, write_store

ROWS, WIDTH = 32_768, 512
ROW_BYTES = 4 * WIDTH
STORE_BYTES = ROWS * ROW_BYTES  # 64 MiB
WINDOW = actfeed.Window(rows=ROWS // 8, block_rows=16, lanes=8)
WINDOW_BYTES = STORE_BYTES // 8


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("big") / "s", ROWS, WIDTH)


@pytest.fixture
def served(big, open_feed):
    """`served(memory)` gives a daemon, and a function that opens feeds on it."""
    with contextlib.ExitStack() as stack:

        def start(memory):
            daemon = stack.enter_context(serve({"s": big}, memory))

            def feed(**options):
                options = {"batch_size": 64, "shuffle": WINDOW, **options}
                return stack.enter_context(open_feed("s", server=daemon.address, **options))

            return daemon, feed

        yield start


@pytest.fixture
def expected(served):
    _, feed = served("256MiB")
    return lambda **options: [b.tolist() for b in feed(**{**options, "arrays": "row_id"})]


def read(daemon):
    return metric(daemon, "actfeed_read_bytes_total")


def used(daemon):
    usage = daemon.runtime.budget.usage()
    return usage.reserved + usage.staged + usage.cached


def within_budget(daemon, batches):
    for batch in batches:
        assert used(daemon) <= daemon.runtime.budget.limit
        yield batch


def test_a_store_that_fits_is_read_once_for_all_feeds_and_epochs(served):
    daemon, feed = served("96MiB")
    feeds = [feed(seed=seed, shuffle="global") for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda f: len(ids_of(f.iter_steps(600))), feeds)) == [600] * 4
    assert STORE_BYTES <= read(daemon) < 1.02 * STORE_BYTES


@pytest.mark.parametrize(
    "options",
    [{}, {"subset": np.arange(ROWS) % 100 > 0}, {"arrays": ["x", "row_id", "token"]}],
    ids=["all", "subset", "column"],
)
def test_two_windows_of_memory_read_each_byte_once(served, expected, options):
    daemon, feed = served(int(2.5 * WINDOW_BYTES))
    assert ids_of(within_budget(daemon, feed(prefetch=0, **options))) == expected(**options)
    assert read(daemon) < 1.03 * STORE_BYTES + WINDOW_BYTES  # The next epoch is being read ahead.


@pytest.mark.parametrize("k", [2, 4])
def test_a_fraction_of_a_window_gives_the_same_order_and_one_warning(served, expected, k):
    options = {"shuffle": actfeed.Window(rows=ROWS // 2), "prefetch": 0}
    daemon, feed = served(STORE_BYTES // 2 // k)
    with pytest.warns(ActfeedWarning, match="raise --memory") as caught:
        assert ids_of(within_budget(daemon, feed(**options))) == expected(**options)
    assert len(caught) == 1
    assert STORE_BYTES * (k - 0.5) < read(daemon) < 1.02 * (k + 1) * STORE_BYTES


@pytest.mark.parametrize("cut_rows", [10, 1000])
@pytest.mark.parametrize("stride", [1, 5, 7, 40])
def test_picking_rows_reads_each_of_their_chunks_once(served, monkeypatch, stride, cut_rows):
    monkeypatch.setattr(loader, "_CUT_ROWS", cut_rows)
    daemon, feed = served("256MiB")
    ids = (3 + stride * np.arange(200)).repeat(np.arange(200) % 2 + 1)[::-1].copy()
    np.testing.assert_array_equal(feed(arrays="x").gather(ids), rows_for(ids, WIDTH))
    assert read(daemon) == len(np.unique(ids // 16)) * (16 * ROW_BYTES + 512)


@pytest.mark.parametrize(("read_seconds", "most"), [(0, 1 << 20), (1e6, 4 << 20)])
def test_a_slow_disk_gets_small_reads_since_each_is_progress(
    served, monkeypatch, read_seconds, most
):
    sizes, real = [], TaggedReader.read

    def measured(self, chunks, buffers):
        sizes.append(sum(map(len, buffers)))
        return real(self, chunks, buffers)

    monkeypatch.setattr(TaggedReader, "read", measured)
    monkeypatch.setattr(loader, "_READ_SECONDS", read_seconds)
    feed = served("1GiB")[1](arrays=["x", "row_id"], shuffle="global", batch_size=ROWS)
    (batch,) = feed.iter_steps(1)
    np.testing.assert_array_equal(batch["x"], rows_for(batch["row_id"], WIDTH))
    assert (sizes[0], sum(sizes)) == (1 << 20, STORE_BYTES)
    assert most / 2 < max(sizes) <= most


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 24), ({"dtype": "float32"}, 24), ({"dtype": "float64"}, 4), ({"device": "meta"}, 4)],
)
def test_few_batches_are_cast_or_moved_ahead_of_time(served, monkeypatch, options, most):
    asked, real = [], Sizing.of
    monkeypatch.setattr(Sizing, "of", lambda *given: asked.append(real(*given)) or asked[-1])
    next(iter(served("4GiB")[1](arrays="x", batch_size=1024, transport="shm", **options)))
    assert [sizing.parcel_batches for sizing in asked] == [most]  # Of 2 MiB each.


def test_a_sparse_subset_keeps_only_its_own_rows(served, expected):
    options = {"subset": np.arange(0, ROWS, 8), "shuffle": actfeed.Window(rows=1024), "prefetch": 0}
    daemon, feed = served(6 << 20)  # A window's chunks would take 16 MiB, and its rows take 2.
    assert ids_of(within_budget(daemon, feed(**options))) == expected(**options)
    assert read(daemon) < 1.3 * STORE_BYTES


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_the_refusal_names_the_least_memory_that_works(served, expected, transport):
    daemon, feed = served(100_000)
    with pytest.raises(LimitError, match="raise --memory") as raised:
        next(iter(feed(transport=transport)))
    eventually(lambda: metric(daemon, "actfeed_refusals_total", reason="memory") == 1)
    needed = int(str(raised.value).split("(")[1].split()[0].replace(",", ""))
    assert needed < 1.1 * (64 + 16) * ROW_BYTES  # A batch and a chunk.
    feed = served(needed)[1](transport=transport)
    assert ids_of(feed.iter_steps(5)) == expected()[:5]


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
def test_feeds_that_come_and_go_share_a_small_budget(served, expected):
    daemon, feed = served(int(1.5 * WINDOW_BYTES))

    def job(seed):
        options = {"seed": seed, "shuffle": [WINDOW, False, "global"][seed % 3]}
        with feed(transport=["shm", "grpc"][seed % 2], **options) as own:
            steps = ids_of(within_budget(daemon, own.iter_steps(30 + 10 * seed)))
            ids_of([own.gather(steps[0])])
        return steps == expected(**options)[: len(steps)]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(job, range(9)))
    eventually(lambda: daemon.runtime.budget.usage()[1:3] == (0, 0))


def test_jobs_of_a_sweep_share_reads_at_their_own_pace(served):
    daemon, feed = served(int(3 * WINDOW_BYTES))
    jobs = [feed(name=f"job {n}", prefetch=1).iter_steps(512) for n in range(4)]
    streams = [ids_of(itertools.islice(job, 15 * n)) for n, job in enumerate(jobs)]
    for batches in itertools.zip_longest(*jobs):
        for stream, batch in zip(streams, batches, strict=True):
            stream += ids_of([batch] if batch else [])
    assert streams[0] == streams[1] == streams[2] == streams[3]
    assert read(daemon) < 1.05 * STORE_BYTES + 2 * WINDOW_BYTES


def test_a_stalled_job_gives_its_window_to_others_and_loses_nothing(served, expected, monkeypatch):
    monkeypatch.setattr(reader, "IDLE_SECONDS", 0.0)
    daemon, feed = served(int(1.5 * WINDOW_BYTES))
    stalled = feed(prefetch=0)
    first = ids_of(stalled.iter_steps(3))
    with warnings.catch_warnings(action="error"):  # It gets a whole window, not half the budget.
        assert ids_of(feed(seed=1, prefetch=0)) == expected(seed=1)
    assert read(daemon) < 1.03 * STORE_BYTES + 2 * WINDOW_BYTES
    assert first + ids_of(stalled) == expected()


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
def test_streams_at_rest_make_room_for_a_new_one(served, expected):
    _, feed = served("1MiB")  # Eight batches.
    feeds = [feed(prefetch=0, shuffle=False) for _ in range(10)]
    for batch in expected(shuffle=False)[:2]:
        assert [ids_of(own.iter_steps(1)) for own in feeds] == [[batch]] * 10


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
def test_only_the_streams_that_are_in_the_way_are_ended(served):
    daemon, feed = served("1MiB")
    for number in range(4):
        next(iter(feed(prefetch=0, shuffle=False, name=f"job {number}")))
    usage = daemon.runtime.budget.usage()
    daemon.runtime.budget.reserve(usage.limit - usage.reserved + 1, "a newcomer")()
    open_streams = [metric(daemon, "actfeed_open_streams", run=f"job {n}") for n in range(4)]
    assert open_streams == [0, 1, 1, 1]


def test_chunks_that_were_never_read_are_not_hits(tmp_path, open_feed):
    path = write_store(tmp_path / "s", 1024)
    (path / "x/c").rename(tmp_path / "aside")
    with serve({"s": path}) as daemon:
        feed = open_feed("s", server=daemon.address, prefetch=0)
        with pytest.raises(CorruptDataError):
            next(iter(feed))
        (tmp_path / "aside").rename(path / "x/c")
        next(iter(feed))
        assert feed.stats()["cache_hits"] == 0


def test_a_client_that_stops_reading_mid_parcel_holds_no_window(served, expected):
    daemon, feed = served(int(1.5 * WINDOW_BYTES))
    spec = feed()._source.spec
    requests = [pb.StreamRequest(start=pb.Start(feed=spec))]
    requests += [pb.StreamRequest(credit=pb.Credit(parcels=1))] * 64
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(daemon.address, options) as channel:
        method = f"/{SERVICE}/Stream"
        stream = channel.stream_stream(
            method, pb.StreamRequest.SerializeToString, pb.Reply.FromString
        )
        replies = stream(iter(requests))
        first = next(reply for reply in replies if reply.data)
        release = daemon.runtime.budget.reserve(WINDOW_BYTES, "another feed")
        assert used(daemon) <= daemon.runtime.budget.limit
        release()
        data = first.data + b"".join(reply.data for reply in replies)
    for parcel, ids in zip(np.frombuffer(data, "f4").reshape(64, -1), expected(), strict=False):
        np.testing.assert_array_equal(parcel[: 64 * WIDTH], rows_for(ids, WIDTH).ravel())


def test_ranks_read_only_their_own_lanes(served):
    daemon, feed = served(WINDOW_BYTES)
    for rank in range(2):
        with feed(rank=rank, world_size=4, prefetch=0) as own:
            ids_of(own.iter_steps(512 - 64))  # The last window is read ahead.
    assert 0.4 * STORE_BYTES < read(daemon) < 0.52 * STORE_BYTES


def test_the_daemon_sends_nothing_without_a_credit(served):
    daemon, feed = served("64MiB")
    for transport in ("shm", "grpc"):
        next(iter(feed(transport=transport, prefetch=3)))

    def sent(transport):
        return metric(daemon, "actfeed_served_rows_total", transport=transport)

    eventually(lambda: sent("shm") == sent("grpc") == 4 * 64)
    feed().row_ids(0)  # A round trip later, there is still no more.
    assert sent("shm") == sent("grpc") == 4 * 64


def test_a_mask_of_a_hundred_million_rows_is_uploaded_once(tmp_path, open_feed, monkeypatch):
    total = 100_000_000
    with actfeed.Writer(tmp_path / "s") as writer:
        for start in range(0, total, total // 4):
            writer.append(np.arange(start, start + total // 4, dtype=np.uint32).astype(np.uint8))
    mask = np.ones(total, bool)
    mask[::3] = False
    uploads, upload = [], actfeed._remote.link.Link.upload
    monkeypatch.setattr(
        actfeed._remote.link.Link, "upload", lambda *args: uploads.append(upload(*args))
    )
    with serve({"s": tmp_path / "s"}) as daemon:
        for seed in range(2):
            options = {"arrays": ["activations", "row_id"], "subset": mask, "seed": seed}
            feed = open_feed(
                "s", server=daemon.address, shuffle=actfeed.Window(rows=9999), **options
            )
            batch = next(iter(feed))
            assert feed.num_rows == mask.sum()
            assert (batch["row_id"] % 3).all()
            assert (batch["activations"] == batch["row_id"] % 256).all()
    assert len(uploads) == 1


def test_a_feed_gets_its_share_while_other_leases_keep_ending():
    budget, stop = Budget(1000), threading.Event()

    def churn(tenant):
        """At every moment it has a lease that has ended, and has not yet been left."""
        last = budget.lease(tenant, [], 0, ahead=False)
        while not stop.wait(0.005):
            budget.end(last)
            following = budget.lease(tenant, [], 0, ahead=False)
            budget.end(following)
            budget.exit(last)
            last = following
        budget.exit(last)

    with budget.tenant(0) as hog, budget.tenant(1) as busy, budget.tenant(2) as newcomer:
        budget.exit(budget.lease(hog, [], 1000, ahead=False))
        with ThreadPoolExecutor(2) as threads:
            threads.submit(churn, busy)
            try:
                eventually(lambda: any(lease.ended_at for lease in budget._leases))
                assert threads.submit(budget.lease, newcomer, [], 300, ahead=False).result(20)
            finally:
                stop.set()
