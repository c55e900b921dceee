"""Adds a column to a store that has its rows already."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError, NotFoundError, StoreExistsError
from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.manifest import Manifest, check_array_name
from actfeed_storage.write.committer import Committer
from actfeed_storage.write.folder import FolderSink
from actfeed_storage.write.metadata import existing_manifest
from actfeed_storage.write.rows import WriteOptions, checked_array, chunked
from actfeed_storage.write.shards import write_array

_STEP_ROWS = 1 << 20


def write_column(path: str | Path, name: str, values: Array, options: WriteOptions) -> None:
    """The commit chain and the default shuffle stay as they are, and so do feeds' orders."""
    sink = FolderSink(path)
    root = sink.files.location
    check_array_name(name)

    def vet(manifest: Manifest | None) -> None:
        if manifest is None or not manifest.head.rows:
            raise NotFoundError(f"there is no store with rows at {root}; check the path")
        if manifest.job and not manifest.finished:
            raise InvalidArgumentError(
                f"{root} is an unfinished harvest, import or conversion; run that again to "
                "finish it, then add the column"
            )
        if name in manifest.arrays:
            raise StoreExistsError(f"{root} already has an array {name!r}; choose another name")
        if values.shape != (manifest.head.rows,):
            raise InvalidArgumentError(
                f"column {name!r} has shape {list(values.shape)}; "
                f"give one value for each of the store's {manifest.head.rows:,} rows"
            )

    def batches() -> Iterator[Array]:
        for start in range(0, len(values), _STEP_ROWS):
            yield checked_array(name, values[start : start + _STEP_ROWS], options, start)

    vet(existing_manifest(sink))
    for _ in batches():  # A bad value is refused before the store is touched.
        pass
    with contextlib.closing(Committer(sink, "a", vet, {})) as committer:
        manifest = committer.manifest
        vet(manifest)  # The store may have been removed before it was claimed.
        info = chunked(manifest, ArrayInfo(name, values.dtype.name, (), 1))
        committer.create(info)
        checksums = write_array(sink, manifest, info, batches()).checksums[name]
        info = dataclasses.replace(info, digest=hashlib.sha256(checksums).hexdigest()[:32])
        committer.change(arrays={**manifest.arrays, name: info})
        committer.commit()
