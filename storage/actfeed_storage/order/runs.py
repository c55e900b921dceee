"""Runs of consecutive integers. Run `i` is `range(starts[i], starts[i] + counts[i])`."""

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
