"""Turns a corpus into numbered sequences, only as far as their rows are needed."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from actfeed._harvest.choosing import Chooser
from actfeed._harvest.corpus import Document, Media
from actfeed._harvest.cutting import Cut, Cutter, Progress, Tokenised
from actfeed._harvest.labels import Labels
from actfeed._harvest.sequences import Sequences
from actfeed._harvest.settings import Settings
from actfeed._harvest.tokens import Numbered, length_of
from actfeed_proto.errors import Error, MismatchError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.tools.convert.rows import SOURCE_ROW
from actfeed_storage.write.team import Team, together

# For each rank: enough at a time to keep a tokenizer's threads busy.
_GROUP_DOCUMENTS = 1024
_GROUP_LENGTH = 1 << 19  # Characters. A tokenizer holds about 100 bytes for each as it works.


class AnyEncoder(Protocol):
    """That of text, or of images or audio."""

    makers: set[str | None]

    @property
    def special(self) -> Sequence[int]: ...

    def cutter(self) -> Cutter: ...

    def encode(self, documents: Sequence[Numbered]) -> Iterator[Tokenised]: ...


class Start(NamedTuple):
    """How many documents, sequences and rows come before a place in the corpus."""

    document: int = 0
    sequence: int = 0
    row: int = 0
    offset: int = 0
    """The tokens of the next document that do too."""
    source_row: int = 0
    """The rows that would, without a filter."""


class Held(NamedTuple):
    """A sequence that has rows to store."""

    cut: Cut
    kept: Array | None
    start: Start
    end: int

    def progress(self, row: int) -> Progress:
        """That of the document which has this row."""
        token = row - self.start.row
        token = token if self.kept is None else int(np.flatnonzero(self.kept)[token])
        ends = list(itertools.accumulate(piece.size for piece in self.cut.pieces))
        return self.cut.pieces[bisect.bisect_right(ends, token)].progress


class _Share(NamedTuple):
    """What one rank made of its documents in a group, up to the first that it refuses."""

    documents: list[Tokenised]
    error: Error | None
    makers: set[str | None]
    digest: str


class TokenStream:
    """Every rank reads all the documents, and tokenises its share. All make the same calls.

    It holds only the sequences from the batch that is being written.
    """

    def __init__(
        self,
        documents: Iterable[Numbered],
        encoder: AnyEncoder,
        labels: Labels,
        chooser: Chooser | None,
        settings: Settings,
        team: Team,
    ) -> None:
        self.held: list[Held] = []
        self.first = 0
        """The number of the first held sequence."""
        self.next = Start()
        """The documents that have been read, and the sequences and rows that they have given."""
        self.length = 0
        """The characters and token ids read."""
        self.sample: tuple[Start, int] | None = None
        """`next` and `length` after one rank's first group, unless the corpus ends sooner."""
        self.ended = False
        self.labels, self.chooser = labels, chooser
        self._documents = iter(documents)
        self._encoder, self._settings, self._team = encoder, settings, team
        self._cutter = encoder.cutter()
        self._hash = hashlib.sha256()

    @property
    def known(self) -> int:
        """The rows whose batches are whole."""
        if self.ended:
            return min(self.next.row, self._settings.max_rows or self.next.row)
        whole = self.next.sequence - self.next.sequence % self._settings.batch_size - self.first
        return self.held[whole - 1].end if whole > 0 else 0

    def skip_to(self, start: Start) -> None:
        """Pass over documents that are stored, without tokenising them."""

        def skip() -> None:
            for _, document in itertools.islice(self._documents, start.document):
                self._digest_with(document)

        together(self._team, skip)
        self.next, self.first = start, start.sequence

    def tokenise(self) -> None:
        """One more group of documents.

        An error waits for its document's turn, since `max_rows` may be reached before it.
        """
        documents, read, error = self._read_group()
        if not self.labels.is_settled and (documents or not error):
            # The first group starts with these under any number of ranks.
            common = bisect.bisect_left([length for _, length in read], _GROUP_LENGTH) + 1
            self.labels.settle(documents[: min(common, _GROUP_DOCUMENTS)])
        cuts: list[Cut] = []
        sampled: tuple[int, int, int] | None = None
        place, offset = self.next.document, self.next.offset
        try:
            for document, (digest, length) in zip(documents, read, strict=False):
                document = self.labels.coded(document)
                cuts += self._cutter.add(
                    document, Progress(place, digest, self.labels.counts()), offset
                )
                place, offset = place + 1, 0
                if not sampled and (place >= _GROUP_DOCUMENTS or length >= _GROUP_LENGTH):
                    sampled = len(cuts), place, length
        except Error as refusal:
            error = refusal
        if self.ended and not error:
            cuts += self._cutter.finish()
        if sampled and not self.sample:
            count, document_count, length = sampled
            self._hold(cuts[:count])
            cuts = cuts[count:]
            if not self._is_full:
                self.sample = self.next._replace(document=document_count), length
        self._hold(cuts)
        self.next = self.next._replace(document=place, offset=0)
        if self._is_full:
            self.ended = True
        elif error:
            raise error

    def at(self, row: int) -> int:
        """The number of the sequence that holds `row`."""
        return self.first + bisect.bisect_right(self.held, row, key=lambda held: held.end)

    def holding(self, row: int) -> Held:
        return self.held[self.at(row) - self.first]

    def batch_start(self, row: int) -> int:
        number = self.at(row)
        return number - number % self._settings.batch_size

    def forget_before(self, row: int) -> None:
        """Keep the batch that holds the last stored row, from which a resume would begin."""
        if (count := self.batch_start(row - 1) - self.first) > 0:
            del self.held[:count]
            self.first += count

    def sequences(self, first: int, stop: int) -> Sequences:
        some = self.held[first - self.first : stop - self.first]
        found = Sequences.of(some[0].start.row, [held.cut for held in some])
        if not self.chooser:
            return found
        # As in a filtered copy of a store, these show which rows were neighbours.
        sources = [held.start.source_row + np.arange(held.cut.size) for held in some]
        return found._replace(
            labels={**found.labels, SOURCE_ROW: np.concatenate(sources)},
            kept=np.concatenate([held.kept for held in some]),
        )

    @property
    def _is_full(self) -> bool:
        return bool((most := self._settings.max_rows) and self.next.row >= most)

    def _hold(self, cuts: list[Cut]) -> None:
        masks: Iterable[Array | None] = itertools.repeat(None)
        if self.chooser and cuts:
            every = Sequences.of(0, cuts)
            passed = self.chooser.passes(every.columns(self._encoder.special), self.labels.names())
            masks = np.split(passed, np.cumsum(every.lengths))
        (_, sequence, row, _, source_row), most = self.next, self._settings.max_rows
        for cut, kept in zip(cuts, masks, strict=False):
            if most and row >= most:
                break
            if count := cut.size if kept is None else int(np.count_nonzero(kept)):
                start = Start(cut.pieces[0].progress.place, sequence, row, cut.offset, source_row)
                sequence, row = sequence + 1, row + count
                self.held.append(Held(cut, kept, start, row))
            source_row += cut.size
        self.next = self.next._replace(sequence=sequence, row=row, source_row=source_row)

    def _read_group(self) -> tuple[list[Tokenised], list[tuple[str, int]], Error | None]:
        """The documents before the first error; the digest and `length` after each; that error."""
        read: list[tuple[str, int]] = []
        group: list[Numbered] = []
        unreadable: list[Error] = []
        size = self._team.size

        def own_share() -> _Share:
            try:
                self._fill(group)
            except Error as error:
                unreadable.append(error)
            read.extend((self._digest_with(document), self.length) for _, document in group)
            return self._encode(group[self._team.rank :: size])

        shares = together(self._team, own_share)
        for rank, share in enumerate(shares):
            self._encoder.makers |= share.makers
            if share.digest != shares[0].digest:
                raise MismatchError(
                    f"rank {rank} reads other documents than rank 0, from number "
                    f"{self.next.document:,} on; give every rank the whole corpus, in one order"
                )
        documents: list[Tokenised] = []
        for place, (_, document) in enumerate(group):
            share = shares[place % size]
            if place // size == len(share.documents):
                return documents, read, share.error
            found = share.documents[place // size]
            # Every rank has read the source, so it was not sent.
            documents.append(found._replace(source=document.source) if document.source else found)
        return documents, read, unreadable[0] if unreadable else None

    def _fill(self, group: list[Numbered]) -> None:
        length, size = 0, self._team.size
        for numbered in self._documents:
            group.append(numbered)
            length += length_of(numbered[1])
            if len(group) == size * _GROUP_DOCUMENTS or length >= size * _GROUP_LENGTH:
                return
        self.ended = True

    def _encode(self, group: list[Numbered]) -> _Share:
        documents, error = [], None
        try:
            for document in self._encoder.encode(group):
                documents.append(document)
        except Error as refusal:
            error = refusal
        return _Share(documents, error, self._encoder.makers, self._hash.hexdigest())

    def _digest_with(self, document: Document) -> str:
        self._hash_content(document.content)
        if document.fields:
            self._hash.update(_as_json(document.fields))
        if isinstance(source := document.source, Media):
            self._hash.update(source.stamp)
        elif source:
            self._hash_content(source.content)
        self.length += length_of(document)
        return self._hash.hexdigest()[:32]

    def _hash_content(self, content: Any) -> None:
        if isinstance(content, str):
            kind, data = 1, content.encode()
        elif isinstance(content, list):
            kind, data = 2, _as_json(content)
        else:
            kind, data = 0, content.astype("<i8").tobytes()
        self._hash.update(b"%d %d " % (kind, len(data)))
        self._hash.update(data)


def _as_json(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else type(other).__name__

    return json.dumps(value, default=plain, skipkeys=True).encode()
