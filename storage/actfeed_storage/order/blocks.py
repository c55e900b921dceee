"""One epoch's sequence: the selected rows of the store's blocks, with the blocks permuted."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.permutation import Permutation
from actfeed_storage.order.runs import Runs, slice_runs
from actfeed_storage.order.selection import Prefix, Selection

_BUCKET = 64
_PIECE = 1 << 17


class BlockSequence(Protocol):
    def rows_at(self, places: Ids) -> Ids:
        """The row ids at these places of the sequence."""

    def stretch(self, start: int, stop: int) -> Ids:
        """The row ids at all the places from `start` to `stop`, of which there is one at least."""


def block_sequence(
    selection: Selection, total: int, block_rows: int, key: int, progress: Callable[[], None]
) -> BlockSequence:
    blocks = Permutation(-(-total // block_rows), key)
    if _is_whole(selection, total):
        return _WholeBlocks(total, block_rows, blocks)
    return _selected_blocks(selection, block_rows, blocks, progress)


def sequence_bytes(selection: Selection, total: int, block_rows: int) -> int:
    """The most memory that `block_sequence` takes in proportion to the data."""
    if _is_whole(selection, total):
        return 0
    blocks = -(-total // block_rows)
    return 40 * selection.count if _lists_blocks(selection, blocks) else counted_bytes(blocks)


def counted_bytes(runs: int) -> int:
    """What `CountedRuns` takes."""
    return 16 * runs // _BUCKET


def _is_whole(selection: Selection, total: int) -> bool:
    return isinstance(selection, Prefix) and selection.count == total


def _lists_blocks(selection: Selection, blocks: int) -> bool:
    return selection.count * _BUCKET < blocks


class _WholeBlocks:
    """Every block is full but the store's last, so a place's block is found by division."""

    def __init__(self, total: int, block_rows: int, blocks: Permutation) -> None:
        self._size = block_rows
        self._blocks = blocks
        self._gap = -total % block_rows
        self._gap_at = (
            int(blocks.inverse(np.array([blocks.n - 1]))[0]) + 1
        ) * block_rows - self._gap

    def rows_at(self, places: Ids) -> Ids:
        if self._gap:
            places = places + self._gap * (places >= self._gap_at)
        slots = places // self._size
        first, last = int(slots.min()), int(slots.max())
        if last - first < len(slots):  # Permute each block once, not once for each of its rows.
            span = np.arange(first, last + 1)
            return places + ((self._blocks(span) - span) * self._size)[slots - first]
        return places + (self._blocks(slots) - slots) * self._size

    def stretch(self, start: int, stop: int) -> Ids:
        first, last = (
            (at + self._gap * (at >= self._gap_at)) // self._size for at in (start, stop - 1)
        )
        blocks = self._blocks(np.arange(first, last + 1))
        counts = self._size - self._gap * (blocks == self._blocks.n - 1)
        before = first * self._size - self._gap * (first * self._size >= self._gap_at)
        return slice_runs(blocks * self._size, counts, start - before, stop - before)


def _selected_blocks(
    selection: Selection, block_rows: int, blocks: Permutation, progress: Callable[[], None]
) -> "CountedRuns":
    """When nearly all blocks are empty, only the others are listed, and the pass skips the rest."""
    listed: Ids | None = None
    if _lists_blocks(selection, blocks.n):
        occupied = np.unique(selection.select(np.arange(selection.count)) // block_rows)
        listed = occupied[np.argsort(blocks.inverse(occupied))]

    def runs_at(slots: Ids) -> Runs:
        firsts = (blocks(slots) if listed is None else listed[slots]) * block_rows
        ranks = selection.rank(firsts)
        return Runs(ranks, selection.rank(firsts + block_rows) - ranks)

    return CountedRuns(selection, blocks.n if listed is None else len(listed), runs_at, progress)


class CountedRuns:
    """A sequence of `length` runs of a selection's ranks, which `runs_at` gives by their slots.

    They hold unequal counts, so one pass records the running count every few runs.
    """

    def __init__(
        self,
        selection: Selection,
        length: int,
        runs_at: Callable[[Ids], Runs],
        progress: Callable[[], None],
    ) -> None:
        self._selection = selection
        self._length = length
        self._runs_at = runs_at
        buckets = -(-length // _BUCKET)
        self._before = np.zeros(buckets + 1, np.int64)
        for start in range(0, buckets, _PIECE // _BUCKET):
            piece = np.arange(start, min(buckets, start + _PIECE // _BUCKET))
            self._before[piece + 1] = self._runs(piece).counts.reshape(-1, _BUCKET).sum(axis=1)
            progress()
        np.cumsum(self._before, out=self._before)

    def rows_at(self, places: Ids) -> Ids:
        order = np.argsort(places)
        rows = np.empty_like(places)
        for piece in np.array_split(order, len(order) * _BUCKET // _PIECE + 1):
            rows[piece] = self._scattered_rows_at(places[piece])
        return rows

    def stretch(self, start: int, stop: int) -> Ids:
        first, last = (self._before.searchsorted([start, stop - 1], "right") - 1).tolist()
        pieces = []
        for bucket in range(first, last + 1, _PIECE // _BUCKET):
            runs = self._runs(np.arange(bucket, min(last + 1, bucket + _PIECE // _BUCKET)))
            before = int(self._before[bucket])
            pieces.append(self._selection.select(runs.between(start - before, stop - before)))
        return np.concatenate(pieces)

    def _scattered_rows_at(self, places: Ids) -> Ids:
        buckets = np.unique(np.searchsorted(self._before, places, "right") - 1)
        runs = self._runs(buckets)
        counts = runs.counts.reshape(-1, _BUCKET)
        starts = (self._before[buckets, None] + np.cumsum(counts, axis=1) - counts).ravel()
        run = np.searchsorted(starts, places, "right") - 1
        return self._selection.select(runs.at(run, places - starts[run]))

    def _runs(self, buckets: Ids) -> Runs:
        """The last bucket is filled up with empty runs."""
        slots = (buckets[:, None] * _BUCKET + np.arange(_BUCKET)).ravel()
        within = np.minimum(slots, self._length - 1)
        runs = self._runs_at(within)
        return runs._replace(counts=runs.counts * (slots == within))
