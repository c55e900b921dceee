"""The moments of a selection's rows, or of a seeded sample of them."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.derived.kept import Progress, computed_once
from actfeed_storage.derived.moments.accumulator import Accumulator, Moments
from actfeed_storage.derived.moments.cache import moments_key, recall, remember
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.kernels.hashing import unit_hash
from actfeed_storage.order.permutation import derive_key
from actfeed_storage.order.selection import Selection
from actfeed_storage.read.scan import SERIAL, Scan, ScanOptions
from actfeed_storage.read.store import Store

_PLAN_ROWS = 1 << 16
_SUM_BYTES = 4 << 20
_SUM_CHUNKS = 1024


def cached_moments(
    store: Store,
    name: str,
    rows: int,
    selection: Selection,
    sample: int | None = None,
    seed: int = 0,
) -> Moments | None:
    """What `compute_moments` would return, if that is known without reading the array."""
    sampling = _sampling(rows, selection, sample, seed)
    found = recall(store, name, moments_key(store, name, selection, sampling), selection.end)
    return found.result(sampled=sampling is not None) if found else None


def compute_moments(
    store: Store,
    name: str,
    rows: int,
    selection: Selection,
    sample: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    options: ScanOptions = SERIAL,
) -> Moments:
    """The moments of `selection` in the first `rows` rows, or of `sample` rows drawn from it.

    A sample's moments never give way to exact ones that happen to be cached, so that all ranks
    and replicas agree. `progress` gets rows done and rows in all, and may raise to cancel.
    """
    sampling = _sampling(rows, selection, sample, seed)
    key = moments_key(store, name, selection, sampling)
    total = sampling[0] if sampling else selection.count

    def compute(advance: Progress) -> Moments:
        accumulator = Accumulator(store.array(name))
        with Scan.of_ids(store.reader(name), _row_ids(selection, sampling), total, options) as scan:
            for ids in _summed_together(_row_ids(selection, sampling), accumulator.info):
                accumulator.add(scan.take(ids))
                advance(accumulator.rows, total)
        options.confirm()
        moments = accumulator.result(sampled=sampling is not None)
        remember(store, name, key, accumulator)
        return moments

    known = functools.partial(cached_moments, store, name, rows, selection, sample, seed)
    return computed_once(key, known, compute, progress or (lambda done, total: None))


def moments_bytes(store: Store, name: str) -> int:
    """The most memory that `compute_moments` takes, besides what its options allow."""
    reader = store.reader(name)
    buffers = 3 * max(_SUM_BYTES, reader.info.chunk_bytes) + reader.scratch_bytes
    sums = 8 * (
        16 * math.prod(reader.info.row_shape) + 2048 * math.prod(reader.info.row_shape[:-1])
    )
    return buffers + sums + 128 * _PLAN_ROWS


def _sampling(
    rows: int, selection: Selection, sample: int | None, seed: int
) -> tuple[int, int] | None:
    """The sample's size and key, or None where every selected row is used."""
    if selection.end > rows:
        raise InvalidArgumentError(
            f"the subset includes row {selection.end - 1:,}, but only {rows:,} rows are in use; "
            "narrow the subset or raise store_rows"
        )
    if sample is not None and sample < 1:
        raise InvalidArgumentError(f"a sample of {sample:,} rows has no moments; ask for 1 or more")
    return None if sample is None or sample >= selection.count else (int(sample), derive_key(seed))


def _row_ids(selection: Selection, sampling: tuple[int, int] | None) -> Iterator[Ids]:
    """Ascending. A sample draws once from each of its equal stretches of the selection."""
    total = sampling[0] if sampling else selection.count
    for start in range(0, total, _PLAN_ROWS):
        ranks = np.arange(start, min(total, start + _PLAN_ROWS))
        if sampling:
            points = ranks + unit_hash(ranks.astype(np.uint64), sampling[1])
            points *= selection.count / total
            ranks = np.minimum(points.astype(np.int64), selection.count - 1)
        yield selection.select(ranks)


def _summed_together(plans: Iterator[Ids], info: ArrayInfo) -> Iterator[Ids]:
    """Sums round by where they are cut, and feeds must be normalised alike in every release."""
    most = max(1, min(_SUM_CHUNKS, _SUM_BYTES // info.chunk_bytes))
    step = max(1, _SUM_BYTES // info.row_bytes)
    for ids in plans:
        firsts = np.flatnonzero(np.diff(ids // info.chunk_rows, prepend=-1))[::most]
        for low, high in itertools.pairwise([*firsts, len(ids)]):
            yield from (ids[at : min(high, at + step)] for at in range(low, high, step))
