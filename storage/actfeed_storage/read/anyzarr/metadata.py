"""Turns an array's metadata into a `StoredArray`.

zarr-python parses the type, the fill value, the grid and the chunk keys. It is not shown the
codecs, since it would import and build whichever ones the metadata names.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, bits_name
from actfeed_storage.format.manifest import ATTRIBUTE, QUANTIZATION
from actfeed_storage.read.anyzarr.faults import REWRITE, Unsupported
from actfeed_storage.read.anyzarr.nodes import Document, damaged, unknown_fields
from actfeed_storage.read.anyzarr.pipeline import Shape, v2_pipeline
from actfeed_storage.read.anyzarr.stored import StoredArray, v3_chunking
from actfeed_storage.read.anyzarr.zarr_codecs import parse_metadata

_MAX_AXES = 16
_MAX_ELEMENTS = 1 << 56
_V3_FIELDS = (
    "zarr_format",
    "node_type",
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "attributes",
    "storage_transformers",
    "dimension_names",
)
_RAW_BYTES = re.compile(r"[<>|](?:V[12]|f1)|r8|r16|raw_bytes")


def parse_array(path: str, document: Document) -> StoredArray:
    """The array at `path`. To be called within `reporting`."""
    version = document["zarr_format"]
    if type(version) is int and version not in (2, 3):
        raise Unsupported(f"is in Zarr format {version}, {REWRITE}")
    return (_parse_v2 if version == 2 else _parse_v3)(document, f"{path}/" if path else "")


@contextmanager
def reporting(name: str, where: str) -> Iterator[None]:
    """Tell metadata that is not supported from that which is damaged. `where` is its location."""
    try:
        yield
    except Unsupported as reason:
        raise InvalidArgumentError(f"array {name!r} {reason}") from None
    except Exception as error:  # zarr-python and the codecs raise many kinds.
        raise damaged(where, error) from None


def _parse_v2(document: Document, prefix: str) -> StoredArray:
    shape, chunk_shape = _shapes(document["shape"], document["chunks"])
    given = document["dtype"]
    dtype = given
    if isinstance(given, str) and given[:1] in "<>|" and not _RAW_BYTES.fullmatch(given):
        dtype = "object" if given[1:2] not in "biuf" else np.dtype(given).name
    dtype, fill = _type_and_fill(dtype, given, document.get("fill_value"))
    stored = np.dtype(bits_name(dtype)).newbyteorder(">" if given[0] == ">" else "<")
    codecs = [*(document.get("filters") or ()), *filter(None, [document.get("compressor")])]
    pipeline = v2_pipeline(codecs, chunk_shape, stored, document["order"])
    bare = {"dtype": stored.str, "fill_value": fill, "filters": None, "compressor": None}
    bare["attributes"] = {}
    parsed = parse_metadata({**document, **bare})
    fill = 0 if parsed.fill_value is None else parsed.fill_value
    return StoredArray(shape, dtype, fill, chunk_shape, pipeline, None, _keys(parsed, prefix))


def _parse_v3(document: Document, prefix: str) -> StoredArray:
    if fields := unknown_fields(document, _V3_FIELDS):
        raise Unsupported(f"needs the Zarr extension {fields[0][:80]!r}, {REWRITE}")
    for transformer in document.get("storage_transformers") or ():
        raise Unsupported(f"has the storage transformer {_name(transformer)!r}, {REWRITE}")
    grid = document["chunk_grid"]
    if _name(grid) != "regular":
        raise Unsupported(f"has the chunk grid {_name(grid)!r}, {REWRITE}")
    shape, file_shape = _shapes(document["shape"], grid["configuration"]["chunk_shape"])
    given = _name(document["data_type"])
    dtype, fill = _type_and_fill(given, given, document["fill_value"])
    bits = np.dtype(bits_name(dtype))
    encoding = document["chunk_key_encoding"]
    encoding = {"name": encoding} if isinstance(encoding, str) else encoding
    if encoding["name"] not in ("default", "v2"):
        raise Unsupported(f"has the chunk key encoding {_name(encoding)!r}, {REWRITE}")
    bare = {
        "data_type": bits.name,
        "fill_value": fill,
        "chunk_key_encoding": encoding,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }
    parsed = parse_metadata({k: v for k, v in document.items() if k in _V3_FIELDS} | bare)
    chunking = v3_chunking(document["codecs"], file_shape, bits, parsed.fill_value)
    # One array of a store that actfeed wrote, opened alone, names its real type.
    note = (document.get("attributes") or {}).get(ATTRIBUTE)
    if isinstance(note, dict) and QUANTIZATION in note:
        raise Unsupported("is quantised, and is read only as part of its store; open that")
    real = note.get("dtype") if isinstance(note, dict) else None
    if isinstance(real, str) and real in DTYPES and bits_name(real) == dtype:
        dtype = real
    return StoredArray(shape, dtype, parsed.fill_value, *chunking, _keys(parsed, prefix))


def _name(extension: Any) -> str:
    """Zarr v3 gives an extension as its name, or as an object that has one."""
    return str(extension if isinstance(extension, str) else extension["name"])[:80]


def _shapes(shape: Any, chunk_shape: Any) -> tuple[Shape, Shape]:
    if len(shape) != len(chunk_shape) or len(shape) > _MAX_AXES:
        raise ValueError("the shape and the chunk shape differ in length, or are too long")
    if not all(type(size) is int and size >= 0 for size in (*shape, *chunk_shape)):
        raise ValueError("a size is not a whole number")
    if not shape or 0 in shape[1:]:
        raise Unsupported(f"has shape {list(shape)}, so it has no rows of values to serve")
    if not 0 < math.prod(chunk_shape) < _MAX_ELEMENTS:
        raise ValueError("the chunk shape is empty or impossibly large")
    if max(1, shape[0]) * math.prod(shape[1:]) >= _MAX_ELEMENTS:
        raise ValueError("the shape is impossibly large")
    return tuple(shape), tuple(chunk_shape)


def _type_and_fill(dtype: Any, given: Any, fill: Any) -> tuple[str, Any]:
    """A name in `DTYPES`, and the fill value as JSON for the type that carries it."""
    if isinstance(given, str) and _RAW_BYTES.fullmatch(given):
        raise Unsupported(
            f"has the type {given!r}: raw bytes, as some writers record bfloat16 and float8. If "
            'that is what they are, set its "data_type" ("dtype" in Zarr v2) to "bfloat16", '
            '"float8_e4m3fn" or "float8_e5m2" and its "fill_value" to 0, in any consolidated '
            "metadata too. Keep a copy of those files, since zarr-python does not know these names"
        )
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise Unsupported(
            f"has the type {str(given)[:80]!r}, which actfeed does not support; "
            f"write it again as one of {', '.join(DTYPES)}"
        )
    if bits_name(dtype) == dtype or fill is None:
        return dtype, fill
    if isinstance(fill, str) and fill.startswith("0x"):
        return dtype, int(fill, 16)
    return dtype, np.array(float(fill), DTYPES[dtype]).view(bits_name(dtype)).item()


def _keys(parsed: Any, prefix: str) -> Callable[[Shape], str]:
    return lambda place: prefix + parsed.encode_chunk_key(place)
