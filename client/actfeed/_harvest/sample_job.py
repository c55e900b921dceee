"""Harvests samples, such as images, whose rows are all known beforehand."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from actfeed._harvest.batchers import Batch
from actfeed._harvest.job import HarvestJob, Target
from actfeed._harvest.samples import SampleBatcher
from actfeed._harvest.settings import Settings
from actfeed_storage.read.native import NativeStore
from actfeed_storage.write.job import Note, ends_within


class SampleJob(HarvestJob):
    def __init__(
        self, target: Target, key: Mapping[str, Any], settings: Settings, batcher: SampleBatcher
    ) -> None:
        super().__init__(target, key, settings)
        self._batcher, count = batcher, len(batcher.ends)
        self._ends = np.minimum(batcher.ends, settings.max_rows or batcher.ends[-1])
        self.known = int(self._ends[-1])
        self._bookmark = {**target.bookmark, "samples": count, "digest": batcher.digest(count)}
        if target.before:
            self._find_stored(target.before)

    @property
    def expected_rows(self) -> int:
        return self.known

    def total(self, done: int) -> int:
        return self.known

    def batches(self, rows: range) -> Iterator[Batch]:
        ends, size = self._batcher.ends, self._settings.batch_size
        first, last = np.searchsorted(ends, [rows.start, rows.stop - 1], side="right").tolist()
        starts = range(first - first % size, last + 1, size)
        return (self._batcher.run(at, min(at + size, len(ends))) for at in starts)

    def note(self, rows: range) -> Note:
        owed = self.owed_ends(rows, int(np.count_nonzero(self._ends == rows.start)))
        return Note(np.array([*owed, *ends_within(self._ends, rows)], np.int64), self._bookmark)

    def _find_stored(self, store: NativeStore) -> None:
        job, bookmark, ends = (
            store.manifest and store.manifest.job,
            self._target.bookmark,
            self._batcher.ends,
        )
        if job and "digest" not in bookmark:  # An older release kept it in the key.
            whole = int(np.searchsorted(ends, job["rows"])) + 1
            count = len(ends) if ends[-1] == job["rows"] else whole
            bookmark = {"samples": count, "digest": job["key"]["samples"]}
        if self.known < store.rows or bookmark["digest"] != self._batcher.digest(
            bookmark["samples"]
        ):
            self._target.refuse("the samples differ")
        if not np.isin(ends[ends < store.rows], store.item_ends(store.items)).all():
            self._target.refuse("the samples have other numbers of rows")
