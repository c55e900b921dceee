"""Rank 0's side of a job: it holds the store, counts the durable shards and commits them."""

import copy
import dataclasses
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_proto.errors import StoreExistsError
from actfeed_proto.spelling import option
from actfeed_storage.dtypes import Array
from actfeed_storage.io.durable import writing
from actfeed_storage.manifest import ITEM_ENDS, Manifest
from actfeed_storage.write.folder import StoreFolder, existing_manifest
from actfeed_storage.write.gatherer import Sums, load_sums, merge_sums
from actfeed_storage.write.items import check_written_coords
from actfeed_storage.write.job import Job, differences
from actfeed_storage.write.parts import Part
from actfeed_storage.write.rows import WriteOptions, checked_rows, with_layout
from actfeed_storage.write.shards import ArrayWriter
from actfeed_storage.write.threads import Workers
from actfeed_storage.write.unused import warn_unused

_LEAST_SECONDS = 2.0
_MOST_SECONDS = 60.0
_COMMITS = 256  # Besides those that fall due by time. Each one lengthens the metadata.


class Ledger:
    """`manifest` holds every shard counted so far, committed or not."""

    def __init__(
        self, root: Path, job: Job, described: Mapping[str, Any], options: WriteOptions
    ) -> None:
        self._root = root
        self._job = job
        self._described = described
        self._options = options
        self._folder: StoreFolder | None = None
        self._thread = Workers("commit")
        self._committing: Future[None] | None = None
        self.token = ""
        self._sums: Sums = {}
        self._early: dict[int, Part] = {}
        self._committed_at = time.monotonic()
        self.manifest = self._published = Manifest()

    def open(self, *, overwrite: bool) -> None:
        """Take the store, unless it is this job's and finished, which may be read-only."""
        with writing(self._root):
            existing = None if overwrite else existing_manifest(self._root)
            # A writer can mark a store finished part way through its job.
            whole = existing and existing.finished and existing.head.rows == self._job.rows
            if existing and whole and existing.job == self._described:
                self.manifest = self._published = existing
                warn_unused(self._root, self._options, existing)
                return
            self._folder = StoreFolder(self._root, "w" if overwrite else "a", self._refuse_another)
        self.token = self._folder.fence.token
        held = self._folder.manifest
        provenance = {**held.provenance, **self._options.provenance}
        self.manifest = self._published = dataclasses.replace(
            held, job=self._described, finished=False, provenance=provenance
        )

    def lay_out(self, first: Mapping[str, Array] | None) -> None:
        """Make the arrays, from the job's `first` rows if the store has none yet."""
        assert self._folder
        with writing(self._root):
            if first:
                rows = checked_rows(first, self.manifest, self._options, 0)
                self.manifest = with_layout(self.manifest, rows, self._options, self._job.rows)
            warn_unused(self._root, self._options, self.manifest)
            if first:
                for info in self.manifest.arrays.values():
                    self._folder.create_array(self.manifest, info)
            self._sums = load_sums(self._root, self.manifest)
            if (ends := self._job.item_ends) is not None and len(ends):
                # All at once: a commit's count of items says how many of them are visible.
                if not self.manifest.head.items:
                    self._folder.create_array(self.manifest, ITEM_ENDS)
                writer = ArrayWriter(self._folder.fence, self.manifest, ITEM_ENDS, 0, self._thread)
                try:
                    writer.append(np.ascontiguousarray(ends, np.int64))
                    writer.flush()
                finally:
                    writer.abandon()

    def count(self, parts: Iterable[Part], *, force: bool = False) -> None:
        """Note durable shards, and begin a commit if enough of them follow the last one."""
        self._early.update((p.start, p) for p in parts if p.start >= self.manifest.head.rows)
        while part := self._early.pop(self.manifest.head.rows, None):
            # The hash is chained shard by shard, so it does not depend on where commits fall.
            head = self.manifest.with_commit(part.stop, self._items(part.stop), part.digests).head
            commits = (*self._published.commits, head)
            self.manifest = dataclasses.replace(self.manifest, commits=commits)
            merge_sums(self._sums, part.sums)
        rows, published = self.manifest.head.rows, self._published.head.rows
        if published < rows < self._job.rows and (force or self._is_due(rows, published)):
            self._commit()

    def finish(self) -> None:
        assert self.manifest.head.rows == self._job.rows
        if (items := self._items(self._job.rows)) != self.manifest.head.items:
            self.manifest = self.manifest.with_commit(self._job.rows, items, [])  # All are empty.
        self.manifest = dataclasses.replace(self.manifest, finished=True)
        self._commit()
        self.wait()

    def wait(self) -> None:
        if self._committing:
            self._committing.result()

    def close(self) -> None:
        self._thread.shutdown()
        if self._folder:
            self._folder.close()

    def _is_due(self, rows: int, published: int) -> bool:
        """A quick job commits each time its rows double: more often would slow it."""
        waited = time.monotonic() - self._committed_at
        enough = (rows - published) * _COMMITS >= self._job.rows
        return rows >= 2 * published or waited >= (_LEAST_SECONDS if enough else _MOST_SECONDS)

    def _items(self, rows: int) -> int:
        ends = self._job.item_ends
        return 0 if ends is None else int(np.searchsorted(ends, rows, "right"))

    def _commit(self) -> None:
        self.wait()
        self._committing = self._thread.submit(
            self._publish, self.manifest, copy.deepcopy(self._sums)
        )
        self._published = self.manifest
        self._committed_at = time.monotonic()

    def _publish(self, manifest: Manifest, sums: Sums) -> None:
        assert self._folder
        with writing(self._root):
            if (ends := self._job.item_ends) is not None:
                check_written_coords(self._root, manifest, ends, self._folder.manifest.head.items)
            self._folder.commit(manifest, sums)

    def _refuse_another(self, existing: Manifest) -> None:
        if existing.job != self._described:
            found = existing.job and differences(existing.job, self._described)
            raise StoreExistsError(
                f"{self._root} already holds {existing.head.rows:,} rows written "
                + (f"with other settings ({found})" if found else "in another way")
                + f"; choose another path, or replace it with {option('overwrite=True')}"
            )
