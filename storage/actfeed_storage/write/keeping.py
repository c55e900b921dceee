"""Keeps a store's activations within its disk limit: what to drop, and when to wait."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from actfeed_storage.base.sizes import format_size
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.format.places import PLACES, Place, read_places
from actfeed_storage.format.spans import (
    disk_bytes,
    first_overlap,
    held_rows,
    held_stretches,
    lead_rows,
    room_rows,
)
from actfeed_storage.io.durable import writing
from actfeed_storage.io.locations import Location
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.sink import Sink

logger = logging.getLogger("actfeed")

POLL_SECONDS = 0.1
"""No file system signals what another host has written, so a waiting writer looks this often."""


class Turn(NamedTuple):
    rows: range
    """What to write now. Empty if the writer has to wait."""
    drop: Sequence[range] = ()
    """The spans to drop first."""


def next_turn(manifest: Manifest, places: Sequence[int], wanted: range, least: int) -> Turn:
    """For a writer that would add `wanted`, of which it cannot split the first `least` rows.

    `places` has each follower's row. A dropped span that the slowest is about to need comes first.
    """
    size, lead = manifest.span_rows, lead_rows(manifest)
    free = room_rows(manifest) - held_rows(manifest, wanted.start)
    if not places:
        return Turn(wanted[:free] if free >= least else wanted[:0])
    slowest = min(places)
    spans = _held_spans(manifest)
    spare = [span for span in spans if span.stop <= slowest]
    if missing := first_overlap(manifest.dropped, range(slowest, slowest + lead)):
        start = max(missing.start, slowest - slowest % size)
        rows, least = range(start, start + size), size
        # Nothing may have been passed, so later spans make way, those that others need last.
        later = [span for span in reversed(spans) if span.start >= slowest + lead]
        spare += sorted(later, key=lambda s: any(at < s.stop <= at + lead for at in places))
    elif wanted.start < slowest + lead:
        rows = wanted[: max(least, slowest + lead - wanted.start)]
    else:
        return Turn(wanted[:0])
    drop = spare[: max(0, -(-(len(rows) - free) // size))]
    free += size * len(drop)
    return Turn(rows[:free], drop) if free >= least else Turn(wanted[:0])


def _held_spans(manifest: Manifest) -> list[range]:
    """The whole, committed spans that are on disk, oldest first."""
    size, held = manifest.span_rows, held_stretches(manifest.dropped, manifest.head.rows)
    starts = (range(rows.start, rows.stop - size + 1, size) for rows in held)
    return [range(start, start + size) for some in starts for start in some]


class Keeper:
    """Rank 0's. Only a writer that `recomputes` waits for a follower whose rows are dropped."""

    def __init__(self, sink: Sink, committer: Committer, *, recomputes: bool) -> None:
        self._sink = sink
        self._committer = committer
        self._recomputes = recomputes
        self._named: set[str] = set()
        self._seen: list[Place] = []
        self._look_at = 0.0
        sink.make_folder(PLACES)

    def turn(self, wanted: range, least: int) -> range:
        """`next_turn`'s rows, once there is room for them."""
        committer = self._committer
        places = self._places()
        rows, drop = next_turn(committer.manifest, [p.row for p in places], wanted, least)
        if drop:
            committer.drop(drop)
        if not rows and (holder := _holder(places)) not in self._named:
            self._named.add(holder)
            logger.warning("the writer of %s waits for %s", self._sink.files.location, holder)
        return rows

    def is_needed(self) -> bool:
        return owes_rows(self._committer.manifest, self._places())

    def _places(self) -> list[Place]:
        manifest, sink = self._committer.manifest, self._sink
        if time.monotonic() >= self._look_at:
            with writing(sink.files.location):
                self._seen, expired = read_places(sink.files.location, manifest.id)
            sink.remove(*expired)
            self._look_at = time.monotonic() + sink.look_seconds
        return self._seen if self._recomputes else _servable(manifest, self._seen)


def owes_rows(manifest: Manifest, places: Sequence[Place]) -> bool:
    """Whether any follower has yet to pass a dropped span."""
    return len(_servable(manifest, places)) < len(places)


def keep_status(root: Location, manifest: Manifest) -> str:
    """The disk in use, the lead, and who waits for whom, in one line."""
    used = f"{format_size(disk_bytes(manifest))} of {format_size(manifest.keep)} on disk"
    places, rows = read_places(root, manifest.id)[0], manifest.head.rows
    places = places if manifest.job else _servable(manifest, places)
    turn = next_turn(manifest, [place.row for place in places], range(rows, rows + 1), 1).rows
    if turn and turn.start < rows:
        return f"{used}; {_holder(places)} waits for dropped rows from {turn.start:,}"
    lead = f"; {max(0, rows - min(p.row for p in places)):,} rows ahead" if places else ""
    if manifest.finished:
        return used + lead
    if not turn:
        return f"{used}{lead}; waiting for {_holder(places)}"
    return used + (f"{lead} of {_holder(places)}" if places else "; no follower yet")


def _servable(manifest: Manifest, places: Sequence[Place]) -> list[Place]:
    return [p for p in places if not manifest.dropped or p.row >= manifest.dropped[-1].stop]


def _holder(places: Sequence[Place]) -> str:
    if not places:
        return "a follower, since it drops nothing before one has read it"
    slowest = min(places, key=lambda place: (place.row, place.name))
    return f"follower {slowest.name}" + (", which has stopped" if slowest.closed else "")
