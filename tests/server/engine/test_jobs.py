"""Streams with one fingerprint share their plan, reads and buffers, and never hold up another."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import actfeed
from actfeed import Window
from actfeed_proto.errors import SubsetMissingError
from actfeed_server.engine import lookups
from actfeed_storage.io.files import Files
from actfeed_storage.order import rows as row_orders
from actfeed_storage.order.selection import from_sorted_ids
from actfeed_storage.read.tagged_reader import TaggedReader
from tests.daemons import eventually
from tests.server.engine.callers import Bench
from tests.support import rows_for, write_store

ROWS, WIDTH, BATCH = 32_768, 256, 256
STORE_BYTES = ROWS * 4 * WIDTH  # 32 MiB
WINDOW = Window(rows=ROWS // 4, block_rows=16, lanes=8)
WINDOW_BYTES, WINDOW_STEPS, STEPS = STORE_BYTES // 4, ROWS // 4 // BATCH, ROWS // BATCH


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("big") / "s", ROWS, WIDTH)


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    path, lengths = tmp_path_factory.mktemp("items") / "s", np.arange(300) % 7
    with actfeed.Writer(path, chunk_rows=4) as writer:
        writer.append({"x": rows_for(range(lengths.sum()), 64)}, lengths=lengths)
    return path


def job(path, windows, **options):
    return Bench(
        path, windows * WINDOW_BYTES, **{"shuffle": WINDOW, "batch_size": BATCH, **options}
    )


def in_step(streams, steps):
    """Each stream's batches, taken as ranks do: none gets a step ahead of the others."""
    barrier = threading.Barrier(len(streams), timeout=60)

    def train(stream):
        batches = []
        for _ in range(steps):
            barrier.wait()
            batches += stream.take(1)
        return batches

    with ThreadPoolExecutor(len(streams)) as threads:
        return list(threads.map(train, streams))


def test_the_engine_runs_without_grpc_or_protobuf(store):
    code = f"""
import sys
sys.modules["grpc"] = sys.modules["google.protobuf"] = None
import actfeed_server.engine.lookups, actfeed_server.engine.estimate
from actfeed_server.engine.catalog import Catalog, Served
from actfeed_storage.read.opening import ReadOptions
print(Catalog(Served(None), ReadOptions()).latest({str(store)!r}).store.rows)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1000\n"


@pytest.mark.parametrize("windows", [2.7, 1.4, 0.4])
@pytest.mark.slow
def test_many_ranks_read_what_one_does_within_a_quarter_of_the_budget(big, windows):
    reads = {}
    for ranks in (1, 32):
        with job(big, windows) as bench:
            streams = [bench.stream(rank, ranks, parcel_batches=64) for rank in range(ranks)]
            joined = np.concatenate(in_step(streams, STEPS - 1), axis=1)
            assert joined.tolist() == bench.expected(range(STEPS - 1))
            assert bench.budget.usage().reserved < bench.budget.limit / 4
            reads[ranks] = sum(bench.reads)
            assert bool(streams[-1].cursor.job.shortage.warning) == (windows < 1)
    assert reads[32] <= 1.1 * reads[1] + WINDOW_BYTES  # Read-ahead may be further or less far on.


def test_ranks_that_come_one_by_one_end_up_sharing_one_plan(big, monkeypatch):
    listed, real = [], row_orders.RowOrder.batches
    with job(big, 2.7) as bench:
        streams = []
        for rank in (9, 0, 15, 3, *(r for r in range(16) if r not in (9, 0, 15, 3))):
            streams.append(bench.stream(rank, 16))
            assert streams[-1].take(1) == bench.expected([0], rank, 16)
        monkeypatch.setattr(
            row_orders.RowOrder, "batches", lambda *given: listed.append(given) or real(*given)
        )
        in_step(streams, STEPS - 2)
        assert sum(bench.reads) < 1.05 * STORE_BYTES + WINDOW_BYTES
    assert len(listed) <= 2 * 4  # Twice for a window, if its read-ahead found no room at first.


def test_a_late_rank_has_few_windows_listed_again_and_then_more_and_more(big, monkeypatch):
    listed, real = [], row_orders.RowOrder.batches
    with job(big, 40, shuffle=Window(rows=BATCH, block_rows=16, lanes=8)) as bench:
        early, expected = bench.stream(0, 2), bench.expected(range(STEPS), 1, 2)
        early.take(1)
        eventually(lambda: not early.cursor.job._plans)
        monkeypatch.setattr(
            row_orders.RowOrder, "batches", lambda *given: listed.append(given) or real(*given)
        )
        assert bench.stream(1, 2).take(STEPS) == expected
    assert [stop - first for _, _, first, stop, *_ in listed[:4]] == [1, 4, 16, 64]


@pytest.mark.parametrize("windows", [8, 2.7, 1.4, 0.4])
@pytest.mark.slow
def test_a_stalled_rank_holds_up_no_other_and_loses_nothing(big, windows):
    with job(big, windows) as bench:
        stalled, *others = (bench.stream(rank, 4) for rank in range(4))
        first = stalled.take(3)
        for rank, batches in enumerate(in_step(others, STEPS + 9), 1):
            assert batches == bench.expected(range(STEPS + 9), rank, 4)
        assert first + stalled.take(STEPS) == bench.expected(range(STEPS + 3), 0, 4)


def test_ranks_in_different_windows_go_on_when_both_are_taken(big, monkeypatch):
    monkeypatch.setattr("actfeed_server.engine.cursor.IDLE_SECONDS", 0)
    with job(big, 2.7) as bench:
        behind, ahead = (bench.stream(rank, 2) for rank in range(2))
        behind.take(1)
        ahead.take(WINDOW_STEPS + 1)
        eventually(lambda: not ahead.cursor.job._plans)  # The third window has found no room.
        free = bench.budget.limit - bench.budget.usage().reserved
        bench.callback(bench.budget.reserve(free - WINDOW_BYTES // 2, "a newcomer").release)
        assert ahead.take(1) == bench.expected([WINDOW_STEPS + 1], 1, 2)
        assert behind.take(1) == bench.expected([1], 0, 2)


def test_a_failed_plan_fails_only_the_ranks_that_waited_for_it(big, monkeypatch):
    with job(big, 2.7) as bench:
        early, late = (bench.stream(rank, 2) for rank in range(2))
        with monkeypatch.context() as patch:
            patch.setattr(row_orders.RowOrder, "batches", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                early.take(1)
        assert late.take(1) == bench.expected([0], 1, 2)


def test_a_far_away_rank_reads_only_its_own_lanes(big):
    with job(big, 4) as bench:
        near = [bench.stream(rank, 8) for rank in range(1, 8)]
        far = bench.stream(0, 8, step=100 * STEPS)
        assert far.take(WINDOW_STEPS) == bench.expected(
            range(100 * STEPS, 100 * STEPS + WINDOW_STEPS), 0, 8
        )
        assert sum(bench.reads) < 1.05 * 2 * STORE_BYTES / 8  # Its part of this epoch and the next.
        assert in_step(near, 2)[0] == bench.expected(range(2), 1, 8)


def test_a_far_away_rank_of_a_global_shuffle_plans_nothing_before_its_start(big, monkeypatch):
    firsts, real = [], row_orders.RowOrder.batches
    monkeypatch.setattr(
        row_orders.RowOrder, "batches", lambda *given: firsts.append(given[1:3]) or real(*given)
    )
    with job(big, 8, shuffle="global", batch_size=2) as bench:
        bench.stream(0, 2)
        assert bench.stream(1, 2, step=10_000).take(1) == bench.expected([10_000], 1, 2)
    assert min(firsts) == (0, 10_000)


def test_a_feed_of_empty_items_gives_empty_batches(tmp_path):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"x": rows_for(range(1), 4)}, lengths=[1] + [0] * 50_000)
    empty = from_sorted_ids(np.arange(1, 50_001))
    with Bench(tmp_path / "s", 16 << 20, by_item=True, subset_digest=empty.digest) as bench:
        payload = empty.payload().tobytes()
        bench.engine.uploads.put("s", empty.form, len(payload), iter([payload]))
        assert bench.stream().take(2) == [[], []]


def test_a_job_whose_planning_hangs_holds_up_no_other_job(big, monkeypatch):
    freed, real = threading.Event(), row_orders.RowOrder.batches

    def batches(order, *arguments):
        return (order.batch_size != 100 or freed.wait(60)) and real(order, *arguments)

    monkeypatch.setattr(row_orders.RowOrder, "batches", batches)
    with job(big, 8) as bench, ThreadPoolExecutor() as threads:
        hung = threads.submit(bench.stream(batch_size=100).take, 1)
        assert bench.stream().take(STEPS) == bench.expected(range(STEPS))
        assert not hung.done()
        freed.set()
        assert hung.result() == bench.expected([0], batch_size=100)


@settings(max_examples=40)
@given(
    memory=st.sampled_from([60_000, 200_000, 2_000_000]),
    shuffle=st.sampled_from([False, "global", Window(rows=200, block_rows=4, lanes=3)]),
    by_item=st.booleans(),
    where=st.sampled_from(["", "hash(row_id) < 0.3"]),
    batch_size=st.integers(1, 23),
    ranks=st.integers(1, 7),
    moves=st.lists(st.tuples(st.integers(0, 6), st.integers(1, 40), st.booleans()), max_size=12),
)
@pytest.mark.slow
def test_every_rank_gets_its_own_rows_however_the_ranks_move(
    sequences, memory, ranks, moves, **options
):
    with pytest.MonkeyPatch.context() as patch, Bench(sequences, memory, **options) as bench:
        patch.setattr("actfeed_server.engine.cursor.IDLE_SECONDS", 0)
        patch.setattr("actfeed_server.engine.job.TICK_SECONDS", 0.001)
        if options["where"]:  # A filter takes more memory to run than these budgets have.
            bench.budget.resize(1 << 30)
            bench.engine.open_feed(bench.spec(), bench.caller())
            bench.budget.resize(memory + 100_000)
        streams, steps = {}, [0] * ranks
        for rank, count, reconnect in moves:
            rank %= ranks
            if reconnect and rank in streams:
                streams.pop(rank).close()
            if rank not in streams:
                streams[rank] = bench.stream(rank, ranks, steps[rank], parcel_batches=1 + rank)
            wanted = range(steps[rank], steps[rank] + count)
            assert streams[rank].take(count) == bench.expected(wanted, rank, ranks)
            assert sum(bench.budget.usage()[1:4]) <= bench.budget.limit
            steps[rank] += count
    assert bench.budget.usage().staged == 0


def test_a_scattered_selection_stays_in_memory_beside_a_job_that_fills_the_cache(big):
    held_out = {"where": "hash(row_id) < 0.02", "shuffle": "global", "batch_size": 100}
    with job(big, 2.7) as bench:

        def validate(epoch):
            before = len(bench.reads)
            for rank in range(2):
                stream = bench.stream(rank, 2, 7 * epoch, **held_out)
                steps = range(7 * epoch, 7 * epoch + 7)
                assert stream.take(7) == bench.expected(steps, rank, 2, **held_out)
                stream.close()
            return sum(bench.reads[before:])

        assert validate(0) > 0.2 * STORE_BYTES
        training = bench.stream()
        training.take(2 * STEPS)
        training.close()
        assert (validate(1), validate(2)) == (0, 0)


def test_the_pass_over_a_subset_is_made_once_for_all_ranks_and_calls(big, monkeypatch):
    passes, real = [], row_orders.block_sequence
    monkeypatch.setattr(
        row_orders, "block_sequence", lambda *given: passes.append(given[3]) or real(*given)
    )
    options = {"where": "row_id % 9 > 0", "shuffle": Window(rows=2048, block_rows=1)}
    with job(big, 8, **options) as bench:
        served = np.concatenate([bench.stream(rank, 4).take(1)[0] for rank in range(4)])
        for _ in range(3):
            ids = lookups.row_ids(bench.engine, bench.spec(), 0, 0, bench.caller())
            assert ids.tolist() == served.tolist()
    assert 0 < len(passes) == len(set(passes))  # Read-ahead may have reached the next epoch.


def test_of_many_ranks_that_lack_a_subset_one_is_asked_for_it(big):
    subset, uploads = from_sorted_ids(np.arange(0, ROWS, 100)), []
    with job(big, 8, subset_digest=subset.digest) as bench:

        def start(rank):
            try:
                return bench.stream(rank, 16)
            except SubsetMissingError:
                uploads.append(payload := subset.payload().tobytes())
                bench.engine.uploads.put("s", subset.form, len(payload), iter([payload]))
                return bench.stream(rank, 16)

        with ThreadPoolExecutor(16) as threads:
            assert {s.cursor.job.feed.rows for s in threads.map(start, range(16))} == {subset.count}
    assert len(uploads) == 1


def test_another_rank_is_asked_if_the_first_never_uploads(big, monkeypatch):
    monkeypatch.setattr("actfeed_server.engine.uploads._START_SECONDS", 0.05)
    with job(big, 8, subset_digest="0" * 32) as bench:
        for _ in range(2):
            with pytest.raises(SubsetMissingError):
                bench.stream()


def test_a_job_whose_windows_keep_being_taken_is_warned(big):
    with job(big, 1.5) as bench:
        stream = bench.stream()
        stream.take(1)
        assert not stream.cursor.job.shortage.warning
        for step in range(1, 9):
            usage = bench.budget.usage()
            bench.engine.reserve(usage.limit - usage.reserved, "a newcomer").release()
            assert stream.take(1) == bench.expected([step])
        assert "for want of memory" in stream.cursor.job.shortage.warning


def test_row_ids_and_cached_rows_do_not_open_the_store_again(tmp_path):
    path = write_store(tmp_path / "s")
    with Bench(path, 1 << 26) as bench:
        stream = bench.stream()
        (served,), spec = stream.take(1), stream.cursor.job.feed.spec
        stream.close()
        path.rename(tmp_path / "away")
        ids = lookups.row_ids(bench.engine, spec, 0, 0, bench.caller())
        assert ids.tolist() == served
        ((_, data),) = lookups.gather(bench.engine, spec, ids, bench.caller())
        np.testing.assert_array_equal(data.view("f4").reshape(-1, 16), rows_for(served))


@pytest.mark.parametrize(("read_seconds", "most"), [(0, 1 << 20), (1e6, 2 << 20)])
def test_a_slow_disk_gets_small_reads_since_each_is_progress(big, monkeypatch, read_seconds, most):
    monkeypatch.setattr("actfeed_server.engine.loader._READ_SECONDS", read_seconds)
    with job(big, 100, shuffle="global", batch_size=ROWS) as bench:
        bench.stream().take(1)
        sizes = bench.reads.copy()
    assert sizes[0] == pytest.approx(1 << 20, rel=0.01)
    assert max(sizes) == pytest.approx(most, rel=0.01)


def test_a_store_whose_reads_hang_takes_no_threads_from_another(big, store, monkeypatch):
    freed, real, earlier = threading.Event(), TaggedReader.read, set(threading.enumerate())

    def read(reader, *arguments):
        return (reader.rows != ROWS or freed.wait(60)) and real(reader, *arguments)

    def readers():
        return sum(t.name == "actfeed-read" for t in set(threading.enumerate()) - earlier)

    monkeypatch.setattr(TaggedReader, "read", read)
    with job(big, 200) as bench, ThreadPoolExecutor(8) as threads:
        bench.engine.catalog.served.stores["other"] = str(store)
        hung = [threads.submit(bench.stream(seed=seed).take, 1) for seed in range(8)]
        try:
            eventually(lambda: readers() == Files.threads)
            assert len(bench.stream(store="other").take(3)) == 3
            assert not any(future.done() for future in hung)
        finally:
            freed.set()


def test_unused_results_never_cause_a_refusal(big, monkeypatch):
    """A column that is overwritten often fills the budget with its old weights and filters."""

    def use(key):
        with bench.engine.results.use(key, "", 0, lambda _: np.empty(1 << 16, "u1"), print):
            pass

    def reserve_after_a_rival(nbytes, what):
        if what == "a stream" and rivals:
            usage = bench.budget.usage()
            if usage.limit - usage.reserved >= nbytes:
                bench.callback(reserve(usage.limit - usage.reserved, rivals.pop()).release)
        return reserve(nbytes, what)

    with Bench(big, 1 << 20) as bench:
        for key in range(20):
            use(key)
        reserve, rivals = bench.budget.reserve, ["a rival"] * 5
        monkeypatch.setattr(bench.budget, "reserve", reserve_after_a_rival)
        assert bench.engine.reserve(1 << 16, "a stream").nbytes == 1 << 16
        assert not rivals


def test_a_newcomer_cannot_take_the_memory_of_a_running_jobs_order(big):
    options = {"where": "row_id % 300 == 0", "shuffle": Window(rows=32, block_rows=1)}
    with job(big, 1, batch_size=4, **options) as bench:
        expected, stream = bench.expected(range(60)), bench.stream()
        assert stream.cursor.job.feed.order.nbytes > 4096
        served = stream.take(1)
        eventually(lambda: not stream.cursor.job._plans)
        bench.engine.results.drop_unused(bench.budget.limit)
        usage = bench.budget.usage()
        bench.callback(bench.engine.reserve(usage.limit - usage.reserved, "a newcomer").release)
        assert served + stream.take(59) == expected  # Through two ends of an epoch.
