"""Finds one rank's rows among those that were listed for several."""

import bisect
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.order.rows import Batches, Share
from actfeed_storage.order.runs import expand_runs


class Cut(NamedTuple):
    entries: Ids | range
    """Where the rows are in the listed ids, batch after batch."""
    sizes: list[int]
    """The rows in each batch."""
    item_counts: list[int]
    item_rows: Ids | None


def at(values: Array, entries: Ids | range) -> Array:
    """`values[entries]`, which for a range copies nothing."""
    if isinstance(entries, range):
        return values[entries.start : entries.stop]
    return values.take(entries)


def cut(
    batches: Batches, listed: Share, own: Share, first: int, totals: list[int], max_rows: int
) -> Cut:
    """`own` of the batches from `first`, of which `batches` has `listed`.

    `totals` has each one's rows or items over all ranks. As many are cut as fit `max_rows`, and
    one at least.
    """
    if listed == own and batches.item_rows is None:
        edges = batches.ends[first : first + len(totals) + 1].tolist()
        del edges[max(2, bisect.bisect_right(edges, edges[0] + max_rows)) :]
        return Cut(range(edges[0], edges[-1]), [b - a for a, b in pairwise(edges)], [], None)
    ends = batches.ends if batches.item_ends is None else batches.item_ends
    spans = {
        size: (own.of(size).start - listed.of(size).start, len(own.of(size))) for size in {*totals}
    }
    skipped, lengths = np.array([spans[size] for size in totals]).T
    starts, sizes = ends[first : first + len(totals)] + skipped, lengths
    if batches.item_rows is not None:
        item_starts, low = starts, ends[first]
        rows_before = np.concatenate([[0], batches.item_rows[low : ends[first + len(totals)]]])
        rows_before = batches.ends[first] + np.cumsum(rows_before)
        starts = rows_before[item_starts - low]
        sizes = rows_before[item_starts + lengths - low] - starts
    count = max(1, int(np.cumsum(sizes).searchsorted(max_rows, "right")))
    entries = expand_runs(starts[:count], sizes[:count])
    if batches.item_rows is None:
        return Cut(entries, sizes[:count].tolist(), [], None)
    item_rows = batches.item_rows[expand_runs(item_starts[:count], lengths[:count])]
    return Cut(entries, sizes[:count].tolist(), lengths[:count].tolist(), item_rows)
