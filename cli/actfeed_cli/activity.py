"""What a daemon did between two scrapes, and what limited each run."""

from collections.abc import Iterator
from dataclasses import dataclass

from actfeed_cli.scrape import Scrape

_FED_BELOW = 0.05
"""A trainer that waits less than this share of the time sets its own pace."""


@dataclass(frozen=True)
class StoreActivity:
    store: str
    streams: int
    rows_per_second: float
    served_bytes_per_second: float
    read_bytes_per_second: float
    cache_hit_share: float | None
    checksum_failures: int


@dataclass(frozen=True)
class RunActivity:
    run: str
    store: str
    streams: int
    transports: list[str]
    step: int | None
    rows_per_second: float
    bytes_per_second: float
    ready_batches: int | None
    waiting_share: float
    limit: str


@dataclass(frozen=True)
class FollowerActivity:
    run: str
    store: str
    lead_rows: int
    disk_bytes: int
    keep_bytes: int | None
    waits: str
    """Who waits for the other: "writer", "run" or "neither"."""


@dataclass(frozen=True)
class Activity:
    seconds: float
    memory_budget_bytes: int
    memory_used_bytes: dict[str, int]
    refusals: dict[str, int]
    stores: list[StoreActivity]
    runs: list[RunActivity]
    followers: list[FollowerActivity]

    @classmethod
    def between(cls, before: Scrape, now: Scrape) -> "Activity":
        def counts(name: str, label: str) -> dict[str, int]:
            return {key: int(count) for (key,), count in now.by(name, label).items()}

        rates = now.since(before)
        return cls(
            now.at - before.at,
            int(now.by("actfeed_memory_budget_bytes")[()]),
            counts("actfeed_memory_used_bytes", "use"),
            counts("actfeed_refusals_total", "reason"),
            list(_stores(now, rates)),
            list(_runs(now, rates)),
            list(_followers(now)),
        )


@dataclass(frozen=True)
class Shares:
    """Seconds a second: a run's waiting, its stages, and the reads of its whole store."""

    waiting: float
    load: float
    gather: float
    send: float
    read: float
    decode: float

    def limit(self, *, moving: bool) -> str:
        if self.waiting < _FED_BELOW:
            return "trainer" if moving else "idle"
        # Loading is reading, decoding and planning. A read that hangs has reported no time yet.
        hung = not (moving or self.read or self.decode)
        busy = max(self.read + self.decode, self.load)
        disk = self.load if hung or not busy else self.load * self.read / busy
        # While the trainer waits and the daemon owes nothing, a credit or a batch is on its way.
        in_flight = max(0.0, self.waiting - self.load - self.gather - self.send)
        blame = {
            "disk": disk,
            "daemon": self.load - disk + self.gather,
            "network": self.send + in_flight,
        }
        return max(blame, key=blame.__getitem__)


def _stores(now: Scrape, rates: Scrape) -> Iterator[StoreActivity]:
    streams = now.by("actfeed_open_streams", "store")
    rows, served, read, hits, misses = (
        rates.by(f"actfeed_{name}_total", "store")
        for name in ("served_rows", "served_bytes", "read_bytes", "cache_hits", "cache_misses")
    )
    for key, failures in sorted(now.by("actfeed_checksum_failures_total", "store").items()):
        lookups = hits[key] + misses[key]
        hit_share = hits[key] / lookups if lookups else None
        yield StoreActivity(
            key[0], int(streams[key]), rows[key], served[key], read[key], hit_share, int(failures)
        )


def _followers(now: Scrape) -> Iterator[FollowerActivity]:
    disk, keep = (now.by(f"actfeed_store_{name}_bytes", "store") for name in ("disk", "keep"))
    lead, writer, run = (
        now.by(f"actfeed_{name}", "store", "run")
        for name in ("writer_lead_rows", "writer_waiting", "follower_waiting")
    )
    for key, rows in sorted(lead.items()):
        waits = "run" if run[key] else "writer" if writer[key] else "neither"
        used, limit = int(disk[key[:1]]), int(keep[key[:1]]) or None
        yield FollowerActivity(key[1], key[0], int(rows), used, limit, waits)


def _runs(now: Scrape, rates: Scrape) -> Iterator[RunActivity]:
    run = ("store", "run")
    streams, steps, ready = (
        now.by(f"actfeed_{name}", *run)
        for name in ("open_streams", "trainer_step", "prefetch_ready_batches")
    )
    rows, nbytes, waited = (
        rates.by(f"actfeed_{name}_total", *run)
        for name in ("served_rows", "served_bytes", "trainer_waited_seconds")
    )
    read, decode = (rates.by(f"actfeed_{n}_seconds_total", "store") for n in ("read", "decode"))
    owed = rates.by("actfeed_owed_seconds_total", *run, "stage")
    transports = sorted(now.by("actfeed_served_rows_total", *run, "transport"))
    starved = now.by("actfeed_follower_waiting", *run)
    for key in sorted(streams, key=lambda key: (not streams[key], key)):
        load, gather, send = (owed[*key, stage] for stage in ("load", "gather", "send"))
        shares = Shares(min(1.0, waited[key]), load, gather, send, read[key[:1]], decode[key[:1]])
        limit = "writer" if starved[key] else shares.limit(moving=bool(rows[key]))
        yield RunActivity(
            run=key[1],
            store=key[0],
            streams=int(streams[key]),
            transports=[labels[2] for labels in transports if labels[:2] == key],
            step=int(steps[key]) if key in steps else None,
            rows_per_second=rows[key],
            bytes_per_second=nbytes[key],
            ready_batches=int(ready[key]) if key in ready else None,
            waiting_share=shares.waiting,
            limit=limit if streams[key] else "ended",
        )
