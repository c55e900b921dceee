"""Tells rows that a writer has dropped or overwritten from rows that are lost."""

from collections.abc import Sequence

import numpy as np

from actfeed_proto.errors import CorruptDataError, DroppedRowsError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.format.manifest import METADATA, Manifest, parse_manifest
from actfeed_storage.format.revisions import overwritten_error
from actfeed_storage.format.spans import first_overlap
from actfeed_storage.io.files import MAX_METADATA_BYTES, Files
from actfeed_storage.order.selection import Selection
from actfeed_storage.read.chunks import ChunkReader


def dropped_error(location: str, manifest: Manifest, rows: range) -> DroppedRowsError:
    return DroppedRowsError(
        f"the activations of rows {rows.start:,} to {rows.stop - 1:,} of {location} were dropped, "
        f"to stay within its writer's disk limit; read those that are left with "
        f'{option("where=")}"row_id >= {manifest.dropped[-1].stop}", or follow the store'
    )


def require_held(location: str, manifest: Manifest, selection: Selection) -> None:
    for rows in manifest.dropped:
        first, last = selection.rank(np.array([rows.start, rows.stop]))
        if first < last:
            raise dropped_error(location, manifest, rows)


class RemovableReader(ChunkReader):
    """A writer may remove files at any time, so only the newest manifest explains a missing one."""

    def __init__(self, stored: ChunkReader, files: Files, store_id: str) -> None:
        self.info, self.rows, self.scratch_bytes = stored.info, stored.rows, stored.scratch_bytes
        self._stored = stored
        self._files = files
        self._store_id = store_id

    @property
    def read_bytes(self) -> int:
        return self._stored.read_bytes

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        try:
            return self._stored.read(chunks, buffers)
        except CorruptDataError:
            document = self._files.read(METADATA, MAX_METADATA_BYTES)
            manifest = parse_manifest(document, self._files.name(METADATA))
            if not (manifest and manifest.id == self._store_id):
                raise
            if manifest.arrays.get(self.info.name, self.info).revision != self.info.revision:
                raise overwritten_error(self._files.location, self.info.name) from None
            if not (manifest.keep and self.info.is_activation):
                raise
        for chunk in chunks:
            if rows := first_overlap(manifest.dropped, self.rows_of(chunk)):
                raise dropped_error(self._files.location, manifest, rows)
        return self._stored.read(chunks, buffers)  # They may just have been computed again.
