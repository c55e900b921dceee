"""Harvests documents, tokenising them only as their rows are needed."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from actfeed._harvest.batchers import Batch, Batcher
from actfeed._harvest.job import AtLeast, HarvestJob, Target
from actfeed._harvest.replay import Replay, with_mark
from actfeed._harvest.sequences import Sequences, StoredSequences, batches_over
from actfeed._harvest.settings import Settings
from actfeed._harvest.stream import Start, TokenStream
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.read.native import NativeStore
from actfeed_storage.tools.convert.rows import SOURCE_ROW
from actfeed_storage.write.job import Note
from actfeed_storage.write.team import Team, together


class CorpusSize(NamedTuple):
    """Whichever is known without reading it."""

    documents: int | None = None
    characters: int | None = None


class TextJob(HarvestJob):
    """Creating one finds the store's rows in the corpus, and tokenises the first new ones.

    Its bookmarks hold `notes` too. It needs a `replay` if the store lacks some of what the model
    read: the tokens that a filter left out, or the documents' sources.
    """

    def __init__(
        self,
        target: Target,
        key: Mapping[str, Any],
        settings: Settings,
        stream: TokenStream,
        batcher: Batcher,
        size: CorpusSize,
        replay: Replay | None,
        notes: Mapping[str, Any],
        team: Team,
    ) -> None:
        super().__init__(target, key, settings)
        self._stream, self._batcher, self._size, self._replay = stream, batcher, size, replay
        self._carried = {"cuts": [], **target.bookmark, **notes}
        self._carried.pop("rest", None)
        if target.before:
            self._find_stored(target.before, team)
        if not self.advance(self.after.rows, self.after.rows + 1):
            if stream.chooser and stream.chooser.has_seen_tokens:
                raise InvalidArgumentError(stream.chooser.nothing_passed())
            raise InvalidArgumentError("the corpus holds no tokens; check that it is not empty")
        together(
            team, lambda: batcher.try_out(stream.sequences(stream.first, stream.next.sequence))
        )
        manifest = target.manifest
        # The release that kept a digest of all tokens in the key took any value as batch first.
        if manifest and manifest.job and "tokens" in manifest.job["key"] and batcher.unusual_axes:
            target.refuse(f"the axes of {batcher.unusual_axes!r} were misread there")

    @property
    def labels(self) -> list[str]:
        return [*self._stream.labels.dtypes, *[SOURCE_ROW] * bool(self._stream.chooser)]

    @property
    def known(self) -> int:  # type: ignore[override]
        return self._stream.known

    @property
    def expected_rows(self) -> int | None:
        """From a start of the corpus that is the same under any number of ranks."""
        sample = self._stream.sample
        return self._estimate(*sample) if sample else self._stream.known

    def total(self, done: int) -> int:
        stream = self._stream
        estimate = stream.known if stream.ended else self._estimate(stream.next, stream.length)
        return estimate or AtLeast(max(done, stream.known))

    def _estimate(self, read: Start, length: int) -> int | None:
        (documents, characters), most = self._size, self._settings.max_rows
        if not (whole := documents or characters):
            return most
        estimate = max(read.row, read.row * whole // max(1, read.document if documents else length))
        return min(estimate, most or estimate)

    def advance(self, start: int, stop: int) -> int:
        stream = self._stream
        while stream.known < stop and not stream.ended:
            stream.tokenise()
        stream.forget_before(start)
        return super().advance(start, stop)

    def batches(self, rows: range) -> Iterator[Batch]:
        return map(self._batcher.run, self._sequences(rows))

    def _sequences(self, rows: range) -> Iterator[Sequences]:
        stream, size = self._stream, self._settings.batch_size
        if rows.start >= stream.held[0].start.row:
            return batches_over(rows, stream.batch_start(rows.start), size, (0, stream))
        if self._replay:
            return self._replay.batches(self._target.now(), rows)
        stored = StoredSequences(self._target.now(), self._carried, size)
        sources = (0, stored), (stream.first, stream)
        return batches_over(rows, stored.batch_start(rows.start), size, *sources)

    def note(self, rows: range) -> Note:
        stream = self._stream
        some = stream.held[
            stream.at(rows.start) - stream.first : stream.at(rows.stop) - stream.first
        ]
        ends = [held.end for held in some]
        last = stream.holding(rows.stop - 1)
        progress = last.progress(rows.stop - 1)
        start = stream.held[stream.batch_start(rows.stop - 1) - stream.first].start
        if self._replay:
            self._carried["marks"] = with_mark(self._carried.get("marks", ()), start)
        bookmark = {**self._carried, "start": list(start), "digest": progress.digest}
        if last.end > rows.stop == self._settings.max_rows:
            if not self._replay:  # The model saw these too, so hooks that are added later must.
                tokens = Sequences.of(0, [last.cut]).tokens
                bookmark["rest"] = tokens[rows.stop - last.end :].tolist()
            ends += [rows.stop] if rows else self.owed_ends(rows, 1)
        return Note(np.array(ends, np.int64), bookmark, stream.labels.names(progress.names))

    def _find_stored(self, store: NativeStore, team: Team) -> None:
        """Tokenises from the bookmark, or without one from the start, and compares the rows."""
        stream, target, bookmark = self._stream, self._target, self._target.bookmark
        vocabulary = self._carried["vocabulary"]
        if vocabulary and bookmark.get("vocabulary") not in (None, vocabulary):
            target.refuse("the tokenizer has another vocabulary here")
        stream.skip_to(Start(*bookmark.get("start", ())))
        while (start := stream.next).row < store.rows:
            if stream.ended:
                target.refuse(f"the corpus has only {start.row:,} tokens here")
            stream.forget_before(start.row)
            stream.tokenise()
            if stream.next.row > start.row:
                together(team, lambda: self._compare(store, start.sequence))
        last = stream.holding(store.rows - 1)
        digest = last.progress(store.rows - 1).digest
        if bookmark.get("digest", digest) != digest:
            target.refuse("the stored tokens come from other documents than the first ones here")
        if last.end > store.rows and store.items > store.items_before(store.rows - 1):
            self._carried["cuts"] = sorted({*self._carried["cuts"], store.items})

    def _compare(self, store: NativeStore, first: int) -> None:
        sequences = self._stream.sequences(first, self._stream.next.sequence)
        if difference := sequences.difference(store):
            self._target.refuse(difference)
