"""Shard indexes: where each chunk lies in its shard. One cache of fixed size holds them."""

import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cachetools
import numpy as np

from actfeed_storage.base.dtypes import Array, Bytes
from actfeed_storage.io.files import File, Stat
from actfeed_storage.read.anyzarr.byte_codecs import CHECKSUM_BYTES, strip_crc32c
from actfeed_storage.read.anyzarr.faults import REWRITE, Damage, Unsupported

ABSENT = (2**64 - 1, 2**64 - 1)
MAX_SHARD_CHUNKS = 1 << 24

_ENTRY_BYTES = 16
_PAGE_CHUNKS = 4096
_CACHE_BYTES = 12 << 20
_KEY_BYTES = 768  # What Python spends on a page besides its entries.


@dataclass(frozen=True)
class IndexFormat:
    chunk_shape: tuple[int, ...]
    grid: tuple[int, ...]
    """Chunks in a shard, along each axis."""
    at_start: bool
    entry_type: str
    has_checksum: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any], shard_shape: tuple[int, ...]) -> "IndexFormat":
        """From the settings of Zarr's sharding codec."""
        chunk_shape = tuple(settings["chunk_shape"])
        sizes = list(zip(shard_shape, chunk_shape, strict=True))
        if any(type(inner) is not int or inner < 1 or outer % inner for outer, inner in sizes):
            raise ValueError(f"chunks of {chunk_shape} do not divide shards of {shard_shape}")
        grid = tuple(outer // inner for outer, inner in sizes)
        if math.prod(grid) > MAX_SHARD_CHUNKS:
            raise ValueError(f"a shard has more chunks than the limit of {MAX_SHARD_CHUNKS:,}")
        codecs: Any = [{"name": c} if isinstance(c, str) else c for c in settings["index_codecs"]]
        names = [codec["name"] for codec in codecs]
        location = settings.get("index_location", "end")
        if not names or location not in ("start", "end"):
            raise ValueError(f"a shard index cannot have the codecs {names} at {location!r}")
        if names not in (["bytes"], ["bytes", "crc32c"]):
            raise Unsupported(f"has shard indexes with the codecs {names[:4]}, {REWRITE}")
        big = (codecs[0].get("configuration") or {}).get("endian") == "big"
        return cls(chunk_shape, grid, location == "start", ">u8" if big else "<u8", len(names) > 1)

    @cached_property
    def chunks(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def size(self) -> int:
        return self.chunks * _ENTRY_BYTES + CHECKSUM_BYTES * self.has_checksum

    def offset(self, shard_bytes: int) -> int:
        if shard_bytes < self.size:
            raise Damage("is in a shard that is cut short")
        return 0 if self.at_start else shard_bytes - self.size

    def entries(self, data: Bytes) -> Array:
        return data.view(self.entry_type).reshape(-1, 2)

    def checked(self, data: Bytes) -> Array:
        """A whole index as rows of offset and length."""
        try:
            return self.entries(strip_crc32c(data) if self.has_checksum else data)
        except Damage:
            raise Damage("is in a shard that is cut short or has a damaged index") from None


class ShardIndex:
    """The index of one version of one shard, cached in pages.

    The first use reads and checks all of it. While the first page stays cached, which every use
    renews, other pages are read alone, so an index larger than the cache is still cheap to use.
    """

    def __init__(self, form: IndexFormat, name: str, file: File) -> None:
        self.stat: Stat = file.stat()
        self.bytes_read = 0
        self._form = form
        self._file = file
        self._key = (name, self.stat, form.size, form.at_start, form.entry_type)

    def find(self, slots: Sequence[int]) -> list[tuple[int, int]]:
        """The offset and length of each of these chunks, unchecked."""
        wanted = {slot // _PAGE_CHUNKS for slot in slots} | {0}
        with _lock:
            pages = {page: _pages.get((self._key, page)) for page in wanted}
        whole = None
        if pages[0] is None:
            whole = self._form.checked(self._read(0, self._form.size))
            if whole.nbytes <= _CACHE_BYTES // 8:
                pages = dict.fromkeys(range(-(-len(whole) // _PAGE_CHUNKS)))
        found = {
            page: self._load(page, whole) if entries is None else entries
            for page, entries in pages.items()
        }
        return [tuple(found[slot // _PAGE_CHUNKS][slot % _PAGE_CHUNKS].tolist()) for slot in slots]

    def _load(self, page: int, whole: Array | None) -> Array:
        start = page * _PAGE_CHUNKS
        count = min(_PAGE_CHUNKS, self._form.chunks - start)
        if whole is None:
            entries = self._form.entries(self._read(start * _ENTRY_BYTES, count * _ENTRY_BYTES))
        else:
            entries = whole[start : start + count].copy()
        with _lock:
            _pages[self._key, page] = entries
        return entries

    def _read(self, start: int, size: int) -> Bytes:
        start += self._form.offset(self.stat.size)
        data = np.empty(size, np.uint8)
        if self._file.read_version(self.stat, start, [data]) < size:
            raise Damage("is in a shard that is cut short")
        self.bytes_read += size
        return data


_pages: cachetools.LRUCache[Hashable, Array] = cachetools.LRUCache(
    _CACHE_BYTES, getsizeof=lambda entries: entries.nbytes + _KEY_BYTES
)
_lock = threading.Lock()
