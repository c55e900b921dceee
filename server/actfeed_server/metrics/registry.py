"""The daemon's registry, and the hooks through which calls report to it."""

import collections
import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from actfeed_proto.errors import CorruptDataError, Error
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.memory.budget import Budget
from actfeed_server.metrics.followers import Followers
from actfeed_server.metrics.meter import StreamMeter
from actfeed_server.metrics.runs import Runs
from actfeed_server.metrics.stores import StoreTable

_LISTING_SECONDS = 1.0


class Metrics(Collector):
    """`served()` names the stores, whose series then start at 0 and end when they are gone."""

    def __init__(self, budget: Budget, served: Callable[[], Iterable[str]]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._budget = budget
        self._served = served
        self._listing = threading.Lock()
        self.registry = registry = CollectorRegistry()
        registry.register(self)  # First, because it adds stores to the collectors that follow.
        self._stores = StoreTable(registry)
        self._runs = Runs()
        registry.register(self._runs)
        self.followers = Followers()
        registry.register(self.followers)
        self._refusals = Counter(
            "actfeed_refusals", "Calls that were turned away.", ["reason"], registry=registry
        )
        self._errors = Counter(
            "actfeed_errors", "Calls that met a fault.", ["store", "error"], registry=registry
        )
        ProcessCollector(registry=registry)

    def refused(self, reason: str) -> None:
        """A call was turned away. `reason` is one of a few fixed words, never a client's text."""
        self._refusals.labels(reason).inc()

    def failed(self, store: str, error: Error) -> None:
        """A call on a store that is served met a fault of the storage, or of the daemon."""
        self._errors.labels(store, type(error).__name__).inc()
        if isinstance(error, CorruptDataError):
            self._stores[store].checksum_failures.inc()

    def read(self, store: str, chunks: int, nbytes: int, seconds: float) -> None:
        """A read that this thread has just made."""
        self._stores[store].read(chunks, nbytes, seconds)

    def hit(self, store: str, chunks: int) -> None:
        self._stores[store].cache_hits.inc(chunks)

    @contextlib.contextmanager
    def stream(self, start: pb.Start) -> Iterator[StreamMeter]:
        store = start.feed.store
        transport = "shm" if start.ring_slots else "tcp" if start.bulk_connections else "grpc"
        meter = StreamMeter(self._stores[store], transport)
        with self._runs.track(store, start.run, meter):
            yield meter

    def collect(self) -> Iterator[Metric]:
        if self._listing.acquire(blocking=False):
            # Folders are listed on a thread of their own: metrics matter most when a mount hangs.
            lister = threading.Thread(target=self._list_stores, name="actfeed-list", daemon=True)
            try:
                lister.start()
            except RuntimeError:
                self._listing.release()
            else:
                lister.join(_LISTING_SECONDS)
        usage = self._budget.usage()
        yield GaugeMetricFamily("actfeed_memory_budget_bytes", "The memory budget.", usage.limit)
        used = GaugeMetricFamily(
            "actfeed_memory_used_bytes", "Memory taken from the budget.", labels=["use"]
        )
        used.add_metric(["reserved"], usage.reserved)
        used.add_metric(["staged"], usage.staged)
        used.add_metric(["cached"], usage.cached)
        yield used
        yield CounterMetricFamily(
            "actfeed_cache_evictions", "Chunks dropped from the cache.", usage.evictions
        )
        threads = GaugeMetricFamily("actfeed_threads", "Python threads.", labels=["pool"])
        for pool, count in collections.Counter(map(_pool, threading.enumerate())).items():
            threads.add_metric([pool], count)
        yield threads

    def _list_stores(self) -> None:
        try:
            self._stores.keep_only({*self._served(), *self._runs.stores()})
        finally:
            self._listing.release()


def _pool(thread: threading.Thread) -> str:
    named = re.match(r"actfeed-([a-z]+)", thread.name)
    return named[1] if named else "other"
