"""The series of followed stores, from what their followers last said."""

import collections
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.metrics.runs import MAX_RUNS, run_label
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.format.places import MOST_PLACES
from actfeed_storage.format.spans import disk_bytes, lead_rows


class _Follower(NamedTuple):
    store: str
    run: str
    row: int
    waiting: bool
    expires_at: float


class _Store(NamedTuple):
    rows: int
    disk_bytes: int
    keep: int
    lead_rows: int | None
    """None if its writer waits for nobody."""


class Followers(Collector):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._followers: dict[str, _Follower] = {}
        self._stores: dict[str, _Store] = {}

    def note(self, place: pb.Place, manifest: Manifest) -> None:
        limited = manifest.keep and not manifest.finished
        lead = lead_rows(manifest) if limited else None
        until = self._clock() + place.lease_seconds * (not place.closed)
        follower = _Follower(place.store, run_label(place.run), place.row, place.waiting, until)
        with self._lock:
            if len(self._followers) >= MOST_PLACES:
                del self._followers[next(iter(self._followers))]
            self._followers[place.follower] = follower
            self._stores[place.store] = _Store(
                manifest.head.rows, disk_bytes(manifest), manifest.keep, lead
            )

    def collect(self) -> list[Metric]:
        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"actfeed_{name}", meaning, labels=["store", *labels])

        disk = gauge("store_disk_bytes", "What a followed store's activations take on disk.")
        keep = gauge("store_keep_bytes", "Its disk limit, if it has one.")
        lead = gauge(
            "writer_lead_rows", "Rows committed beyond the start of the run's span.", "run"
        )
        held = gauge("writer_waiting", "1 while the writer waits for the run.", "run")
        waiting = gauge("follower_waiting", "1 while the run waits for the writer.", "run")
        with self._lock:
            now = self._clock()
            self._followers = {k: f for k, f in self._followers.items() if f.expires_at > now}
            runs = collections.defaultdict(list)
            for follower in self._followers.values():
                runs[follower.store, follower.run].append(follower)
            stores = self._stores = {name: self._stores[name] for name, _ in runs}
        for name, store in stores.items():
            disk.add_metric([name], store.disk_bytes)
            if store.keep:
                keep.add_metric([name], store.keep)
        for key, ranks in list(runs.items())[:MAX_RUNS]:
            store = stores[key[0]]
            ahead = max(0, store.rows - min(rank.row for rank in ranks))
            lead.add_metric(key, ahead)
            held.add_metric(key, store.lead_rows is not None and ahead >= store.lead_rows)
            waiting.add_metric(key, any(rank.waiting for rank in ranks))
        return [disk, keep, lead, held, waiting]
