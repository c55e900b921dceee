"""A store's commits: the latest from its manifest, and the rest from pages, on demand.

A page never changes, so a reader with an older manifest still finds its own.
"""

import bisect
import functools
from dataclasses import dataclass, field
from typing import cast

import google_crc32c
import numpy as np

from actfeed_proto.errors import CorruptDataError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.manifest import Commit, Manifest, Page
from actfeed_storage.io.files import Files

RECORD = np.dtype([("rows", "<i8"), ("items", "<i8"), ("hash", "S32")])


@dataclass(frozen=True)
class History:
    files: Files
    manifest: Manifest

    def find(self, rows: int) -> tuple[int, Commit]:
        """The first commit that holds `rows` rows, or else the last, and its number from 0."""
        before = 0
        for page in self.manifest.pages:
            if rows <= page.rows:
                records = self._records(page)
                index = bisect.bisect_left(records["rows"], rows)
                found, items, name = records[index].item()
                return before + index, Commit(found, items, name.decode())
            before += page.commits
        listed = self.manifest.commits or (self.manifest.head,)
        index = min(len(listed) - 1, bisect.bisect_left(listed, rows, key=lambda each: each.rows))
        return before + index, listed[index]

    def row_counts(self, most: int | None = None) -> list[int]:
        """The store's rows at each commit, or at each of the last `most`, oldest first."""
        counts = [np.array([commit.rows for commit in self.manifest.commits], np.int64)]
        for page in reversed(self.manifest.pages):
            if most is None or sum(map(len, counts)) < most:
                counts.insert(0, self._records(page)["rows"])
        return cast(list[int], np.concatenate(counts)[-(most or 0) :].tolist())

    def _records(self, page: Page) -> Array:
        return _cached(_PageFile(self.files.location, page, self.files))


def read_page(files: Files, page: Page) -> Array:
    """The page's commits as `RECORD`s, from storage and not from the cache."""
    data = files.read(page.key) or b""
    if len(data) != page.commits * RECORD.itemsize or google_crc32c.value(data) != page.checksum:
        raise CorruptDataError(
            f"{files.name(page.key)}, which lists the store's commits up to row {page.rows:,}, is "
            f"{'damaged' if data else 'missing'}; restore it from a copy, or write the rows to a "
            "new store with `actfeed convert`"
        )
    return np.frombuffer(data, RECORD)


@dataclass(frozen=True)
class _PageFile:
    location: str
    page: Page
    files: Files = field(compare=False)


# The cache outlives a store object, because the daemon opens the store anew for each request.
@functools.lru_cache(maxsize=128)
def _cached(file: _PageFile) -> Array:
    return read_page(file.files, file.page)
