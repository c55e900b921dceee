"""Reads an array that actfeed wrote by following its shard indexes, as any Zarr reader would."""

from collections.abc import Hashable, Sequence

import numpy as np

from actfeed_storage.base.dtypes import Bytes, bits_name
from actfeed_storage.format.layout import MAGIC, TRAILER, Layout
from actfeed_storage.format.manifest import METADATA
from actfeed_storage.io.files import Files
from actfeed_storage.read.anyzarr.byte_codecs import CHECKSUM_BYTES
from actfeed_storage.read.anyzarr.faults import Damage
from actfeed_storage.read.anyzarr.pipeline import Shape
from actfeed_storage.read.anyzarr.stored import StoredArray, StoredReader, Tile, v3_chunking
from actfeed_storage.read.chunks import BadChunkError, ChunkReader
from actfeed_storage.read.tagged_reader import shard_version, tag_fault


def open_native_array(files: Files, layout: Layout, rows: int) -> ChunkReader:
    """A reader for which any absent or damaged chunk is an error, never a fill value."""
    info = layout.info
    try:
        chunking = v3_chunking(
            layout.metadata(rows)["codecs"],
            (layout.shard_rows, *info.row_shape),
            np.dtype(bits_name(info.dtype)),
            0,
        )
    except ValueError as error:
        fault = f"has an impossible layout ({error})"
        raise BadChunkError.of(files.name(METADATA), range(rows), fault) from None
    array = StoredArray(
        (rows, *info.row_shape), info.dtype, 0, *chunking, lambda shard: layout.key(shard[0])
    )
    return _NativeReader(files, array, layout)


class _NativeReader(StoredReader):
    tail_bytes = TRAILER.size - CHECKSUM_BYTES

    def __init__(self, files: Files, array: StoredArray, layout: Layout) -> None:
        super().__init__(files, array)
        self.info = layout.info
        self.rows = array.shape[0]
        self._layout = layout

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        origin = (0,) * len(self.info.row_shape)
        pairs = zip(chunks, buffers, strict=True)
        return self.fetch([Tile(int(chunk), (int(chunk), *origin), out) for chunk, out in pairs])

    def version(self, shard: Shape) -> Hashable:
        return shard_version(self._layout, self.rows, shard[0])

    def deliver(self, tile: Tile, data: Bytes, length: int) -> None:
        super().deliver(tile, data, length)
        trailer = data[length - CHECKSUM_BYTES :]
        # A shard that another program rewrote has no tags.
        tagged = len(trailer) == TRAILER.size and TRAILER.unpack_from(trailer.data)[1] == MAGIC
        if tagged and (fault := tag_fault(self._layout, self.rows, tile.chunk, trailer)):
            raise Damage(fault)

    def absent(self, tile: Tile) -> None:
        raise self.fault(tile, "is missing")
