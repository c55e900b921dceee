"""A corpus as numbered sequences: those just tokenised, and those that a store holds."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actfeed._harvest.corpus import Document
from actfeed._harvest.settings import Settings
from actfeed._harvest.tokens import Splitter
from actfeed_proto.errors import Error, MismatchError
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.read.native import NativeStore
from actfeed_storage.write.team import Team, together

# For each rank: enough at a time to keep a tokenizer's threads busy.
_GROUP_DOCUMENTS = 1024
_GROUP_LENGTH = 1 << 19  # Characters. A tokenizer holds about 100 bytes for each as it works.


class Sequences(NamedTuple):
    """Consecutive ones, from stored row `row`."""

    row: int
    tokens: Array
    lengths: Ids
    docs: Ids

    def places(self) -> dict[str, Array]:
        starts = np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)
        positions = (np.arange(len(starts)) - starts).astype(np.int32)
        return {
            "token": self.tokens,
            "doc": np.repeat(self.docs, self.lengths),
            "position": positions,
        }


class Start(NamedTuple):
    """How many documents, sequences and rows come before a document."""

    document: int = 0
    sequence: int = 0
    row: int = 0


class Held(NamedTuple):
    ids: Array
    end: int
    start: Start
    """Of its document."""
    digest: str
    """Of the documents up to and with its own."""


class _Share(NamedTuple):
    """What one rank made of its documents in a group, up to the first that it refuses."""

    sequences: dict[int, list[Array]]
    error: Error | None
    makers: set[str | None]
    digest: str


class TokenStream:
    """Every rank reads all the documents, and tokenises its share. All make the same calls.

    It holds only the sequences from the batch that is being written.
    """

    def __init__(
        self, documents: Iterable[Document], splitter: Splitter, settings: Settings, team: Team
    ) -> None:
        self.held: list[Held] = []
        self.first = 0
        """The number of the first held sequence."""
        self.next = Start()
        self.length = 0
        """The characters and token ids read."""
        self.sample: tuple[Start, int] | None = None
        """`next` and `length` after one rank's first group, unless the corpus ends sooner."""
        self.ended = False
        self._documents = iter(documents)
        self._splitter, self._settings, self._team = splitter, settings, team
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
            for document in itertools.islice(self._documents, start.document):
                self._digest_with(document)

        together(self._team, skip)
        self.next, self.first = start, start.sequence

    def tokenise(self) -> None:
        """One more group of documents."""
        read: list[tuple[str, int]] = []
        unreadable: list[Error] = []
        size, most = self._team.size, self._settings.max_rows

        def own_share() -> _Share:
            group: list[Document] = []
            try:
                self._fill(group)
            except Error as error:  # As in `_split`, it waits for its turn.
                unreadable.append(error)
            read.extend((self._digest_with(document), self.length) for document in group)
            return self._split(group[self._team.rank :: size])

        shares = together(self._team, own_share)
        for rank, share in enumerate(shares):
            self._splitter.makers |= share.makers
            if share.digest != shares[0].digest:
                raise MismatchError(
                    f"rank {rank} reads other documents than rank 0, from number "
                    f"{self.next.document:,} on; give every rank the whole corpus, in one order"
                )
        for place, (digest, length) in enumerate(read):
            start, share = self.next, shares[place % size]
            if share.error and place // size >= max(share.sequences):
                raise share.error
            sequence, row = start[1:]
            for ids in share.sequences.get(place // size, ()):
                if not (most and row >= most):
                    sequence, row = sequence + 1, row + len(ids)
                    self.held.append(Held(ids, row, start, digest))
            self.next = Start(start.document + 1, sequence, row)
            if most and row >= most:
                self.ended = True
                return
            if not self.sample and (
                start.document + 1 >= _GROUP_DOCUMENTS or length >= _GROUP_LENGTH
            ):
                self.sample = self.next, length
        if unreadable:
            raise unreadable[0]

    def at(self, row: int) -> int:
        """The number of the sequence that holds `row`."""
        return self.first + bisect.bisect_right(self.held, row, key=lambda held: held.end)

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
        tokens = np.concatenate([held.ids for held in some])
        lengths, docs = np.array([(len(held.ids), held.start.document) for held in some]).T
        return Sequences(some[-1].end - len(tokens), tokens, lengths, docs)

    def _fill(self, group: list[Document]) -> None:
        length, size = 0, self._team.size
        for document in self._documents:
            group.append(document)
            length += len(document.content)
            if len(group) == size * _GROUP_DOCUMENTS or length >= size * _GROUP_LENGTH:
                return
        self.ended = True

    def _split(self, documents: list[Document]) -> _Share:
        """An error waits for its document's turn, since `max_rows` may be reached before it."""
        sequences: dict[int, list[Array]] = {}
        error = None
        try:
            for number, pieces in enumerate(self._splitter.split(documents)):
                sequences[number] = pieces
        except Error as refusal:
            sequences[len(sequences)], error = [], refusal
        return _Share(sequences, error, self._splitter.makers, self._hash.hexdigest())

    def _digest_with(self, document: Document) -> str:
        content = document.content
        is_text = isinstance(content, str)
        data = content.encode() if isinstance(content, str) else content.astype("<i8").tobytes()
        self._hash.update(b"%d %d " % (is_text, len(data)))
        self._hash.update(data)
        self.length += len(content)
        return self._hash.hexdigest()[:32]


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
        return Sequences(start, tokens, lengths, docs[ends - start - 1])

    def _item(self, sequence: int) -> int:
        for cut in self._cuts:
            sequence += cut <= sequence
        return sequence


def batches_over(
    rows: range, first: int, size: int, *sources: tuple[int, "TokenStream | StoredSequences"]
) -> Iterator[Sequences]:
    """From sequence `first`. Each comes from the last source that begins no later."""
    for number in itertools.count(first, size):
        source = [source for begins, source in sources if begins <= number][-1]
        yield (batch := source.sequences(number, number + size))
        if batch.row + len(batch.tokens) >= rows.stop:
            return
