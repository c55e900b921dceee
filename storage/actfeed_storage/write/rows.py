"""What a writer accepts: its options, and the checks on rows before any of them is written."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import ml_dtypes
import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import DTYPES, Array, first_nonfinite_row, float_name, is_float
from actfeed_storage.base.sizes import format_size, parse_size
from actfeed_storage.format.arrays import (
    ArrayInfo,
    Quantization,
    check_chunk_bytes,
    default_shuffle,
    widest,
)
from actfeed_storage.format.manifest import COMPRESSIONS, Manifest, check_array_name
from actfeed_storage.format.spans import (
    KEPT_SPANS,
    default_span_rows,
    held_rows,
    room_rows,
    shard_bytes,
)
from actfeed_storage.kernels.loops import BITS, VALUE_TYPES
from actfeed_storage.write.names import (
    Names,
    as_codes,
    check_codes,
    checked_names,
    is_text,
    with_declared,
)

SHARD_BLOCKS = 2048
_SMALL_SHARD_BLOCKS = 128
_JOB_SHARDS = 64
_KEPT_SHARDS = 40  # Four in a span, so that rounding to shards wastes little of a disk limit.
_NARROW_CHUNK_BYTES = 4 << 10
_QUANTIZED_BOUND = 2.0**126  # So that a distance between two values is finite in float32.


@dataclass(frozen=True)
class WriteOptions:
    """The layout options apply to a new store only."""

    dtype: str | None = None
    """Cast activation arrays to this type."""
    allow_nonfinite: bool = False
    """Admit the source's own NaN and infinity. A cast may never make new ones."""
    compression: str | None = None
    chunk_rows: int | None = None
    shard_rows: int | None = None
    provenance: Mapping[str, Any] = field(default_factory=dict)
    keep: int | None = None
    """The most bytes of activations on disk. With None, a store keeps the limit that it has."""
    names: Names = field(default_factory=dict)
    """All the names of these columns' values, in the order of their codes."""
    quantize: int | None = None
    """Store new activation arrays in this many bits a value."""

    @classmethod
    def of(
        cls,
        dtype: object,
        allow_nonfinite: bool,
        compression: str | None,
        chunk_rows: int | None,
        shard_rows: int | None,
        provenance: Mapping[str, Any] | None,
        keep: int | str | None,
        quantize: int | None = None,
    ) -> Self:
        """From a caller's arguments, in which `dtype` may be torch's, NumPy's or a name."""
        name = None if dtype is None else float_name(dtype)
        limit = None if keep is None else parse_size(keep, option("keep"))
        layout = compression, chunk_rows, shard_rows
        return cls(name, allow_nonfinite, *layout, provenance or {}, limit, quantize=quantize)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", checked_names(self.names))
        if self.dtype is not None:
            float_name(self.dtype)
        if self.quantize is not None and (
            type(self.quantize) is not int or self.quantize not in BITS
        ):
            raise InvalidArgumentError(
                f"{option('quantize')} ({self.quantize!r}) is the bits of a value; give 8, 6 or 4, "
                "or leave it out to store exact values"
            )
        if self.compression not in (None, *COMPRESSIONS):
            raise InvalidArgumentError(
                f"unknown {option('compression')} {self.compression!r}; "
                f"use {listing(COMPRESSIONS)} or none"
            )
        for name, value in (("chunk_rows", self.chunk_rows), ("shard_rows", self.shard_rows)):
            if value is not None and (type(value) is not int or value < 1):
                raise InvalidArgumentError(f"{option(name)} ({value!r}) must be a positive integer")
        try:
            json.dumps(dict(self.provenance), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"provenance must be a dict of values that JSON can hold: {error}"
            ) from error


def common_length(arrays: Mapping[str, Array], first_row: int) -> int:
    """The number of rows in each of `arrays`, or an error if they are not aligned rows."""
    if not arrays:
        raise InvalidArgumentError("there are no arrays to append; give at least one")
    for name, values in arrays.items():
        if values.ndim == 0 or 0 in values.shape[1:]:
            raise InvalidArgumentError(
                f"array {name!r} has shape {list(values.shape)}; put rows on the first axis, "
                "and at least one value in each"
            )
    count, *others = {len(values) for values in arrays.values()}
    if others:
        lengths = ", ".join(f"{name!r} has {len(values):,}" for name, values in arrays.items())
        raise InvalidArgumentError(
            f"the arrays appended at row {first_row:,} differ in length: {lengths}; "
            "give one row of each array for each row of the store"
        )
    return count


def checked_rows(
    arrays: Mapping[str, Array], manifest: Manifest, options: WriteOptions, first_row: int
) -> dict[str, Array]:
    """`arrays` as contiguous rows ready to be written from `first_row` on, or an error."""
    common_length(arrays, first_row)
    if manifest.arrays and arrays.keys() != manifest.arrays.keys():
        raise InvalidArgumentError(
            f"got arrays {listing(map(str, arrays))}, but the store has "
            f"{listing(manifest.arrays)}; append to all of them together"
        )
    checked = {}
    for name, values in arrays.items():
        coded = _coded(check_array_name(name), values, manifest, options, first_row)
        checked[name] = checked_array(name, coded, options, first_row, manifest.arrays.get(name))
    for name, info in manifest.arrays.items():
        values = checked[name]
        if values.shape[1:] != info.row_shape or values.dtype.name != info.dtype:
            raise InvalidArgumentError(
                f"array {name!r} holds {info.dtype} rows of shape {list(info.row_shape)}, but row "
                f"{first_row:,} is {values.dtype.name} of shape {list(values.shape[1:])}; "
                f"reshape or cast it first, or have activations cast with {option('dtype=')}"
            )
    return checked


def _coded(
    name: str, values: Array, manifest: Manifest, options: WriteOptions, first_row: int
) -> Array:
    """`values`, with any text turned into the codes of the column's names."""
    names = options.names.get(name, manifest.names.get(name))
    if names is not None and is_text(values):
        return as_codes(name, values, names, manifest.arrays.get(name), first_row)
    # A job that finds its names has more by now than the manifest that it began with.
    if names is not None and name not in (*manifest.open_names, *options.names):
        check_codes(name, values, names, first_row)
    return values


def new_arrays(arrays: Mapping[str, Array], options: WriteOptions) -> list[ArrayInfo]:
    """The arrays that these checked rows begin, with no layout yet."""
    infos = [ArrayInfo(name, rows.dtype.name, rows.shape[1:], 1) for name, rows in arrays.items()]
    return [
        dataclasses.replace(info, quantization=Quantization(bits, info.dtype, info.row_shape))
        if (bits := options.quantize) and info.is_activation
        else info
        for info in infos
    ]


def with_layout(
    manifest: Manifest, arrays: Mapping[str, Array], options: WriteOptions, total: int | None = None
) -> Manifest:
    """`manifest` with the layout and the default shuffle that suit these first rows.

    A small `total` of rows gets smaller shards, which ranks can share and a rerun can resume from.
    So does a small disk limit, which drops whole shards.
    """
    infos = new_arrays(arrays, options)
    block_rows = options.chunk_rows or default_shuffle(infos)[0]
    fitting = None
    if options.keep and (row_bytes := sum(i.stored.row_bytes for i in infos if i.is_activation)):
        fitting = options.keep // row_bytes
        total = min(total or fitting, fitting // 2)
    blocks = SHARD_BLOCKS
    while total and blocks > _SMALL_SHARD_BLOCKS and blocks * block_rows * _JOB_SHARDS > total:
        blocks //= 2
    shard_rows = block_rows * blocks
    while fitting is not None and shard_rows > (options.chunk_rows or 1):
        if shard_rows * _KEPT_SHARDS <= fitting:
            break
        shard_rows //= 2
    manifest = _with_shards(manifest, infos, options, options.shard_rows or shard_rows)
    manifest = with_declared(manifest, options.names)
    return with_keep(dataclasses.replace(manifest, span_rows=default_span_rows(manifest)), options)


def with_keep(manifest: Manifest, options: WriteOptions) -> Manifest:
    """`manifest` under the disk limit of `options`. A store with no rows gets spans to suit it."""
    if not options.keep or options.keep == manifest.keep:
        return manifest
    if not shard_bytes(manifest):
        raise InvalidArgumentError(
            f"{option('keep')} bounds floating-point arrays with two axes or more, and the store "
            f"has only {listing(manifest.arrays)}; leave it out"
        )
    span_rows, shard_rows = default_span_rows(manifest), manifest.shard_rows
    manifest = dataclasses.replace(manifest, keep=options.keep)
    room = room_rows(manifest)
    if not manifest.commits:
        span_rows = min(span_rows, max(1, room // shard_rows // KEPT_SPANS) * shard_rows)
    if room < (rows := max(KEPT_SPANS * span_rows, held_rows(manifest, manifest.head.rows))):
        least = (-(-rows // shard_rows) + 1) * shard_bytes(manifest)
        raise InvalidArgumentError(
            f"{option('keep')} ({format_size(options.keep)}) must hold the rows that the store has "
            f"on disk, and {KEPT_SPANS} spans of {span_rows:,} rows; give at least {least:,} bytes"
            + ("" if manifest.commits else f", or lower {option('shard_rows')}")
        )
    return dataclasses.replace(manifest, span_rows=span_rows)


def _with_shards(
    manifest: Manifest, infos: list[ArrayInfo], options: WriteOptions, shard_rows: int
) -> Manifest:
    block_rows, window_rows = default_shuffle(infos)
    # A block is one chunk of the widest array, so that a shuffle reads no byte twice.
    block_rows = options.chunk_rows or min(block_rows, shard_rows)
    if shard_rows % block_rows or shard_rows // block_rows > 1 << 16:
        raise InvalidArgumentError(
            f"{option('shard_rows')} ({shard_rows:,}) must be 1 to 65,536 times "
            f"{option('chunk_rows')} ({block_rows:,})"
        )
    manifest = dataclasses.replace(
        manifest,
        shard_rows=shard_rows,
        block_rows=block_rows,
        window_rows=window_rows,
        compression=options.compression,
    )
    laid_out = {}
    for info in infos:
        if options.chunk_rows and info.stored.row_bytes >= widest(infos).stored.row_bytes:
            laid_out[info.name] = dataclasses.replace(info, chunk_rows=block_rows)
        else:
            laid_out[info.name] = chunked(manifest, info)
        check_chunk_bytes(info.name, laid_out[info.name].chunk_bytes)
    return dataclasses.replace(manifest, arrays=laid_out)


def chunked(manifest: Manifest, info: ArrayInfo) -> ArrayInfo:
    """`info` with its chunk size in this store.

    A narrow column gets chunks of about 4 KiB. Smaller ones would be no quicker to read, and larger
    ones would waste bytes, since a shuffle reads one chunk for each block.
    """
    rows, row_bytes = manifest.block_rows, info.stored.row_bytes
    while rows * row_bytes < _NARROW_CHUNK_BYTES and manifest.shard_rows % (2 * rows) == 0:
        rows *= 2
    return dataclasses.replace(info, chunk_rows=rows)


def checked_array(
    name: str, values: Array, options: WriteOptions, first_row: int, info: ArrayInfo | None = None
) -> Array:
    """`values` as contiguous rows of the array's type, or an error. A new array has no `info`."""
    source = values.dtype.name
    if is_text(values):
        raise InvalidArgumentError(
            f"array {name!r} is text, which only a column with named values takes, and only from "
            f"a writer with no group and no Pieces; give integer codes, and {option('names=')}"
        )
    if name in options.names:
        check_codes(name, values, options.names[name], first_row)
    if source not in DTYPES:
        raise InvalidArgumentError(
            f"array {name!r} has type {values.dtype}; use one of {', '.join(DTYPES)}"
        )
    target = options.dtype if options.dtype and values.ndim > 1 and is_float(source) else source
    with np.errstate(over="ignore", invalid="ignore"):
        # Not every pair of small float types has a cast, but float32 holds them all exactly.
        wide = values.astype(np.float32) if source != target and values.itemsize < 4 else values
        rows = np.ascontiguousarray(wide, DTYPES[target])
    cast = source != target
    if (info.quantization if info else options.quantize) and rows.ndim > 1 and is_float(target):
        _check_quantizable(name, wide if cast else None, rows, first_row)
    elif (cast or not options.allow_nonfinite) and (row := first_nonfinite_row(rows)) is not None:
        if cast:
            _refuse_overflow(name, wide, rows, first_row)
        if not options.allow_nonfinite:
            raise InvalidArgumentError(
                f"array {name!r}, row {first_row + row:,} holds NaN or infinity; "
                f"drop the row, or pass {option('allow_nonfinite=True')}"
            )
    return rows


def _check_quantizable(name: str, uncast: Array | None, rows: Array, first_row: int) -> None:
    if rows.dtype.name not in VALUE_TYPES:
        raise InvalidArgumentError(
            f"array {name!r} is {rows.dtype.name}, which is too narrow to quantise; leave out "
            f"{option('quantize')}, or give a {option('dtype')} of 16 bits or more"
        )
    if (row := first_nonfinite_row(rows, _QUANTIZED_BOUND)) is not None:
        if uncast is not None:
            _refuse_overflow(name, uncast, rows, first_row)
        finite = first_nonfinite_row(rows[row : row + 1]) is None
        fault = f"a value beyond {_QUANTIZED_BOUND:.1e}" if finite else "NaN or infinity"
        raise InvalidArgumentError(
            f"array {name!r}, row {first_row + row:,} holds {fault}, which a quantised array "
            f"cannot store; drop the row, or write a store without {option('quantize')}"
        )


def _refuse_overflow(name: str, values: Array, cast: Array, first_row: int) -> None:
    """Every NaN and infinity in `cast` must be the same one in `values`."""
    with np.errstate(invalid="ignore"):  # A signalling NaN sets the flag.
        odd = ~np.isfinite(cast)
        before, after = values[odd].astype(np.float64), cast[odd].astype(np.float64)
        changed = (before != after) & ~np.isnan(before)
    if changed.any():
        first = changed.argmax()
        row = np.flatnonzero(odd)[first] // cast[0].size
        limit = float(ml_dtypes.finfo(cast.dtype).max)  # type: ignore[no-untyped-call]
        raise InvalidArgumentError(
            f"array {name!r}, row {first_row + row:,} overflows {cast.dtype.name}: "
            f"{before[first]:g} would become {after[first]:g}, since that type ends at "
            f"{limit:g}; give a wider {option('dtype')} or none, "
            "or scale the values down"
        )
