"""Numbered sequences, as a forward pass takes them, and those that a store holds."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from actfeed._harvest.cutting import NO_TOKEN, Cut
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.read.native import NativeStore
from actfeed_storage.tools.convert.rows import SOURCE_ROW


class Sequences(NamedTuple):
    """Consecutive ones, from stored row `row`."""

    row: int
    tokens: Array
    lengths: Ids
    docs: Ids
    """For each token."""
    labels: Mapping[str, Array] = MappingProxyType({})
    """Further columns, with a value for each token."""
    kept: Array | None = None
    """Whether each token is stored, if a filter decides that."""
    cuts: Sequence[Cut] = ()
    """What they were made from, unless they were read from a store."""

    @classmethod
    def of(cls, row: int, cuts: Sequence[Cut]) -> "Sequences":
        pieces = [piece for cut in cuts for piece in cut.pieces]
        parts = [part for piece in pieces for part in piece.ids() if len(part)]
        docs, sizes = np.array([(each.document.number, each.size) for each in pieces], np.int64).T
        return cls(
            row,
            np.concatenate(parts, dtype=np.int32),
            np.array([cut.size for cut in cuts], np.int64),
            np.repeat(docs, sizes),
            {
                name: np.concatenate([piece.labels(name) for piece in pieces])
                for name in pieces[0].document.labels
            },
            cuts=cuts,
        )

    @property
    def rows(self) -> int:
        return len(self.tokens) if self.kept is None else int(self.kept.sum())

    def where(self, number: int) -> str:
        """Names the documents in one of the sequences, for an error."""
        if self.cuts:
            names = [piece.document.where for piece in self.cuts[number].pieces]
        else:
            names = [f"document {doc}" for doc in self.docs[self.span(number, number + 1)]]
        return " to ".join(dict.fromkeys([names[0], names[-1]]))

    def span(self, first: int, stop: int) -> slice:
        """Where the tokens of these sequences lie."""
        return slice(int(self.lengths[:first].sum()), int(self.lengths[:stop].sum()))

    def columns(self, special: Sequence[int] | None = None) -> dict[str, Array]:
        """Those of the stored rows. There is a "special" column if those tokens are given."""
        starts = np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)
        positions = (np.arange(len(starts)) - starts).astype(np.int32)
        columns = {"token": self.tokens, "doc": self.docs, "position": positions}
        if self.tokens[0] == NO_TOKEN:
            del columns["token"]
        elif special is not None:
            columns["special"] = np.isin(self.tokens, special)
        columns.update(self.labels)
        return columns if self.kept is None else {n: v[self.kept] for n, v in columns.items()}

    def difference(self, store: NativeStore) -> str:
        """Describes the first place at which the store has other rows. Or empty."""
        unit = "rows" if self.tokens[0] == NO_TOKEN else "tokens"
        for name, ours in self.columns().items():
            ours = ours[: max(0, store.rows - self.row)]
            theirs = (
                store.reader(name).read_rows(self.row, self.row + len(ours)) if ours.size else ours
            )
            if (differs := (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))).any():
                what = f"values of {name!r}" if name in self.labels.keys() - {SOURCE_ROW} else unit
                return f"the {what} differ from row {self.row + differs.argmax():,}"
        return ""


class SequenceSource(Protocol):
    def batch_start(self, row: int) -> int:
        """The number of the first sequence in the batch that holds `row`."""

    def sequences(self, first: int, stop: int) -> Sequences: ...


class StoredSequences:
    """A harvest's items are its sequences, but for its bookmark's `cuts`.

    Those items hold the rest of a sequence that `max_rows` cut short, before the harvest grew.
    """

    def __init__(self, store: NativeStore, bookmark: Mapping[str, Any], batch_size: int) -> None:
        self._store, self._size = store, batch_size
        self._cuts: Sequence[int] = bookmark.get("cuts", ())
        self._rest = np.array(bookmark.get("rest", ()), np.int32)

    def batch_start(self, row: int) -> int:
        item = self._store.items_before(row)
        number = item - bisect.bisect_right(self._cuts, item)
        return number - number % self._size

    def sequences(self, first: int, stop: int) -> Sequences:
        store = self._store
        items = range(self._item(first), min(store.items, self._item(stop)))
        start, ends = store.item_bounds(items)
        ends = np.delete(ends, [cut - 1 - items.start for cut in self._cuts if cut in items])
        tokens, docs = (store.reader(name).read_rows(start, ends[-1]) for name in ("token", "doc"))
        lengths = np.diff(ends, prepend=start)
        if items.stop == store.items:
            tokens, lengths[-1] = (
                np.concatenate([tokens, self._rest]),
                lengths[-1] + len(self._rest),
            )
        return Sequences(start, tokens, lengths, np.pad(docs, (0, len(tokens) - len(docs)), "edge"))

    def _item(self, sequence: int) -> int:
        for cut in self._cuts:
            sequence += cut <= sequence
        return sequence


def batches_over(
    rows: range, first: int, size: int, *sources: tuple[int, SequenceSource]
) -> Iterator[Sequences]:
    """From sequence `first`. Each comes from the last source that begins no later."""
    for number in itertools.count(first, size):
        source = [source for begins, source in sources if begins <= number][-1]
        yield (batch := source.sequences(number, number + size))
        if batch.row + batch.rows >= rows.stop:
            return
