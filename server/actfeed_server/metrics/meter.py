"""Follows one stream: what it was sent, how long its trainer waited, and for what."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.metrics.stores import StoreSeries

STAGES = ("load", "gather", "send")
_LOAD, _GATHER, _SEND = range(3)
_GRACE_SECONDS = 1.0


@dataclass
class Counts:
    """What a stream has done since it was last asked."""

    rows: int = 0
    bytes: int = 0
    waited: float = 0.0
    owed: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))
    """Seconds that the oldest parcel owed spent in each stage."""

    def delay(self) -> tuple[float, float]:
        return self.waited, sum(self.owed)


class StreamMeter:
    """Each parcel passes `reported`, `queued` (unless its thread fills it), `gathered`, `sent`.

    A client reports its waiting only with a credit, so one that is starved right now says nothing.
    Once a parcel has been owed for longer than the client's batches can last, the trainer is
    presumed to be waiting. Its next reports then add only what exceeds that.
    """

    def __init__(
        self, store: StoreSeries, transport: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.transport = transport
        self.step: int | None = None
        self.ready_batches = 0
        self._store = store
        self._clock = clock
        self._lock = threading.Lock()
        self._counts = Counts()
        self._credited = self._queued = self._gathered = self._sent = self._batches = 0
        self._opened_at = self._settled_at = self._active_at = clock()
        self._baseline: float | None = None
        self._waited = self._step_seconds = 0.0
        self._in_hand = 0  # Batches that the client is known to have.

    def reported(self, credit: pb.Credit) -> None:
        with self._lock:
            now = self._active_at = self._settle()
            self._credited += credit.parcels + len(credit.slots)
            self.step, self.ready_batches = credit.step, credit.ready_batches
            self._in_hand = credit.ready_batches + credit.batches
            # A client's total outlasts reconnections, so the first one here is the baseline.
            if self._baseline is None:
                self._baseline = credit.waited_seconds
            waited, age = credit.waited_seconds - self._baseline, now - self._opened_at
            if math.isfinite(waited):
                self._wait(min(waited, age) - self._waited)
            if self._batches:  # Not the reported step, which jumps when a job resumes.
                taken = max(1, self._batches - credit.ready_batches)
                self._step_seconds = (age - self._waited) / taken

    def queued(self) -> None:
        """The next parcel's rows are in memory, and it waits for a thread to gather them."""
        with self._lock:
            self._settle()
            self._queued = max(self._queued, self._gathered) + 1

    def gathered(self, seconds: float) -> None:
        self._store.gather_seconds.inc(seconds)
        with self._lock:
            self._settle()
            self._gathered += 1

    def sent(self, parcel: pb.Parcel, latency: float, seconds: float, gathering: float = 0) -> None:
        """Of `seconds`, `gathering` went on gathering frames between their sends."""
        store, rows = self._store, parcel.rows
        store.latency.observe(latency)
        store.send_seconds.inc(max(0, seconds - gathering))
        if gathering:
            store.gather_seconds.inc(gathering)
        with self._lock:
            self._active_at = self._settle()
            self._sent += 1
            self._batches += len(rows)
            self._in_hand += len(rows)
            self._counts.rows += sum(rows)
            self._counts.bytes += parcel.size

    def take_counts(self) -> Counts:
        with self._lock:
            self._settle()
            counts, self._counts = self._counts, Counts()
            return counts

    def _settle(self) -> float:
        """Account for the time since the last event, and return the present."""
        then, now = self._settled_at, self._clock()
        self._settled_at, sent = now, self._sent
        if self._credited > sent:
            stage = _SEND if self._gathered > sent else _GATHER if self._queued > sent else _LOAD
            self._counts.owed[stage] += now - then
            dry_at = self._active_at + self._in_hand * self._step_seconds + _GRACE_SECONDS
            if now > dry_at:
                self._wait(now - max(then, dry_at))
        return now

    def _wait(self, seconds: float) -> None:
        if seconds > 0:
            self._waited += seconds
            self._counts.waited += seconds
