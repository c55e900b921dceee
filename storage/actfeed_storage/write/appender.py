"""Appends rows to a store, from one rank or from all of a team's at once."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, MismatchError, StorageError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.format.manifest import ITEM_ENDS, Manifest
from actfeed_storage.format.spans import default_span_rows
from actfeed_storage.write.assembly import Assembly
from actfeed_storage.write.background import BackgroundWriter
from actfeed_storage.write.centring import centre_rows
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.destination import open_sink
from actfeed_storage.write.items import COORDS, agreed_lengths, appended_item_ends
from actfeed_storage.write.keeping import POLL_SECONDS, Keeper
from actfeed_storage.write.names import with_names_in
from actfeed_storage.write.pieces import LocalPieces, Outline, check_pieces, checked_cover, joined
from actfeed_storage.write.row_writer import RowWriter
from actfeed_storage.write.rows import (
    WriteOptions,
    checked_rows,
    common_length,
    with_keep,
    with_layout,
)
from actfeed_storage.write.shards import Part, ShardWriter, check_shards
from actfeed_storage.write.team import ALONE, Team, together
from actfeed_storage.write.threads import interrupt_deferred
from actfeed_storage.write.unused import warn_overruled, warn_unused

T = TypeVar("T")

Given = tuple[Mapping[str, Array | LocalPieces], Array | None]
"""One rank's arrays, and the lengths of the items that divide them."""

_COMMIT_SECONDS = 60.0
# The share of the time spent in commits that fall due. They cost about as much again afterwards,
# because the next append copies each array's last shard.
_COMMIT_SHARE = 0.025


class Appender:
    """Every rank makes the same calls. Rank 0 has the committer, and its options count.

    The store stays as it was found until rows are accepted, or until `commit` or `close`.
    `rows` counts the store's rows, committed or not.
    """

    def __init__(
        self, path: str | Path, mode: str, options: WriteOptions, team: Team = ALONE
    ) -> None:
        self.closed = False
        self._sink = open_sink(path)
        self._where = self._sink.files.location
        self._team = team
        self._committer: Committer | None = None
        # Rank 0 makes these when it has the first rows, and the first items.
        self._row_writer: RowWriter | None = None
        self._item_writer: ShardWriter | None = None
        self._keeper: Keeper | None = None
        self._commit_due = time.monotonic() + _COMMIT_SECONDS

        def claim() -> tuple[str, Manifest, WriteOptions]:
            vet = self._refuse_unfinished_job
            self._committer = committer = Committer(self._sink, mode, vet, options.provenance)
            if committer.manifest.arrays:
                committer.manifest = with_keep(committer.manifest, options)
                warn_unused(self._where, options, committer.manifest)
            return committer.token, committer.manifest, options

        try:
            token, self._found, self._options = self._on_rank_0("open", claim)
            self.rows, self._items, _ = self._found.head
            self._on_all("open", lambda: self._sink.join(token))
            warn_overruled(self._where, team.rank, options, self._options)
        except BaseException:
            self._release()
            raise

    def append(self, take: Callable[[], Given]) -> None:
        """Add what `take` returns. It is called here so that all ranks see its errors.

        A refusal adds nothing.
        """
        self._check_open()
        if self._team.size > 1:
            self._append_pieces(take)
            return
        given, lengths = take()
        whole = {name: v for name, v in given.items() if not isinstance(v, LocalPieces)}
        if len(whole) < len(given):
            self._append_pieces(lambda: (given, lengths))
            return
        count = common_length(whole, self.rows)
        arrays, manifest, ends = self._checked(whole, count, lengths, whole.get(COORDS))
        first = self.rows
        while self.rows < first + count or len(ends):
            rows = self._waited_for(manifest, range(self.rows, first + count), ends)
            own, ends = np.split(ends, [ends.searchsorted(rows.stop, "right")])
            piece = slice(rows.start - first, rows.stop - first)
            with self._appending(manifest, len(rows), own) as writer:
                writer.write(self.rows, {name: v[piece] for name, v in arrays.items()})

    def commit(self) -> None:
        """Make every appended row durable and visible to new feeds."""
        self._check_open()
        with self._left_on_failure():
            self._on_rank_0("commit", self._commit)

    def close(self) -> None:
        """Commit, mark the store finished and let go of it."""

        def finish() -> None:
            committer = self._own_committer
            committer.change(finished=True)
            self._commit()
            self._release()
            if not committer.manifest.arrays:
                warn_unused(self._where, self._options, committer.manifest)

        if not self.closed:
            try:
                self._on_all("close", lambda: None)  # It is finished only if all ranks say so.
                self._on_rank_0("close", finish)
            finally:
                self.leave()

    def leave(self) -> None:
        """Commit any new rows and let go, without the other ranks and without finishing."""
        if not self.closed:
            try:
                if self._row_writer:
                    self._commit()
            finally:
                self._release()

    def _append_pieces(self, take: Callable[[], Given]) -> None:
        mine: dict[str, LocalPieces] = {}

        def outline() -> tuple[dict[str, Outline], Array | None]:
            given, lengths = take()
            mine.update({name: LocalPieces.of(values) for name, values in given.items()})
            return {name: pieces.outline for name, pieces in mine.items()}, lengths

        def check_mine() -> LocalPieces | None:
            """Returns this rank's coordinates, since rank 0 can check only whole items."""
            check_pieces(mine, self._found, self._options, self.rows)
            coords = None if lengths is None else mine.get(COORDS)
            return coords if coords and coords.outline.shape[1:] == (3,) else None

        outlines, all_lengths = zip(*self._on_all("append", outline), strict=True)
        shapes = {name: each.stand_in() for name, each in checked_cover(outlines).items()}
        lengths = agreed_lengths(all_lengths)
        coords = self._on_all("append", check_mine)
        count = common_length(shapes, self.rows)
        no_rows = {name: values[:0] for name, values in shapes.items()}
        _, manifest, ends = self._on_rank_0(
            "append", lambda: self._checked(no_rows, count, lengths, joined(coords))
        )
        _check_fits(manifest, count, "an append of pieces")
        if count or len(ends):
            rows, rank = range(self.rows, self.rows + count), self._team.rank
            # As many rows again may pass through the ranks' scratch files.
            room = range(rows.start, rows.stop + count)
            while manifest.keep and count and not self._has_room(manifest, room):
                time.sleep(POLL_SECONDS)  # Outside any collective, since those time out.
            sizes = manifest.shard_rows, centre_rows(manifest)
            assembly = Assembly(self._sink, outlines, mine, rank, rows, *sizes)
            with self._left_on_failure(), closing(assembly):
                self._write_assembly(assembly, manifest, ends)
            self.rows = rows.stop

    def _has_room(self, manifest: Manifest, rows: range) -> bool:
        return bool(self._on_rank_0("append", lambda: self._turn(manifest, rows, len(rows))))

    def _write_assembly(self, assembly: Assembly, manifest: Manifest, ends: Ids) -> None:
        appending, head = ExitStack(), assembly.head

        def begin() -> None:
            if self._committer:
                appending.enter_context(self._appending(manifest, len(assembly.rows), ends))
            assembly.send()

        def write_edge(rows: range) -> None:
            if self._row_writer:
                for batch, arrays in assembly.read(rows):
                    arrays = checked_rows(arrays, manifest, self._options, batch.start)
                    self._row_writer.write(batch.start, arrays)

        def centred() -> Manifest:
            write_edge(head)
            return self._own_committer.manifest

        def write_shards() -> list[Part]:
            write_edge(head)
            with closing(BackgroundWriter(self._sink, manifest, self._options)) as writer:
                for shard in assembly.shards:
                    for batch, arrays in assembly.read(shard):
                        writer.write(batch.start, arrays, last=batch.stop == shard.stop)
                return list(writer.parts(assembly.rows.stop))

        def end() -> None:
            if parts:
                self._seal(self._row_writer)
                self._own_committer.add(map(_digested, sorted(parts, key=lambda part: part.start)))
            write_edge(assembly.tail)
            appending.close()

        with appending:
            self._on_all("append", begin)
            if centre_rows(manifest):  # No rank can quantise before rank 0 has the first rows.
                manifest, head = self._on_rank_0("append", centred), head[:0]
            parts = [part for parts in self._on_all("append", write_shards) for part in parts]
            self._on_rank_0("append", end)

    # The methods from here to `_commit` run on rank 0 alone.

    @property
    def _own_committer(self) -> Committer:
        assert self._committer
        return self._committer

    def _checked(
        self, arrays: Mapping[str, Array], count: int, lengths: Array | None, coords: Array | None
    ) -> tuple[dict[str, Array], Manifest, Ids]:
        """The rows as they will be stored, the manifest that suits them, and their items' ends."""
        manifest = with_names_in(self._own_committer.manifest, arrays, self._options.names)
        arrays = checked_rows(arrays, manifest, self._options, self.rows)
        ends = appended_item_ends(lengths, coords, count, self.rows, self._items)
        if not manifest.arrays:
            manifest = with_layout(manifest, arrays, self._options)
            if count or len(ends):
                warn_unused(self._where, self._options, manifest)
        check_shards(self._sink, manifest, manifest.arrays.values())
        _check_fits(manifest, int(np.diff(ends, prepend=self.rows).max(initial=0)), "an item")
        return arrays, manifest, ends

    def _waited_for(self, manifest: Manifest, wanted: range, ends: Ids) -> range:
        """The first of these rows that the disk limit has room for: whole items, of one span."""
        if not (manifest.keep and wanted):
            return wanted
        least = int(ends[ends > wanted.start][0]) - wanted.start if len(ends) else 1
        wanted = wanted[: max(least, manifest.span_rows - wanted.start % manifest.span_rows)]
        while not (rows := self._turn(manifest, wanted, least)):
            time.sleep(POLL_SECONDS)
        return range(rows.start, int(ends[ends <= rows.stop][-1])) if len(ends) else rows

    def _turn(self, manifest: Manifest, wanted: range, least: int) -> range:
        with self._changing():
            self._begin(manifest)
            assert self._keeper
            rows = self._keeper.turn(wanted, least)
        if not rows and self.rows > self._own_committer.committed.head.rows:
            self._commit()  # The followers may be waiting for these rows.
        return rows

    def _begin(self, manifest: Manifest) -> RowWriter:
        committer = self._own_committer
        if not self._row_writer:
            committer.change(finished=False)
            committer.commit()
            if not committer.manifest.arrays:
                committer.lay_out(manifest)
            # The store will hold rows that no job wrote, so none may resume it.
            committer.change(finished=False, job=None, bookmark=None)
            self._row_writer = RowWriter(self._sink, committer)
            if manifest.keep:
                self._keeper = Keeper(self._sink, committer, recomputes=False)
        committer.change(names=manifest.names, open_names=manifest.open_names)
        return self._row_writer

    @contextmanager
    def _appending(self, manifest: Manifest, count: int, ends: Ids) -> Iterator[RowWriter]:
        """One accepted append. The block writes its `count` rows."""
        committer = self._own_committer
        with self._changing():
            yield (writer := self._begin(manifest))
            if len(ends):
                if not self._items:
                    committer.create(ITEM_ENDS)
                if not self._item_writer:
                    self._item_writer = ShardWriter(self._sink, manifest, [ITEM_ENDS])
                self._item_writer.write(self._items, {ITEM_ENDS.name: ends})
            self.rows += count
            self._items += len(ends)
        ends_a_span = self.rows % default_span_rows(manifest) < count
        if ends_a_span or (time.monotonic() >= self._commit_due and not writer.is_waiting):
            self._commit()

    def _seal(self, *writers: RowWriter | ShardWriter | None) -> None:
        sealed = [writer.seal() for writer in writers if writer and writer.has_rows]
        self._own_committer.add(part.result() for part in sealed)

    def _commit(self) -> None:
        started = time.monotonic()
        with self._changing():
            self._seal(self._row_writer, self._item_writer)
            self._own_committer.hash_parts(self._items)
            self._own_committer.commit()
        now = time.monotonic()
        self._commit_due = now + max(_COMMIT_SECONDS, (now - started) / _COMMIT_SHARE)
        self._own_committer.warn_of_losses()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A failure part way leaves the arrays unequal, so nothing more may be committed.

        Ctrl-C is held back for that reason: it would cost every row since the last commit.
        """
        with interrupt_deferred():
            try:
                yield
            except BaseException:
                self._release()
                raise

    @contextmanager
    def _left_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.leave()
            raise

    def _release(self) -> None:
        if not self.closed:
            self.closed = True
            with ExitStack() as stack:  # Last in, first closed: the claim must go last.
                for each in (self._committer, self._row_writer, self._item_writer):
                    if each:
                        stack.callback(each.close)

    def _on_rank_0(self, call: str, work: Callable[[], T]) -> T:
        """The result of `work`, which only rank 0 does."""
        return cast(T, self._on_all(call, lambda: None if self._team.rank else work())[0])

    def _on_all(self, call: str, work: Callable[[], T]) -> list[T]:
        results = together(self._team, lambda: (call, work()))
        for rank, (other, _) in enumerate(results):
            if other != call:
                self.leave()
                raise MismatchError(
                    f"rank {self._team.rank} called {call} while rank {rank} called {other}; "
                    "make the same calls on every rank, with append({}) where one has no pieces"
                )
        return [result for _, result in results]

    def _check_open(self) -> None:
        if self.closed:
            rows = self._committer and self._committer.committed.head.rows
            raise StorageError(
                f"the writer of {self._where} is closed"
                + ("" if rows is None else f", with {rows:,} rows committed")
                + '; open a new one with mode="a"'
            )

    def _refuse_unfinished_job(self, manifest: Manifest) -> None:
        """A job commits at the ends of shards, which may lie inside an item."""
        job = manifest.job
        if not job:
            return
        cut = job.get("item_boundaries") and manifest.head.rows != job.get("rows")
        was_finished = manifest.finished or manifest.head[:2] in manifest.earlier_ends
        if cut or (job.get("rows") is None and not was_finished):
            raise InvalidArgumentError(
                f"{self._where} holds the first {manifest.head.rows:,} rows of an unfinished "
                "harvest, import or conversion; run that again to finish it, then append"
            )


def _check_fits(manifest: Manifest, rows: int, what: str) -> None:
    if manifest.keep and rows > manifest.span_rows:
        raise InvalidArgumentError(
            f"{what} has {rows:,} rows, and the disk limit allows {manifest.span_rows:,}, which is "
            f"a span; split it, or write a new store with a larger {option('keep')}"
        )


def _digested(part: Part) -> Part:
    """The part of a shard that one rank wrote whole, with each array's checksums hashed.

    Identities have always been made this way, so the same append must keep giving the same one.
    """
    digests = {n: hashlib.sha256(each).hexdigest().encode() for n, each in part.checksums.items()}
    return part._replace(checksums=digests)
