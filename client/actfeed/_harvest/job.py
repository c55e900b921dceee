"""A harvest as a write job. Batch `n` always holds the same items, whoever asks for its rows."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from actfeed._core.arguments import warn
from actfeed._harvest.batchers import Batch
from actfeed._harvest.rows import host_rows
from actfeed._harvest.settings import Settings
from actfeed_proto.errors import MismatchError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.manifest import Commit, Manifest
from actfeed_storage.read.native import NativeStore
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.bulk import refuse_store
from actfeed_storage.write.job import OpenJob

_MOST_NORM_CHANGE = 0.05  # Another kind of GPU may round bfloat16 values differently.


class AtLeast(int):
    """A total for `progress` that is only the rows found so far."""


@dataclass(frozen=True)
class Target:
    """The store that a harvest writes."""

    root: str
    before: NativeStore | None
    """As it was found, if it has rows."""
    norms: Mapping[str, str]
    """The name of each array's norm column."""
    allow_nonfinite: bool

    @property
    def manifest(self) -> Manifest | None:
        return self.before.manifest if self.before else None

    @property
    def bookmark(self) -> dict[str, Any]:
        return dict((self.manifest and self.manifest.bookmark) or {})

    def now(self) -> NativeStore:
        store = open_store(self.root)
        assert isinstance(store, NativeStore)
        return store

    def refuse(self, difference: str) -> NoReturn:
        assert self.manifest
        refuse_store(self.root, self.manifest, difference)


class HarvestJob(OpenJob):
    def __init__(self, target: Target, key: Mapping[str, Any], settings: Settings) -> None:
        self.key = json.loads(json.dumps(key))
        self.after = target.manifest.head if target.manifest else Commit(0, 0, "")
        self._target, self._settings = target, settings
        self._written = self.after.rows
        self._warned = False
        if settings.max_rows is not None and settings.max_rows < self.after.rows:
            target.refuse(f"{option('max_rows')} is only {settings.max_rows:,} here")

    @property
    def labels(self) -> list[str]:
        """The columns that it writes besides those of every harvest."""
        return []

    @abstractmethod
    def batches(self, rows: range) -> Iterator[Batch]:
        """Runs the model on the batches that hold these rows."""

    def owed_ends(self, rows: range, at_last_row: int) -> list[int]:
        """The store may lack some of the items that this job ends at its last stored row."""
        if not (store := self._target.before) or rows.start != store.rows:
            return []
        some = range(store.items_before(store.rows - 1), store.items)
        stored = store.item_bounds(some)[1].tolist().count(store.rows) if some else 0
        return [store.rows] * (at_last_row - stored)

    def advance(self, start: int, stop: int) -> int:
        self._written = start
        return self.known

    def read(self, start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        target, rows = self._target, range(start, stop)
        stored = target.now() if start < self._written else None
        for arrays in host_rows(self.batches(rows), rows, target.norms, target.allow_nonfinite):
            for name in target.norms.values() if stored else ():
                assert stored
                first = stored.reader(name).read_rows(start, start + len(arrays[name]))
                self._compare_norms(first, arrays[name], start)
            start += len(arrays["doc"])
            yield arrays

    def _compare_norms(self, first: Array, again: Array, row: int) -> None:
        """The norms stay when rows are dropped, so they show whether the same ones are back."""
        if not np.allclose(first, again, _MOST_NORM_CHANGE, 0, equal_nan=True):
            raise MismatchError(
                f"computing the dropped rows from {row:,} again gives other values than at first; "
                "the model and its inputs must be free of randomness"
            )
        if not (self._warned or np.array_equal(first, again, equal_nan=True)):
            self._warned = True
            warn(
                f"the dropped rows from {row:,} on are computed again with other rounding than at "
                "first, so a follower's batches hold the same rows but not the same bytes; for "
                "those, use the same kind of device and deterministic algorithms"
            )
