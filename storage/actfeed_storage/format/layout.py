"""Where the bytes of an array that actfeed wrote lie: shard files, chunks and their tags.

A shard is `chunk, crc32c, tag, padding` over and over, then Zarr's index. Zarr readers follow the
index and never see the tags. They tell actfeed that a chunk with a good checksum is also the right
one, and let it find an uncompressed chunk by arithmetic, without reading an index.
"""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import google_crc32c
import numpy as np

from actfeed_storage.base.dtypes import Bytes, Ids, bits_name
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.manifest import ATTRIBUTE, ITEM_ENDS, QUANTIZATION, Manifest
from actfeed_storage.io.files import SECTOR
from actfeed_storage.kernels.loops import GROUP

TRAILER = struct.Struct("<I4sIIQ")
"""After a chunk's bytes: their crc32c, then the tag: magic, salt, rows written, chunk number."""
MAGIC = b"actf"

_TAG = np.dtype([("magic", "S4"), ("salt", "<u4"), ("written", "<u4"), ("number", "<u8")])
_INDEX_ENTRY_BYTES = 16
_ITEM_SHARD_ROWS = 1 << 20
_ALIGN_FROM = 32 << 10  # Padding a smaller chunk to a sector would waste too much of the disk.


def array_salt(store_id: str, name: str, revision: int = 0) -> int:
    """Marks the chunks and the metadata of one array of one store."""
    text = f"{store_id}/{name}/{revision}" if revision else f"{store_id}/{name}"
    return int(google_crc32c.value(text.encode()))


@dataclass(frozen=True)
class Layout:
    info: ArrayInfo
    """As it is stored."""
    store_id: str
    shard_rows: int
    compression: str | None

    @classmethod
    def of(cls, manifest: Manifest, info: ArrayInfo) -> "Layout":
        if info == ITEM_ENDS:
            return cls(info, manifest.id, _ITEM_SHARD_ROWS, None)
        return cls(info.stored, manifest.id, manifest.shard_rows, manifest.compression)

    @cached_property
    def shard_chunks(self) -> int:
        return self.shard_rows // self.info.chunk_rows

    @cached_property
    def salt(self) -> int:
        return array_salt(self.store_id, self.info.name, self.info.revision)

    @cached_property
    def separator(self) -> str:
        """In shards' keys. A column's revisions take turns at the two that Zarr allows, so that
        the new shards lie beside the old ones until one commit switches to them."""
        return "." if self.info.revision % 2 else "/"

    @cached_property
    def folder(self) -> str:
        """Has every shard below it."""
        return self.info.name if self.separator == "." else f"{self.info.name}/c"

    @cached_property
    def aligned(self) -> bool:
        """Whether each chunk starts and ends on a sector."""
        size = self.info.chunk_bytes
        return not self.compression and size >= _ALIGN_FROM and size % SECTOR == 0

    @cached_property
    def trailer_bytes(self) -> int:
        return SECTOR if self.aligned else TRAILER.size

    @cached_property
    def stride(self) -> int:
        """The distance between uncompressed chunks in a shard."""
        return self.info.chunk_bytes + self.trailer_bytes

    @cached_property
    def most_shard_bytes(self) -> int:
        """A whole shard with its index. Compression can add a little to random bytes."""
        chunk = self.stride + (self.stride // 128 + 128 if self.compression else 0)
        return self.shard_chunks * (chunk + _INDEX_ENTRY_BYTES) + 4

    def tags(self, chunks: Ids, rows: int) -> Bytes:
        """What these chunks bear if they were written when the array had `rows` rows."""
        tags = np.empty(len(chunks), _TAG)
        tags["magic"], tags["salt"], tags["number"] = MAGIC, self.salt, chunks
        tags["written"] = np.minimum(rows - chunks * self.info.chunk_rows, self.info.chunk_rows)
        return tags.view(np.uint8).reshape(len(chunks), _TAG.itemsize)

    def key(self, shard: int) -> str:
        return f"{self.info.name}/c{self.separator}{shard}" + "/0" * len(self.info.row_shape)

    def codec(self) -> dict[str, Any] | None:
        """The compressor, as Zarr v3 metadata names it."""
        if self.compression == "zstd":
            return {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
        if self.compression == "blosc":
            typesize = self.info.row_bytes // math.prod(self.info.row_shape)
            settings = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 0}
            return {"name": "blosc", "configuration": {**settings, "typesize": typesize}}
        return None

    def metadata(self, rows: int) -> dict[str, Any]:
        """The array's `zarr.json`.

        It is spelled out, not left to zarr-python's defaults, because the writer lays out the
        bytes itself and the two must agree under every version of that library.
        """
        info = self.info
        raw = {"name": "bytes", "configuration": {"endian": "little"}}
        checksum = {"name": "crc32c"}
        sharding = {
            "chunk_shape": [info.chunk_rows, *info.row_shape],
            "codecs": [codec for codec in (raw, self.codec(), checksum) if codec],
            "index_codecs": [raw, checksum],
            "index_location": "end",
        }
        note: dict[str, Any] = {"dtype": info.dtype, "salt": self.salt}
        if quantization := info.quantization:
            row_shape = list(quantization.row_shape)
            note[QUANTIZATION] = {**quantization._asdict(), "row_shape": row_shape, "group": GROUP}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *info.row_shape],
            "data_type": bits_name(info.dtype),
            "fill_value": False if info.dtype == "bool" else 0,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.shard_rows, *info.row_shape]},
            },
            "chunk_key_encoding": {
                "name": "default",
                "configuration": {"separator": self.separator},
            },
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {ATTRIBUTE: note},
        }
