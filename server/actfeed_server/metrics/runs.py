"""The series that are labelled by run. Clients choose the names, so they are bounded and expire."""

import contextlib
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from actfeed_server.metrics.meter import STAGES, Counts, StreamMeter

MAX_RUNS = 500
MAX_NAME = 100
KEEP_SECONDS = 600.0
_UNNAMED, _OTHER = "(unnamed)", "(other)"


@dataclass
class _Run:
    """The streams that share a store and a name, such as a job's ranks."""

    meters: set[StreamMeter] = field(default_factory=set)
    rows: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    total: Counts = field(default_factory=Counts)
    worst: Counts = field(default_factory=Counts)
    step: int | None = None
    left_at: float = 0.0

    def add(self, meter: StreamMeter) -> None:
        counts = meter.take_counts()
        self.rows[meter.transport] += counts.rows
        self.bytes[meter.transport] += counts.bytes
        self.worst = max(self.worst, counts, key=Counts.delay)

    def update(self) -> None:
        """Ranks step together, so a run is as late as its latest stream. A mean would hide it."""
        for meter in self.meters:
            self.add(meter)
        worst, self.worst = self.worst, Counts()
        self.total.waited += worst.waited
        self.total.owed = [a + b for a, b in zip(self.total.owed, worst.owed, strict=True)]
        self.step = min((m.step for m in self.meters if m.step is not None), default=self.step)


class Runs(Collector):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._runs: dict[tuple[str, str], _Run] = {}

    @contextlib.contextmanager
    def track(self, store: str, name: str, meter: StreamMeter) -> Iterator[None]:
        with self._lock:
            run = self._run(store, run_label(name))
            run.meters.add(meter)
        try:
            yield
        finally:
            with self._lock:
                run.add(meter)
                run.meters.remove(meter)
                run.step = run.step if meter.step is None else meter.step
                run.left_at = self._clock()

    def stores(self) -> set[str]:
        with self._lock:
            return {store for store, _ in self._runs}

    def collect(self) -> list[Metric]:
        def counter(name: str, meaning: str, *more: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"actfeed_{name}", meaning, labels=["store", "run", *more])

        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"actfeed_{name}", meaning, labels=["store", "run"])

        rows = counter("served_rows", "Rows streamed to clients.", "transport")
        nbytes = counter("served_bytes", "Bytes streamed to clients.", "transport")
        waited = counter("trainer_waited_seconds", "Time that the slowest rank waited for data.")
        owed = counter("owed_seconds", "Time that the daemon owed that rank a batch.", "stage")
        streams = gauge("open_streams", "Streams that are open.")
        step = gauge("trainer_step", "The lowest step that the ranks have reported.")
        ready = gauge("prefetch_ready_batches", "Batches in the emptiest prefetch queue.")
        with self._lock:
            for key in self._finished(before=self._clock() - KEEP_SECONDS):
                del self._runs[key]
            for key, run in self._runs.items():
                run.update()
                for transport, count in run.rows.items():
                    rows.add_metric([*key, transport], count)
                    nbytes.add_metric([*key, transport], run.bytes[transport])
                waited.add_metric(key, run.total.waited)
                for stage, seconds in zip(STAGES, run.total.owed, strict=True):
                    owed.add_metric([*key, stage], seconds)
                streams.add_metric(key, len(run.meters))
                if run.step is not None:
                    step.add_metric(key, run.step)
                if run.meters:
                    ready.add_metric(key, min(meter.ready_batches for meter in run.meters))
        return [rows, nbytes, waited, owed, streams, step, ready]

    def _run(self, store: str, name: str) -> _Run:
        if (store, name) not in self._runs and len(self._runs) >= MAX_RUNS:
            if finished := self._finished(before=float("inf")):
                del self._runs[min(finished, key=lambda key: self._runs[key].left_at)]
            else:
                name = _OTHER
        return self._runs.setdefault((store, name), _Run())

    def _finished(self, before: float) -> list[tuple[str, str]]:
        return [key for key, run in self._runs.items() if not run.meters and run.left_at < before]


def run_label(name: str) -> str:
    """A sweep's long names often differ only at the end, so a cut one keeps a hash of the whole."""
    if len(name) > MAX_NAME:
        return f"{name[: MAX_NAME - 9]}~{zlib.crc32(name.encode()):08x}"
    return name or _UNNAMED
