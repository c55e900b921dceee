"""How well an order mixes: how much of the store a batch draws on, against a full shuffle."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.rows import RowOrder
from actfeed_storage.order.selection import Selection

STRETCH_ROWS = 1024
"""About one sequence: rows that lie this close together are alike."""

_SAMPLE_ROWS = 1 << 14


class Mixing(NamedTuple):
    """Distinct groups of rows in a batch: overall, in the worst window, and if shuffled exactly."""

    mean: float
    worst: float
    exact: float

    @property
    def ratio(self) -> float:
        return self.worst / self.exact


def stretch_mixing(order: RowOrder, selection: Selection) -> Mixing:
    """The distinct stretches of `STRETCH_ROWS` stored rows in a batch."""
    counts = distinct_by_window(order, lambda ids: ids // STRETCH_ROWS)
    exact = expected_stretches(selection, order.batch_rows())
    return Mixing(float(np.mean(counts)), min(counts), exact)


def distinct_by_window(
    order: RowOrder, group_of: Callable[[Ids], Ids], windows: int = 32, batches: int = 8
) -> list[float]:
    """The mean number of distinct groups, such as documents, in a batch of each window.

    It looks at the first `batches` of up to `windows` windows, spread over the first epoch from
    its first full batch to its last.
    """
    full = max(1, order.count // order.batch_size)
    firsts = {order.window_end(batch): batch for batch in spread(full, windows)[::-1].tolist()}
    means = []
    for end, first in reversed(firsts.items()):
        chosen = order.batches(0, first, min(first + batches, end, full))
        groups = group_of(chosen.ids).reshape(len(chosen), -1)
        means.append(float(np.mean([len(np.unique(batch)) for batch in groups])))
    return means


def expected_stretches(selection: Selection, batch_size: int) -> float:
    """The mean number of distinct stretches in `batch_size` selected rows drawn at random."""
    starts = sample_rows(selection) // STRETCH_ROWS * STRETCH_ROWS
    sizes = selection.rank(starts + STRETCH_ROWS) - selection.rank(starts)
    fewer, more = np.minimum(sizes, batch_size), np.maximum(sizes, batch_size)
    # The chance that no draw hits a stretch is a product of `fewer` slowly falling factors. The
    # middle one raised to that power is very close to it, and needs no loop.
    missed = np.maximum(0, 1 - more / (selection.count - (fewer - 1) / 2)) ** fewer
    # The samples are rows, so a stretch turns up in proportion to its size. Dividing undoes that.
    return float(selection.count * np.mean((1 - missed) / sizes))


def sample_rows(selection: Selection) -> Ids:
    """A bounded number of the selected rows, evenly spread: all of them, if they are few."""
    return selection.select(spread(selection.count, _SAMPLE_ROWS))


def spread(count: int, most: int) -> Ids:
    """Up to `most` evenly spaced numbers from 0 to `count - 1`, both included."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
