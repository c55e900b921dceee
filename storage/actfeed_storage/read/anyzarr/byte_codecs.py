"""Compressors and checksums, run so that no input can make them outgrow a known size.

Left alone, a decompressor allocates whatever its input claims, and some of them return short
output without complaint. So every size is checked here, before the library sees the bytes.
"""

import bz2
import functools
import lzma
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.read.anyzarr.faults import Damage

Decode = Callable[[Bytes, int, Bytes | None], Bytes]
"""Takes the data, the most it may decode to, and a buffer if it must decode to just that."""

CHECKSUMS = frozenset({"crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3"})
CHECKSUM_BYTES = 4
COMPRESSORS = frozenset({"zstd", "blosc", "lz4", "gzip", "zlib", "bz2", "lzma"})
BYTE_CODECS = CHECKSUMS | COMPRESSORS | {"shuffle", "base64"}

_BLOSC_HEADER = struct.Struct("<4xIII")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_BLOCK_BYTES = 128 << 10
_LZMA_MEMORY = 128 << 20  # Twice what the highest preset needs.
TOO_LARGE = "decodes to more bytes than a chunk has"
_CUT_SHORT = "is cut short"
_BAD_CHECKSUM = "fails its checksum"


def byte_decoder(name: str, settings: Mapping[str, Any]) -> Decode:
    """The decoder for one of `BYTE_CODECS`."""
    if is_trailing_crc32c(name, settings):
        return lambda data, _limit, _out: strip_crc32c(data)
    if name in _SIZED:
        return _SIZED[name]
    if name in COMPRESSORS:
        return functools.partial(_streamed, _stream_opener(name, settings))
    return functools.partial(_plain, name, numcodecs.get_codec({**settings, "id": name}))


def is_trailing_crc32c(name: str, settings: Mapping[str, Any]) -> bool:
    return name == "crc32c" and settings.get("location") in (None, "end")


def flat_bytes(data: Any) -> Bytes:
    """Whatever a codec returned, as bytes in memory order."""
    if isinstance(data, np.ndarray):
        return data.reshape(-1, order="A").view(np.uint8)
    return np.frombuffer(data, np.uint8)


def strip_crc32c(data: Bytes) -> Bytes:
    body = data[:-CHECKSUM_BYTES]
    if google_crc32c.value(body).to_bytes(4, "little") != data[-CHECKSUM_BYTES:].tobytes():
        raise Damage(_BAD_CHECKSUM)
    return body


def _plain(name: str, codec: Any, data: Bytes, _limit: int, _out: Bytes | None) -> Bytes:
    """A codec whose output is no larger than its input."""
    if name not in CHECKSUMS:
        return flat_bytes(codec.decode(data))
    if len(data) <= CHECKSUM_BYTES:
        raise Damage(_CUT_SHORT)
    try:
        return flat_bytes(codec.decode(data))
    except RuntimeError:
        raise Damage(_BAD_CHECKSUM) from None


def _decode_sized(codec: Any, data: Bytes, size: int, limit: int, out: Bytes | None) -> Bytes:
    if size > limit:
        raise Damage(TOO_LARGE)
    if not size:
        raise Damage("is empty")
    if out is None or len(out) != size:
        out = np.empty(size, np.uint8)
    codec.decode(data, out)
    return out


def _blosc(data: Bytes, limit: int, out: Bytes | None) -> Bytes:
    if len(data) < _BLOSC_HEADER.size:
        raise Damage(_CUT_SHORT)
    size, block, stored = _BLOSC_HEADER.unpack_from(data.data)
    if stored > len(data):  # The library trusts this field, and would read past the buffer.
        raise Damage(_CUT_SHORT)
    if block > max(limit, 1 << 20):  # It allocates a few blocks.
        raise Damage(TOO_LARGE)
    return _decode_sized(_BLOSC, data, size, limit, out)


def _lz4(data: Bytes, limit: int, out: Bytes | None) -> Bytes:
    return _decode_sized(_LZ4, data, int.from_bytes(data[:4].tobytes(), "little"), limit, out)


def _zstd(data: Bytes, limit: int, out: Bytes | None) -> Bytes:
    size, declared = _zstd_size(data.data)
    if declared:
        return _decode_sized(_ZSTD, data, size, limit, out)
    if out is not None:  # With no size in the frame, the library insists on filling the buffer.
        return _decode_sized(_ZSTD, data, len(out), limit, out)
    if size > 2 * limit + 8 * _ZSTD_BLOCK_BYTES:
        raise Damage(TOO_LARGE)
    return flat_bytes(_ZSTD.decode(data))


def _zstd_size(data: memoryview) -> tuple[int, bool]:
    """The most that these frames decode to, and whether they all declare their size."""
    at, total, declared = 0, 0, True
    while at < len(data):
        if data[at : at + 4] != _ZSTD_MAGIC or at + 5 > len(data):
            raise Damage("is not zstd data")
        flags = data[at + 4]
        single_segment = flags >> 5 & 1
        at += 5 + (1 - single_segment) + (0, 1, 2, 4)[flags & 3]
        width = (single_segment, 2, 4, 8)[flags >> 6]
        size = int.from_bytes(data[at : at + width], "little") + (256 if width == 2 else 0)
        at += width
        last = blocks = 0
        while not last:
            header = int.from_bytes(data[at : at + 3], "little")
            last, repeats_a_byte = header & 1, header >> 1 & 3 == 1
            at += 3 + (1 if repeats_a_byte else header >> 3)
            blocks += 1
            if at > len(data):
                raise Damage(_CUT_SHORT)
        at += CHECKSUM_BYTES if flags & 4 else 0
        total += size if width else blocks * _ZSTD_BLOCK_BYTES
        declared = declared and width > 0
    return total, declared


def _stream_opener(name: str, settings: Mapping[str, Any]) -> Callable[[], Any]:
    if name == "bz2":
        return bz2.BZ2Decompressor
    if name != "lzma":
        return functools.partial(zlib.decompressobj, zlib.MAX_WBITS + (16 if name == "gzip" else 0))
    if settings.get("format") != lzma.FORMAT_RAW:
        return functools.partial(lzma.LZMADecompressor, memlimit=_LZMA_MEMORY)
    if any(step.get("dict_size", 0) > _LZMA_MEMORY for step in settings["filters"]):
        raise ValueError("the lzma dictionary is too large")
    return functools.partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=settings["filters"])


def _streamed(opener: Callable[[], Any], data: Bytes, limit: int, _out: Bytes | None) -> Bytes:
    """Decodes streams laid end to end, as parallel compressors write them."""
    outputs: list[bytes] = []
    rest: Any = data.data
    while len(rest):
        stream = opener()
        outputs.append(stream.decompress(rest, limit + 1))
        limit -= len(outputs[-1])
        if limit < 0:
            raise Damage(TOO_LARGE)
        if not stream.eof or not outputs[-1]:
            raise Damage(_CUT_SHORT)
        rest = stream.unused_data.lstrip(b"\0")
    return flat_bytes(b"".join(outputs))


# Their settings matter only when encoding.
_BLOSC, _LZ4, _ZSTD = numcodecs.Blosc(), numcodecs.LZ4(), numcodecs.Zstd()
_SIZED: dict[str, Decode] = {"blosc": _blosc, "lz4": _lz4, "zstd": _zstd}
