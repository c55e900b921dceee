"""Turns a chunk's stored bytes into its values.

Only the codecs named in this package are ever built. Others, such as numcodecs' `pickle` or a
plug-in, could run code that a store chooses.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numcodecs
import numpy as np

from actfeed_storage.base.dtypes import Array, Bytes
from actfeed_storage.read.anyzarr.byte_codecs import (
    BYTE_CODECS,
    CHECKSUM_BYTES,
    CHECKSUMS,
    COMPRESSORS,
    TOO_LARGE,
    Decode,
    byte_decoder,
    flat_bytes,
    is_trailing_crc32c,
)
from actfeed_storage.read.anyzarr.faults import Damage, Unsupported
from actfeed_storage.read.anyzarr.shard_index import ABSENT, IndexFormat

Shape = tuple[int, ...]
Codec = tuple[str, Mapping[str, Any]]
SHARDING = "sharding_indexed"

_FILTERS = frozenset({"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize"})
_SERIALIZERS = frozenset({"pcodec", "zfpy"})
_LEFT_TO_ZARR = _FILTERS | _SERIALIZERS | {"cast_value", "scale_offset"}
_ALLOWED = BYTE_CODECS | _LEFT_TO_ZARR | {"bytes", "transpose", SHARDING}
_MAX_CODECS = 16
_WIDEST_ELEMENT = 8


class _Step(NamedTuple):
    decode: Decode
    limit: int
    """The most that it may put out."""
    exact: bool
    """Whether it must put out just that, in new memory."""


@dataclass(frozen=True)
class Pipeline:
    """Decodes chunks of one shape."""

    steps: Sequence[_Step]
    """Bytes to bytes, in decoding order."""
    arrange: Callable[[Bytes], Array]
    stored_limit: int
    """No honest chunk is stored in more bytes."""
    plain: bool
    """Whether `steps` end in the values themselves, in C order and this machine's byte order."""
    scratch_bytes: int
    """What decoding takes besides its input."""
    only_checks: bool
    """Whether its one step is to check a crc32c that follows the bytes."""

    @property
    def raw(self) -> bool:
        return self.plain and not self.steps

    def decode(self, data: Bytes, out: Bytes | None = None) -> Array:
        """The chunk's values, in any memory layout. A `plain` pipeline puts them in `out`."""
        try:
            for step in self.steps:
                into = out if step is self.steps[-1] else None
                if into is None and step.exact:
                    into = np.empty(step.limit, np.uint8)
                data = step.decode(data, step.limit, into)
                if len(data) > step.limit:
                    raise Damage(TOO_LARGE)
            values = self.arrange(data)
        except (Damage, MemoryError):
            raise
        except Exception as error:  # Each codec has exceptions of its own.
            raise Damage(f"cannot be decoded ({type(error).__name__}: {error})") from error
        if out is not None and data is not out:
            out[:] = data
        return values


def named_codecs(entries: Any) -> list[Codec]:
    """Zarr v3 codecs as names and settings, refusing any that is not known to be safe."""
    entries = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
    codecs: list[Codec] = [
        (entry["name"].removeprefix("numcodecs."), dict(entry.get("configuration") or {}))
        for entry in entries
    ]
    _check(codecs, _ALLOWED)
    return codecs


def v3_pipeline(entries: Any, shape: Shape, dtype: np.dtype[Any], fill: Any) -> Pipeline:
    codecs = named_codecs(entries)
    split = sum(name not in BYTE_CODECS for name, _ in codecs)
    *transforms, (serializer, settings) = codecs[:split]
    if any(name not in BYTE_CODECS for name, _ in codecs[split:]):
        raise ValueError("the codecs are out of order")
    byte_codecs = [
        (name, {"elementsize": dtype.itemsize, **options} if name == "shuffle" else options)
        for name, options in codecs[split:]
    ]
    size = math.prod(shape) * dtype.itemsize
    if any(name in _LEFT_TO_ZARR for name, _ in codecs):
        if serializer == SHARDING:
            raise Unsupported("filters whole shards; put the filters inside the shards")
        # Imported here so that serving actfeed's compressed stores never loads zarr-python.
        from actfeed_storage.read.anyzarr.zarr_codecs import zarr_decoder

        arrange = zarr_decoder(entries[:split], shape, dtype)
        limit = _slack(math.prod(shape) * _WIDEST_ELEMENT)
        return _pipeline(byte_codecs, arrange, limit, work=2 * limit)

    axes = list(range(len(shape)))
    for name, options in transforms:
        if name != "transpose" or sorted(options["order"]) != sorted(axes):
            raise ValueError(f"{name} cannot come where it does, or has bad settings")
        axes = [axes[axis] for axis in options["order"]]
    stored_shape = tuple(shape[axis] for axis in axes)
    back = tuple(np.argsort(axes).tolist())
    if serializer == SHARDING:
        index = IndexFormat.of(settings, stored_shape)
        inner = v3_pipeline(settings["codecs"], index.chunk_shape, dtype, fill)
        unshard = functools.partial(_unshard, index, inner, stored_shape, dtype, fill)
        limit = index.size + index.chunks * inner.stored_limit
        work = size + inner.scratch_bytes
        return _pipeline(byte_codecs, lambda data: unshard(data).transpose(back), limit, work=work)
    if serializer != "bytes":
        raise ValueError("no codec turns the values into bytes")
    stored = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
    arrange = functools.partial(_arrange, size, stored, stored_shape, back)
    return _pipeline(byte_codecs, arrange, size, plain=stored.isnative and axes == sorted(axes))


def v2_pipeline(entries: Any, shape: Shape, dtype: np.dtype[Any], order: str) -> Pipeline:
    """`entries` are the filters and then the compressor. `dtype` has the stored byte order."""
    codecs: list[Codec] = [(entry["id"], entry) for entry in entries]
    _check(codecs, BYTE_CODECS | _FILTERS | _SERIALIZERS)
    axes = tuple(range(len(shape)))[:: -1 if order == "F" else 1]
    size = math.prod(shape) * dtype.itemsize
    arrange = functools.partial(_arrange, size, dtype, tuple(shape[a] for a in axes), axes)
    return _pipeline(codecs, arrange, size, plain=dtype.isnative and axes[0] == 0)


def _check(codecs: Sequence[Codec], allowed: frozenset[str]) -> None:
    if len(codecs) > _MAX_CODECS:
        raise Unsupported(f"has {len(codecs):,} codecs, over the limit of {_MAX_CODECS}")
    for name, settings in codecs:
        if name not in allowed or settings.get("id", name) != name:
            raise Unsupported(
                f"uses the codec {settings.get('id', name)!r}, which actfeed never runs because "
                "it is unknown or could load code; write the array with another, such as zstd"
            )
        if name in _SERIALIZERS and name not in numcodecs.registry.codec_registry:
            raise Unsupported(f"uses the codec {name!r}; install it with `pip install {name}`")
        if name in _FILTERS:
            for key in ("dtype", "astype", "encode_dtype", "decode_dtype"):
                kind = np.dtype(settings.get(key) or "u1")
                if kind.kind not in "biuf" or kind.itemsize > _WIDEST_ELEMENT:
                    raise Unsupported(f"has a {name} filter on {kind}, which is not a number type")


def _pipeline(
    codecs: Sequence[Codec],
    arrange: Callable[[Bytes], Array],
    size: int,
    *,
    plain: bool = False,
    work: int = 0,
) -> Pipeline:
    """`arrange` takes just `size` bytes, or at most that if it needs `work` bytes of its own."""
    steps, exact = [], not work
    for name, settings in codecs:
        if name in BYTE_CODECS:
            decode = byte_decoder(name, settings)
        else:
            decode = functools.partial(_unfilter, numcodecs.get_codec(dict(settings)))
            plain = False
        steps.append(_Step(decode, size, exact and name in COMPRESSORS))
        if name in CHECKSUMS:
            size += CHECKSUM_BYTES
            continue
        # These decode into one buffer. The others may hold their output twice as they build it.
        work += size if name in ("zstd", "blosc", "lz4", "shuffle") and exact else 2 * size
        if name != "shuffle":
            size, exact = _encoded_size(name, settings, size), False
    only_checks = len(codecs) == 1 and is_trailing_crc32c(*codecs[0])
    return Pipeline(steps[::-1], arrange, size, plain, work, only_checks)


def _slack(size: int) -> int:
    """The most that an encoder makes of `size` bytes that do not compress."""
    return size + size // 8 + 1024


def _encoded_size(name: str, settings: Mapping[str, Any], size: int) -> int:
    decoded = settings.get("decode_dtype") or settings.get("dtype")
    encoded = settings.get("encode_dtype") or settings.get("astype")
    if decoded and encoded:
        size = size // np.dtype(decoded).itemsize * np.dtype(encoded).itemsize
    return size + size // 2 + 1024 if name == "base64" else _slack(size)


def _unfilter(codec: Any, data: Bytes, _limit: int, _out: Bytes | None) -> Bytes:
    if codec.codec_id == "bitround":  # Rounding happened on the way in.
        return data
    return flat_bytes(codec.decode(data.tobytes() if codec.codec_id in _SERIALIZERS else data))


def _arrange(size: int, dtype: np.dtype[Any], shape: Shape, axes: Shape, data: Bytes) -> Array:
    if len(data) != size:
        raise Damage(f"holds {len(data):,} bytes, not {size:,}")
    return data.view(dtype).reshape(shape).transpose(axes)


def _unshard(
    index: IndexFormat, inner: Pipeline, shape: Shape, dtype: np.dtype[Any], fill: Any, data: Bytes
) -> Array:
    """Decodes a shard that has to be read whole: one inside another, or a compressed one."""
    start = index.offset(len(data))
    entries = index.checked(data[start : start + index.size])
    values = np.full(shape, fill, dtype)
    for place, (offset, length) in zip(np.ndindex(*index.grid), entries.tolist(), strict=True):
        if (offset, length) != ABSENT:
            if offset + length > len(data):
                raise Damage("lies outside its shard")
            sizes = zip(place, index.chunk_shape, strict=True)
            region = tuple(slice(at * size, (at + 1) * size) for at, size in sizes)
            values[region] = inner.decode(data[offset : offset + length])
    return values
