"""Loops over runs. Run `i` is `range(starts[i], starts[i] + counts[i])`."""

import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.kernels.reference.checks import check_indices, check_lengths

_ANY = 1 << 62


def list_runs(starts: Ids, counts: Ids, out: Ids, /) -> None:
    """`out` becomes the runs, joined."""
    _check_runs(starts, counts, _ANY)
    if counts.sum() != len(out):
        raise ValueError("the arrays differ in length")
    out[:] = _joined(starts, counts)


def deal_runs(
    values: Ids, table: NDArray[np.uint32], starts: Ids, counts: Ids, targets: Ids, out: Ids, /
) -> None:
    """Each run of `values[table]` is written to `out` from its target on."""
    check_lengths(values, table)
    check_indices(table, len(values))
    _check_runs(starts, counts, len(table))
    _check_runs(targets, counts, len(out))
    out[_joined(targets, counts)] = values.take(table[_joined(starts, counts)])


def _check_runs(starts: Ids, counts: Ids, limit: int) -> None:
    check_indices(starts, _ANY)
    check_indices(counts, _ANY)
    check_lengths(starts, counts)
    if (starts + counts > limit).any():
        raise IndexError(f"an index is outside range({limit})")


def _joined(starts: Ids, counts: Ids) -> Ids:
    values = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    values += np.arange(len(values))
    return values
