"""The series that are labelled by store."""

from collections.abc import Set
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from actfeed_storage.base.stopwatch import decoding

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_COUNTERS = {
    "read_bytes": "Bytes read from storage.",
    "read_seconds": "Thread time spent reading from storage.",
    "decode_seconds": "Thread time spent checking and decompressing chunks.",
    "gather_seconds": "Thread time spent copying rows into batches.",
    "send_seconds": "Thread time spent handing batches to gRPC.",
    "cache_hits": "Chunks found in the cache.",
    "cache_misses": "Chunks read from storage.",
    "checksum_failures": "Calls that met a damaged or missing chunk, or damaged metadata.",
}


@dataclass(frozen=True)
class StoreSeries:
    """One store's series, with their labels already looked up."""

    read_bytes: Counter
    read_seconds: Counter
    decode_seconds: Counter
    gather_seconds: Counter
    send_seconds: Counter
    cache_hits: Counter
    cache_misses: Counter
    checksum_failures: Counter
    latency: Histogram

    def read(self, chunks: int, nbytes: int, seconds: float) -> None:
        """Call it on the thread that read, whose stopwatch says how much was decoding."""
        decoded = min(decoding.take(), seconds)
        self.cache_misses.inc(chunks)
        self.read_bytes.inc(nbytes)
        self.read_seconds.inc(seconds - decoded)
        self.decode_seconds.inc(decoded)


class StoreTable(dict[str, StoreSeries]):
    """Looking a store up starts its series at 0, so only served stores may be looked up."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._counters = {
            name: Counter(f"actfeed_{name}", meaning, ["store"], registry=registry)
            for name, meaning in _COUNTERS.items()
        }
        self._latency = Histogram(
            "actfeed_batch_latency_seconds",
            "From starting on a parcel of batches to its being ready to send.",
            ["store"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

    def keep_only(self, stores: Set[str]) -> None:
        for store in set(self) - stores:
            del self[store]
            for metric in (*self._counters.values(), self._latency):
                metric.remove(store)
        for store in stores:
            _ = self[store]

    def __missing__(self, store: str) -> StoreSeries:
        counters = {name: counter.labels(store) for name, counter in self._counters.items()}
        return self.setdefault(store, StoreSeries(**counters, latency=self._latency.labels(store)))
