"""The budget changes how much is read, and never which rows are served."""

import contextlib
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import actfeed
from actfeed.errors import ActfeedWarning, CorruptDataError, LimitError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE
from tests.daemons import eventually, metric, serve
from tests.server.calls import Caller, spec, wait_for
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
    usage = daemon.engine.budget.usage()
    return usage.reserved + usage.staged + usage.cached


def within_budget(daemon, batches):
    for batch in batches:
        assert used(daemon) <= daemon.engine.budget.limit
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
@pytest.mark.slow
def test_a_fraction_of_a_window_gives_the_same_order_and_one_warning(served, expected, k):
    options = {"shuffle": actfeed.Window(rows=ROWS // 2), "prefetch": 0}
    daemon, feed = served(STORE_BYTES // 2 // k)
    with pytest.warns(ActfeedWarning, match="raise --memory") as caught:
        assert ids_of(within_budget(daemon, feed(**options))) == expected(**options)
    assert len(caught) == 1
    assert STORE_BYTES * (k - 0.5) < read(daemon) < 1.02 * (k + 1) * STORE_BYTES


@pytest.mark.parametrize("stride", [1, 5, 7, 40])
def test_gathering_reads_each_chunk_once_and_then_finds_it_cached(served, stride):
    daemon, feed = served("256MiB")
    ids = (3 + stride * np.arange(200)).repeat(np.arange(200) % 2 + 1)[::-1].copy()
    np.testing.assert_array_equal(feed(arrays="x").gather(ids), rows_for(ids, WIDTH))
    np.testing.assert_array_equal(feed(arrays="x").gather(ids[::2]), rows_for(ids[::2], WIDTH))
    assert read(daemon) == len(np.unique(ids // 16)) * (16 * ROW_BYTES + 512)


def test_a_sparse_subset_keeps_only_its_own_rows(served, expected):
    options = {"subset": np.arange(0, ROWS, 8), "shuffle": actfeed.Window(rows=1024), "prefetch": 0}
    daemon, feed = served(6 << 20)  # A window's chunks would take 16 MiB, and its rows take 2.
    assert ids_of(within_budget(daemon, feed(**options))) == expected(**options)
    assert read(daemon) < 1.3 * STORE_BYTES


@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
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
@pytest.mark.slow
def test_feeds_that_come_and_go_share_a_small_budget(served, expected):
    daemon, feed = served(int(1.5 * WINDOW_BYTES))

    def job(seed):
        options = {"seed": seed, "shuffle": [WINDOW, False, "global"][seed % 3]}
        with feed(transport=["shm", "tcp", "grpc"][seed % 3], **options) as own:
            steps = ids_of(within_budget(daemon, own.iter_steps(30 + 10 * seed)))
            ids_of([own.gather(steps[0])])
        return steps == expected(**options)[: len(steps)]

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(job, range(9)))
    eventually(lambda: daemon.engine.budget.usage()[1:3] == (0, 0))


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
    daemon, feed = served(int(1.5 * WINDOW_BYTES))
    stalled = feed(prefetch=0)
    first = ids_of(stalled.iter_steps(3))
    monkeypatch.setattr("actfeed_server.memory.budget.IDLE_SECONDS", 0.0)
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
    usage = daemon.engine.budget.usage()
    daemon.engine.reserve(usage.limit - usage.reserved + 1, "a newcomer").release()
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
    daemon, _ = served(int(1.5 * WINDOW_BYTES))
    shuffle = pb.Shuffle(mode="WINDOW", window_rows=WINDOW.rows, block_rows=16, lanes=8)
    spec = pb.FeedSpec(store="s", batch_size=64, shuffle=shuffle)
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
        newcomer = daemon.engine.reserve(WINDOW_BYTES, "another feed")
        assert used(daemon) <= daemon.engine.budget.limit
        newcomer.release()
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


@pytest.mark.parametrize(
    ("options", "batches"),
    [({}, 25), ({"dtype": "float32"}, 25), ({"dtype": "float64"}, 4), ({"device": "meta"}, 4)],
)
def test_few_batches_are_cast_or_moved_ahead_of_time(served, options, batches):
    daemon, feed = served("4GiB")
    next(iter(feed(arrays="x", batch_size=1024, transport="shm", **options)))
    ring = metric(daemon, "actfeed_memory_used_bytes", use="reserved")
    assert ring // (8 * 1024 * ROW_BYTES) == batches + 1  # Eight slots, and 16 MiB of scratch.


def test_a_large_request_counts_against_the_budget(served):
    daemon, _ = served("1MiB")
    request = pb.GatherRequest(feed=pb.FeedSpec(store="s"), row_ids=bytes(1 << 20))
    with Caller(daemon.address) as caller, pytest.raises(LimitError, match="the request needs"):
        caller.ask("Gather", request)


@pytest.mark.parametrize(("ranks", "slots"), [(4, 4), (16, 2), (64, 2)])
def test_many_ranks_get_two_large_slots_within_a_quarter_of_the_budget(served, ranks, slots):
    daemon, _ = served("64MiB")
    shuffle = pb.Shuffle(mode="WINDOW", window_rows=WINDOW.rows, block_rows=16, lanes=8)
    feed, share = spec("s", batch_size=64, shuffle=shuffle), pb.Share(stop=1, parts=ranks)
    with Caller(daemon.address) as caller:
        start = pb.Start(feed=feed, share=share, ring_slots=8, parcel_batches=64)
        call = caller.open("Stream", pb.StreamRequest(start=start))
        ring = wait_for(call, "ring")
        call.cancel()
    assert ring.slots == slots
    assert 1 / 6 < ranks * ring.slots * ring.slot_bytes / daemon.engine.budget.limit < 1 / 4
