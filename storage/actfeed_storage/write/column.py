"""Adds a column to a store that has its rows already."""

import contextlib
import dataclasses
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError, NotFoundError, StoreExistsError
from actfeed_storage.dtypes import Array
from actfeed_storage.io.durable import local_root, writing
from actfeed_storage.manifest import Manifest, check_array_name
from actfeed_storage.store import ArrayInfo
from actfeed_storage.write.folder import StoreFolder, existing_manifest
from actfeed_storage.write.rows import WriteOptions, checked_array, chunked
from actfeed_storage.write.shards import ArrayWriter
from actfeed_storage.write.threads import Workers

_STEP_ROWS = 1 << 20


def write_column(path: str | Path, name: str, values: Array, options: WriteOptions) -> None:
    """The commit chain and the default shuffle stay as they are, and so do feeds' orders."""
    root = local_root(path)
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

    with writing(root):
        vet(existing_manifest(root))
        starts = range(0, len(values), _STEP_ROWS)
        for start in starts:
            checked_array(name, values[start : start + _STEP_ROWS], options, start)
        with contextlib.closing(StoreFolder(root, "a")) as folder, Workers("sync") as syncer:
            manifest = folder.manifest
            vet(manifest)  # Again, now that no one else can change it.
            info = chunked(manifest, ArrayInfo(name, values.dtype.name, (), 1))
            folder.create_array(manifest, info)
            writer = ArrayWriter(folder.fence, manifest, info, 0, syncer)
            try:
                for start in starts:
                    piece = values[start : start + _STEP_ROWS]
                    writer.append(checked_array(name, piece, options, start))
                info = dataclasses.replace(info, digest=writer.flush()[:32])
            finally:
                writer.abandon()
            folder.commit(dataclasses.replace(manifest, arrays={**manifest.arrays, name: info}))
