"""The order of a follower: spans, each shuffled by itself, whose entries form one sequence.

An entry is a selected row or item. Entries and batches are numbered through all epochs, and each
epoch begins with a new batch.
"""

import bisect
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from actfeed_storage.order import ORDER_VERSION
from actfeed_storage.order.items import Order
from actfeed_storage.order.permutation import Permutation, derive_key
from actfeed_storage.order.rows import WHOLE, Batches, Share

ENDLESS = 1 << 62
"""Stands for the number of a follower's entries, which is not known."""

_SPANS = 3  # What a key permutes, after the kinds of `rows.py`.


class Mark(NamedTuple):
    """Where a span lies: its epoch, how many of that epoch's precede it, and its first entry."""

    epoch: int = 0
    slot: int = 0
    entry: int = 0


def span_number(mark: Mark, spans: int, seed: int) -> int:
    """Which of a finished store's `spans` lies at `mark`, in an epoch after the first."""
    key = derive_key(ORDER_VERSION, seed, mark.epoch, _SPANS)
    return int(Permutation(spans, key)(np.array([mark.slot]))[0])


def span_epoch(mark: Mark, number: int) -> int:
    """The epoch to ask of a span's own order. The first span's is that of a feed of its rows."""
    return derive_key(mark.epoch, number) if number else mark.epoch


class Counted(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def last(self) -> bool: ...


S = TypeVar("S", bound=Counted)


class Chain(Generic[S]):
    """The consecutive spans from `origin` that have been counted. Safe to share by threads."""

    def __init__(self, origin: Mark, batch_size: int) -> None:
        self.origin = self.next = origin
        self.short_batches: dict[int, int] = {}
        """The entries in each epoch's partial batch, by that batch's number."""
        self._size = batch_size
        self._spans: list[tuple[Mark, S]] = []
        self._lock = threading.Lock()

    def add(self, mark: Mark, span: S) -> None:
        """Count the span at `mark`, unless another thread has done so."""
        with self._lock:
            if mark == self.next:
                self._spans.append((mark, span))
                end = mark.entry + span.count
                if span.last and end % self._size:
                    self.short_batches[end // self._size] = end % self._size
                new_epoch = Mark(mark.epoch + 1, 0, end + -end % self._size)
                self.next = new_epoch if span.last else Mark(mark.epoch, mark.slot + 1, end)

    def has(self, mark: Mark) -> bool:
        at = bisect.bisect_left(self._spans, mark, key=lambda pair: pair[0])
        return mark in (self.next, *(found for found, _ in self._spans[at : at + 1]))

    def has_batch(self, batch: int) -> bool:
        return (batch + 1) * self._size <= self.next.entry

    def at(self, entry: int) -> tuple[Mark, S] | None:
        """The last counted span that begins at or before `entry`."""
        after = bisect.bisect_right(self._spans, entry, key=lambda pair: pair[0].entry)
        return self._spans[after - 1] if after else None

    def of_batch(self, batch: int) -> list[tuple[Mark, S]]:
        """The counted spans that have entries in that batch."""
        start, spans = batch * self._size, self._spans
        first = bisect.bisect_right(spans, start, key=lambda pair: pair[0].entry + pair[1].count)
        last = bisect.bisect_left(spans, start + self._size, key=lambda pair: pair[0].entry)
        return [(mark, span) for mark, span in spans[first:last] if span.count]


class PlacedOrder(NamedTuple):
    """A span's order, as part of the whole sequence."""

    order: Order
    epoch: int
    first_batch: int
    first_row: int

    def batches(self, first: int, stop: int, share: Share, max_rows: int | None) -> Batches:
        own = first - self.first_batch, stop - self.first_batch
        listed = self.order.batches(self.epoch, *own, share, max_rows)
        return replace(listed, ids=listed.ids + self.first_row)


class Inside(NamedTuple):
    """Whole batches of one span, up to `batch_count`."""

    placed: PlacedOrder
    batch_count: int

    def batch_rows(self, share: Share = WHOLE) -> int:
        return self.placed.order.batch_rows(share)

    def window_end(self, batch: int) -> int:
        first = self.placed.first_batch
        return min(self.batch_count, first + self.placed.order.window_end(batch - first))

    def batches(
        self, epoch: int, first: int, stop: int, share: Share = WHOLE, max_rows: int | None = None
    ) -> Batches:
        return self.placed.batches(first, stop, share, max_rows)


class Bridge:
    """One batch that no span fills: the end of one, and the starts of the next ones."""

    def __init__(self, spans: Sequence[PlacedOrder], batch: int) -> None:
        self.batch_count = batch + 1
        pieces = [span.batches(batch, batch + 1, WHOLE, None) for span in spans]
        self._ids = np.concatenate([piece.ids for piece in pieces])
        lengths = [piece.item_rows for piece in pieces if piece.item_rows is not None]
        self._lengths = np.concatenate(lengths) if lengths else None

    def batch_rows(self, share: Share = WHOLE) -> int:
        return max(1, len(self.batches(0, 0, 0, share).ids))

    def window_end(self, batch: int) -> int:
        return self.batch_count

    def batches(
        self, epoch: int, first: int, stop: int, share: Share = WHOLE, max_rows: int | None = None
    ) -> Batches:
        if self._lengths is None:
            own = share.of(len(self._ids))
            return Batches(self._ids[own.start : own.stop], np.array([0, len(own)]))
        own = share.of(len(self._lengths))
        start, lengths = self._lengths[: own.start].sum(), self._lengths[own.start : own.stop]
        ids = self._ids[start:][: lengths.sum()]
        return Batches(ids, np.array([0, len(ids)]), lengths, np.array([0, len(own)]))
