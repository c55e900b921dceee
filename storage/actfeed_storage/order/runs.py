"""Runs of consecutive integers. Run `i` is `range(starts[i], starts[i] + counts[i])`."""

from typing import NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.kernels import loops


def expand_runs(starts: Ids, counts: Ids) -> Ids:
    """The runs, joined."""
    values = np.empty(counts.sum(), np.int64)
    loops.list_runs(starts, counts, values)
    return values


def slice_runs(starts: Ids, counts: Ids, first: int, stop: int) -> Ids:
    """Entries `first` to `stop` of the joined runs, without listing the others."""
    ends = np.cumsum(counts)
    begins = ends - counts
    skipped = np.minimum(np.maximum(first - begins, 0), counts)
    kept = np.maximum(np.minimum(ends, stop) - begins - skipped, 0)
    return expand_runs(starts + skipped, kept)


class Runs(NamedTuple):
    """With `steps`, the entries of run `i` lie `steps[i]` apart."""

    starts: Ids
    counts: Ids
    steps: Ids | None = None

    def at(self, runs: Ids, offsets: Ids) -> Ids:
        """For each of `runs`, its entry at that offset."""
        return self.starts[runs] + (offsets if self.steps is None else offsets * self.steps[runs])

    def between(self, first: int, stop: int) -> Ids:
        """As `slice_runs`."""
        if self.steps is None:
            return slice_runs(self.starts, self.counts, first, stop)
        kept = np.diff(np.cumsum(self.counts).clip(max(0, first), stop), prepend=max(0, first))
        offsets = slice_runs(np.zeros_like(self.starts), self.counts, first, stop)
        return self.at(np.repeat(np.arange(len(kept)), kept), offsets)
