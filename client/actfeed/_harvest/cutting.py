"""Cuts tokenised documents into the sequences that a model reads, or packs them into full ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import Array

Added = tuple[int, ...]
"""Tokens that are not the document's own."""

NO_TOKEN = -1
"""Stands for a row of an image or of audio."""


class Frame(NamedTuple):
    """The special tokens at the ends of a sequence."""

    prefix: Added = ()
    suffix: Added = ()


class Tokenised(NamedTuple):
    """A document's own tokens."""

    number: int
    """Its place in the corpus."""
    where: str
    ids: Array
    frame: Frame
    labels: Mapping[str, Any]
    """For each further column, one value, or one for each id and a last for added tokens."""
    source: Any = None
    """As `Document.source`."""


class Progress(NamedTuple):
    """How far the corpus has been read, once a document has."""

    place: int
    """The documents that were read before it."""
    digest: str
    """Of those and itself."""
    names: Mapping[str, int]
    """How many names each column has by then."""


class Piece(NamedTuple):
    """The part of a sequence that belongs to one document."""

    document: Tokenised
    progress: Progress
    before: Added
    start: int
    stop: int
    after: Added = ()

    @property
    def size(self) -> int:
        return len(self.before) + self.stop - self.start + len(self.after)

    def ids(self) -> tuple[Any, ...]:
        return self.before, self.document.ids[self.start : self.stop], self.after

    def labels(self, name: str) -> Array:
        values: Array = self.document.labels[name]
        if not values.ndim:
            return np.full(self.size, values)
        before, after = (values[-1:].repeat(len(added)) for added in (self.before, self.after))
        return np.concatenate([before, values[self.start : self.stop], after])


class Cut(NamedTuple):
    """One sequence."""

    pieces: Sequence[Piece]
    size: int
    offset: int
    """Cutting its first document from this token on gives the same sequence again."""


class Cutter:
    """A token that a document has of its own is never added beside it."""

    def __init__(self, context: int, separator: Added, *, pack: bool) -> None:
        self._context, self._separator, self._pack = context, separator, pack
        self._pieces: list[Piece] = []
        self._size = self._offset = 0

    def add(self, document: Tokenised, progress: Progress, at: int = 0) -> Iterator[Cut]:
        """The sequences that the document's tokens from `at` on complete."""
        ids, (prefix, suffix) = document.ids, document.frame
        if not len(ids):
            return
        full = self._context - len(suffix)
        if self._size + len(self._separator) > full:  # Only if the last document had no suffix.
            yield from self.finish()
        end = len(ids) if self._pack else _before_suffix(ids, 0, len(ids), suffix)
        while True:
            if self._pieces:
                before = () if self._is_separated(ids) else self._separator
            else:
                self._offset, own = at, _after_prefix(ids, at, end, prefix)
                before, at = ((), at) if own - at == len(prefix) else (prefix, own)
            stop = kept = min(end, at + full - self._size - len(before))
            if stop < end and not self._pack:
                kept = _before_suffix(ids, at, stop, suffix)
            self._pieces.append(piece := Piece(document, progress, before, at, kept))
            self._size += piece.size
            if self._size == full or not self._pack:
                yield from self.finish()
            if (at := stop) == end:
                return

    def finish(self) -> Iterator[Cut]:
        """The sequence that is being filled, if there is one."""
        if self._pieces:
            *others, last = self._pieces
            suffix = last.document.frame.suffix
            cut = Cut(
                [*others, last._replace(after=suffix)], self._size + len(suffix), self._offset
            )
            self._pieces, self._size = [], 0
            yield cut

    def _is_separated(self, ids: Array) -> bool:
        last = self._pieces[-1]
        edges = (ids[0], *last.document.ids[last.start : last.stop][-1:])
        return any(token in edges for token in self._separator)


def _after_prefix(ids: Array, start: int, stop: int, prefix: Added) -> int:
    for token in prefix:
        if start < stop and ids[start] == token:
            start += 1
    return start


def _before_suffix(ids: Array, start: int, stop: int, suffix: Added) -> int:
    for token in reversed(suffix):
        if start < stop and ids[stop - 1] == token:
            stop -= 1
    return stop
