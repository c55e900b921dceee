import contextlib
import shutil
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import actfeed
from actfeed_proto.errors import CorruptDataError, NotFoundError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.memory.budget import Budget
from actfeed_server.metrics import Metrics, StreamMeter
from actfeed_server.metrics.runs import KEEP_SECONDS, MAX_NAME, MAX_RUNS, Runs
from actfeed_server.metrics.stores import StoreTable
from tests.daemons import eventually, metric, serve
from tests.support import ids_of, write_store


class Bench:
    """Meters on a clock that the test moves."""

    def __init__(self):
        self.now = 0.0
        self.runs = Runs(lambda: self.now)
        self._registry = CollectorRegistry()
        self._registry.register(self.runs)
        self._store = StoreTable(self._registry)["acts"]

    @contextlib.contextmanager
    def stream(self, run="run"):
        meter = StreamMeter(self._store, "shm", lambda: self.now)
        with self.runs.track("acts", run, meter):
            yield meter

    def value(self, name, **labels):
        labels = {"store": "acts", "run": "run", **labels}
        return self._registry.get_sample_value(f"actfeed_{name}", labels)

    def names(self):
        return {s.labels["run"] for family in self.runs.collect() for s in family.samples}


@pytest.fixture
def bench():
    return Bench()


def deliver(meter):
    meter.queued()
    meter.gathered(0)
    meter.sent(pb.Parcel(rows=[10], size=100), 0, 0)


@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
def test_a_run_is_counted_exactly_under_its_own_name(daemon, open_feed, transport):
    run = f'{transport} "a"\\ {{b}}\n\x1b[2J é'
    feed = open_feed(arrays="x", prefetch=0, transport=transport, name=run)
    assert len(list(feed.iter_steps(5))) == 5
    own = {"store": "acts", "run": run}
    eventually(lambda: metric(daemon, "actfeed_served_rows_total", **own) == 5 * 96)
    assert metric(daemon, "actfeed_served_bytes_total", transport=transport, **own) == 5 * 96 * 64
    assert metric(daemon, "actfeed_open_streams", **own) == 1
    assert metric(daemon, "actfeed_trainer_step", **own) >= 3
    assert metric(daemon, "actfeed_trainer_waited_seconds_total", **own) > 0
    feed.close()
    eventually(lambda: metric(daemon, "actfeed_open_streams", **own) == 0)
    assert metric(daemon, "actfeed_served_rows_total", **own) == 5 * 96


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}])
def test_reads_the_cache_and_each_kind_of_work_are_measured(tmp_path, options):
    with serve(
        {"acts": write_store(tmp_path / "acts.zarr", 1024, chunk_rows=64, **options)}
    ) as daemon:
        assert metric(daemon, "actfeed_memory_budget_bytes") == 256 << 20
        for _ in range(2):
            with actfeed.Feed("acts", server=daemon.address, batch_size=512) as feed:
                assert len(list(feed)) == 2
        eventually(lambda: metric(daemon, "actfeed_memory_used_bytes", use="reserved") == 0)
        assert metric(daemon, "actfeed_cache_misses_total") == 1024 // 64
        assert metric(daemon, "actfeed_cache_hits_total") >= 1024 // 64
        assert metric(daemon, "actfeed_memory_used_bytes", use="cached") >= 1024 * 64
        assert metric(daemon, "actfeed_batch_latency_seconds_count") >= 4
        for name in ("read_bytes", *(f"{n}_seconds" for n in ("read", "decode", "gather", "send"))):
            assert metric(daemon, f"actfeed_{name}_total", store="acts") > 0, name
        daemon.engine.budget.resize(1)
        assert metric(daemon, "actfeed_cache_evictions_total") == 1024 // 64


def test_a_damaged_chunk_is_counted_and_an_unknown_store_makes_no_label(store, tmp_path):
    damaged = shutil.copytree(store, tmp_path / "damaged.zarr")
    shard = next(path for path in (damaged / "x/c").rglob("*") if path.is_file())
    shard.write_bytes(b"\xff" * 8 + shard.read_bytes()[8:])
    with serve({"acts": store, "damaged": damaged}) as daemon:
        options = {"server": daemon.address, "batch_size": 100}
        with actfeed.Feed("damaged", **options) as feed, pytest.raises(CorruptDataError):
            ids_of(feed)
        with pytest.raises(NotFoundError):
            actfeed.Feed("typo", **options)
        eventually(lambda: metric(daemon, "actfeed_errors_total", store="damaged") == 1)
        assert metric(daemon, "actfeed_checksum_failures_total", store="damaged") == 1
        assert metric(daemon, "actfeed_checksum_failures_total", store="acts") == 0
        assert metric(daemon, "actfeed_refusals_total", reason="not_found") == 1
        assert b"typo" not in generate_latest(daemon.metrics.registry)


def test_a_folders_stores_have_series_while_they_are_there(store, tmp_path):
    with serve({}, folders=(("", tmp_path),)) as daemon:
        registry = daemon.metrics.registry
        shutil.copytree(store, tmp_path / "fleeting.zarr")
        eventually(lambda: b"fleeting" in generate_latest(registry))
        shutil.rmtree(tmp_path / "fleeting.zarr")
        eventually(lambda: b"fleeting" not in generate_latest(registry))


def test_metrics_answer_while_listing_the_stores_hangs():
    mounted = threading.Event()
    registry = Metrics(Budget(1000), lambda: mounted.wait() * ["acts"]).registry
    assert registry.get_sample_value("actfeed_memory_budget_bytes") == 1000
    mounted.set()
    eventually(lambda: b"acts" in generate_latest(registry))


def test_time_goes_to_the_stage_of_the_oldest_parcel_owed(bench):
    with bench.stream() as meter:
        bench.now += 100
        meter.reported(pb.Credit(parcels=1))
        bench.now += 1
        meter.queued()
        bench.now += 2
        meter.gathered(0)
        bench.now += 4
        meter.sent(pb.Parcel(), 0, 0)
        bench.now += 100
        owed = [bench.value("owed_seconds_total", stage=s) for s in ("load", "gather", "send")]
    assert owed == [1, 2, 4]


def test_a_run_waits_as_long_as_its_slowest_rank(bench):
    with contextlib.ExitStack() as stack:
        meters = [stack.enter_context(bench.stream()) for _ in range(4)]
        for meter in meters:
            meter.reported(pb.Credit())
        bench.now += 10
        for meter, waited in zip(meters, (1, 6, 0, 2), strict=True):
            meter.reported(pb.Credit(waited_seconds=waited, step=20 - waited, ready_batches=waited))
        assert bench.value("trainer_waited_seconds_total") == 6
        assert bench.value("trainer_step") == 14
        assert bench.value("prefetch_ready_batches") == 0
        assert bench.value("open_streams") == 4


def test_a_starved_trainer_shows_before_it_reports_and_is_not_counted_twice(bench):
    with bench.stream() as meter:
        meter.reported(pb.Credit(parcels=1))
        bench.now += 60
        assert bench.value("trainer_waited_seconds_total") == 59
        deliver(meter)
        meter.reported(pb.Credit(waited_seconds=60))
        assert bench.value("trainer_waited_seconds_total") == 60


def test_a_slow_trainer_with_batches_in_hand_is_not_presumed_starved(bench):
    with bench.stream() as meter:
        for _ in range(10):
            meter.reported(pb.Credit(parcels=1, batches=1, ready_batches=3))
            bench.now += 8 * bool(bench.now)
            deliver(meter)
            bench.now += 10
        assert bench.value("trainer_waited_seconds_total") == 0


@pytest.mark.parametrize(
    ("reports", "counted"),
    [((500, 502), 2), ((0, float("nan"), float("inf"), -5), 0), ((0, 1e30), 10), ((0, 3, 1), 3)],
)
def test_only_possible_waits_since_the_stream_opened_are_counted(bench, reports, counted):
    with bench.stream() as meter:
        bench.now += 10
        for waited in reports:
            meter.reported(pb.Credit(waited_seconds=waited))
    assert bench.value("trainer_waited_seconds_total") == counted


def test_a_finished_run_expires_and_an_open_one_does_not(bench):
    with bench.stream("open"):
        with bench.stream("finished"):
            pass
        bench.now += KEEP_SECONDS - 1
        assert bench.names() == {"open", "finished"}
        bench.now += 2
        assert bench.names() == {"open"}


def test_long_names_are_cut_and_stay_apart(bench):
    with bench.stream("x" * 5000 + "1"), bench.stream("x" * 5000 + "2"), bench.stream(""):
        assert sorted(map(len, bench.names())) == [len("(unnamed)"), MAX_NAME, MAX_NAME]


def test_finished_runs_make_way_and_the_overflow_shares_a_name(bench):
    for number in range(MAX_RUNS + 50):
        with bench.stream(f"old-{number}"):
            bench.now += 0.1
    assert bench.names() == {f"old-{number + 50}" for number in range(MAX_RUNS)}
    with contextlib.ExitStack() as stack:
        for number in range(MAX_RUNS + 50):
            stack.enter_context(bench.stream(f"new-{number}"))
        assert len(bench.names()) == MAX_RUNS + 1
        assert bench.value("open_streams", run="(other)") == 50
