"""Spans: the stretches of rows that a follower is served, and that a disk limit drops."""

import itertools
from collections.abc import Iterable, Sequence

from actfeed_storage.format.layout import Layout
from actfeed_storage.format.manifest import End, Manifest

KEPT_SPANS = 8
"""A disk limit holds at least this many default spans: half as the lead, and half as history."""

_SPAN_WINDOWS = 16
_MOST_SPAN_ROWS = 1 << 25


def default_span_rows(manifest: Manifest) -> int:
    """Whole shards. A store from a release that recorded none gets what a new one would."""
    wanted = min(_SPAN_WINDOWS * manifest.window_rows, _MOST_SPAN_ROWS)
    return manifest.span_rows or -(-wanted // manifest.shard_rows) * manifest.shard_rows


def shard_bytes(manifest: Manifest) -> int:
    """The most that one shard of every activation array takes on disk."""
    arrays = (info for info in manifest.arrays.values() if info.is_activation)
    return sum(Layout.of(manifest, info).most_shard_bytes for info in arrays)


def room_rows(manifest: Manifest) -> int:
    """The rows that fit `keep`, which also has to hold a copy of the shard that is growing."""
    return max(0, manifest.keep // shard_bytes(manifest) - 1) * manifest.shard_rows


def lead_rows(manifest: Manifest) -> int:
    """How far the writer runs ahead of its slowest follower."""
    return room_rows(manifest) // manifest.shard_rows // 2 * manifest.shard_rows


def held_rows(manifest: Manifest, rows: int) -> int:
    """How many of the first `rows` rows have not been dropped."""
    return rows - sum(map(len, manifest.dropped))


def held_stretches(dropped: Sequence[range], rows: int) -> list[range]:
    """What lies between the `dropped` stretches of the first `rows` rows. Some may be empty."""
    starts = [0, *(gone.stop for gone in dropped)]
    return list(map(range, starts, [*(gone.start for gone in dropped), rows]))


def disk_bytes(manifest: Manifest) -> int:
    """About what the committed activations take on disk, before any compression."""
    rows = held_rows(manifest, manifest.head.rows)
    return rows * shard_bytes(manifest) // manifest.shard_rows if rows else 0


def first_overlap(stretches: Iterable[range], rows: range) -> range | None:
    """The first of these ascending stretches that holds any of `rows`."""
    return next((s for s in stretches if max(s.start, rows.start) < min(s.stop, rows.stop)), None)


def with_dropped(dropped: Sequence[range], spans: Iterable[range]) -> tuple[range, ...]:
    joined: list[range] = []
    for rows in sorted([*dropped, *spans], key=lambda rows: rows.start):
        touches = joined and joined[-1].stop == rows.start
        joined.append(range(joined.pop().start, rows.stop) if touches else rows)
    return tuple(joined)


def without_dropped(dropped: Sequence[range], span: range) -> tuple[range, ...]:
    sides = (
        (
            range(rows.start, min(rows.stop, span.start)),
            range(max(rows.start, span.stop), rows.stop),
        )
        for rows in dropped
    )
    return tuple(filter(None, itertools.chain(*sides)))


def epoch_end(manifest: Manifest, after_rows: int) -> End | None:
    """The size at which the store was first finished beyond `after_rows`, if it has been."""
    now = End(*manifest.head[:2]) if manifest.finished else None
    return next((end for end in manifest.earlier_ends if end.rows > after_rows), now)


def last_growth(manifest: Manifest) -> int:
    """The `after_rows` for a follower that opens now: its epoch ends at the present or next end."""
    ends = (end.rows for end in manifest.earlier_ends)
    return max((n for n in ends if n < manifest.head.rows or not manifest.finished), default=0)
