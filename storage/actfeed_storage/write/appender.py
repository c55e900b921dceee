"""Appends rows to a store and commits them."""

import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError, StorageError
from actfeed_storage.dtypes import Array, Ids
from actfeed_storage.io.durable import local_root, writing
from actfeed_storage.manifest import ITEM_ENDS, Manifest
from actfeed_storage.store import ArrayInfo
from actfeed_storage.write.folder import StoreFolder
from actfeed_storage.write.gatherer import Gatherer, Sums, load_sums, merge_sums, new_sums
from actfeed_storage.write.items import COORDS, check_coords, checked_item_ends
from actfeed_storage.write.parts import Part
from actfeed_storage.write.rows import WriteOptions, checked_rows, common_length, with_layout
from actfeed_storage.write.shards import ArrayWriter
from actfeed_storage.write.threads import Workers, interrupt_deferred
from actfeed_storage.write.unused import warn_unused

_COMMIT_SECONDS = 60.0
_COMMIT_SHARE = 0.025  # A commit costs about twice its own time: the last shards are then copied.


class Appender:
    """The writer for NumPy arrays. `rows` and `items` count what was appended, committed or not.

    The store stays as it was found until rows are accepted, or until `commit` or `close`.
    """

    def __init__(self, path: str | Path, mode: str, options: WriteOptions) -> None:
        self._root = local_root(path)
        self._options = options
        with writing(self._root):
            self._folder = StoreFolder(self._root, mode, self._refuse_unfinished_job)
        self.fence = self._folder.fence
        manifest = self._folder.manifest
        provenance = {**manifest.provenance, **options.provenance}
        self.manifest = dataclasses.replace(manifest, provenance=provenance)
        self.rows, self.items, _ = manifest.head
        self.closed = False
        self._writers: dict[str, ArrayWriter] = {}
        self._syncer = Workers("sync")
        self._gatherer = Gatherer()
        self._commit_due = time.monotonic() + _COMMIT_SECONDS
        try:
            with writing(self._root):
                self._sums: Sums = load_sums(self._root, manifest)
            if manifest.arrays:
                warn_unused(self._root, options, self.manifest)
        except BaseException:
            self._release()
            raise

    def append(self, arrays: Mapping[str, Array], lengths: Array | None = None) -> None:
        """Add aligned rows, which `lengths` divides into items. A refusal adds nothing."""
        self.check_open()
        arrays = checked_rows(arrays, self.manifest, self._options, self.rows)
        count = common_length(arrays, self.rows)
        ends = self.item_ends(count, lengths, arrays.get(COORDS))
        if count or len(ends):
            with self.adding(self.laid_out(arrays), ends):
                self.write(arrays)

    def item_ends(self, count: int, lengths: Array | None, coords: Array | None) -> Ids:
        """The ends of the items that divide the next `count` rows, or a refusal."""
        ends = checked_item_ends(lengths, count, self.rows)
        if (
            (self.rows or self.items)
            and (count or len(ends))
            and bool(len(ends)) != bool(self.items)
        ):
            state, remedy = ("holds", "with") if self.items else ("has no", "without")
            raise InvalidArgumentError(f"the store {state} items; append {remedy} lengths")
        if len(ends) and coords is not None:
            check_coords(coords, ends, self.rows, self.items)
        return ends

    def laid_out(self, arrays: Mapping[str, Array]) -> Manifest:
        """The manifest as it will be once rows like these are added."""
        if self.manifest.arrays:
            return self.manifest
        return with_layout(self.manifest, arrays, self._options)

    @contextmanager
    def adding(self, manifest: Manifest, ends: Ids) -> Iterator[None]:
        """One append, whose checked rows the block gives to `write` and `adopt`."""
        if not self.manifest.arrays:
            warn_unused(self._root, self._options, manifest)
            self._sums = new_sums(manifest)
        with self._changing():
            if not self._writers:
                self._folder.commit(dataclasses.replace(self.manifest, finished=False))
                # A job's key no longer describes the rows.
                self.manifest = dataclasses.replace(manifest, finished=False, job=None)
            for info in manifest.arrays.values():
                self._writer(info, self.rows)
            yield
            if len(ends):
                self._writer(ITEM_ENDS, self.items).append(ends)
                self.items += len(ends)
        if time.monotonic() >= self._commit_due:
            self.commit()

    def write(self, arrays: Mapping[str, Array]) -> None:
        with self._gatherer.adding(self._sums, arrays):
            for name, values in arrays.items():
                self._writers[name].append(values)
        self.rows += len(values)

    def adopt(self, part: Part) -> None:
        """Count the next shard, which another writer has made durable."""
        assert part.start == self.rows
        for name, digest in zip(sorted(self.manifest.arrays), part.digests, strict=True):
            self._writers[name].skip(part.stop, digest)
        merge_sums(self._sums, part.sums)
        self.rows = part.stop

    def commit(self) -> None:
        """Make every appended row durable and visible to new feeds."""
        self.check_open()
        started = time.monotonic()
        with self._changing():
            if (self.rows, self.items) != self.manifest.head[:2]:
                digests = [self._writers[name].seal() for name in sorted(self._writers)]
                for writer in self._writers.values():
                    writer.wait()
                self.manifest = self.manifest.with_commit(self.rows, self.items, digests)
            self._folder.commit(self.manifest, self._sums)
        now = time.monotonic()
        self._commit_due = now + max(_COMMIT_SECONDS, (now - started) / _COMMIT_SHARE)

    def close(self, *, finished: bool = True) -> None:
        """Commit and let go of the store. `finished=False` commits only if rows were added."""
        if not self.closed:
            self.manifest = dataclasses.replace(self.manifest, finished=finished)
            try:
                if finished or self._writers:
                    self.commit()
            finally:
                self._release()
            if finished and not self.manifest.arrays:
                warn_unused(self._root, self._options, self.manifest)

    def check_open(self) -> None:
        if self.closed:
            raise StorageError(
                f"the writer of {self._root} is closed, with {self._folder.manifest.head.rows:,} "
                'rows committed; open a new one with mode="a"'
            )

    def _writer(self, info: ArrayInfo, start: int) -> ArrayWriter:
        if info.name not in self._writers:
            committed = self._folder.manifest
            if not (committed.head.items if info == ITEM_ENDS else committed.arrays):
                self._folder.create_array(self.manifest, info)
            self._writers[info.name] = ArrayWriter(
                self.fence, self.manifest, info, start, self._syncer
            )
        return self._writers[info.name]

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A failure part way leaves the arrays unequal, so nothing more may be committed.

        Ctrl-C waits for that reason: it would cost every row since the last commit.
        """
        with interrupt_deferred():
            try:
                with writing(self._root):
                    yield
            except BaseException:
                self._release()
                raise

    def _release(self) -> None:
        self.closed = True
        try:
            self._gatherer.close()
            self._syncer.shutdown()
            for writer in self._writers.values():
                writer.abandon()
        finally:
            self._folder.close()

    def _refuse_unfinished_job(self, manifest: Manifest) -> None:
        """A job commits at the ends of shards, which may lie inside an item."""
        job = manifest.job
        if job and job.get("item_boundaries") and manifest.head.rows != job.get("rows"):
            raise InvalidArgumentError(
                f"{self._root} holds the first {manifest.head.rows:,} rows of an unfinished "
                "harvest, import or conversion; run that again to finish it, then append"
            )
