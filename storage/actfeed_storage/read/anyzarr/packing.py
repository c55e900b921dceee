"""Decodes values that xarray has packed: scaled, offset, masked or made signed.

The attributes are those of the CF conventions, which xarray applies whenever it reads.
"""

import base64
import dataclasses
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from actfeed_storage.base.dtypes import DTYPES, Array, Bytes, is_float
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.read.anyzarr.faults import Unsupported
from actfeed_storage.read.chunks import ChunkReader, ConvertingReader

_XARRAY_V2 = "_ARRAY_DIMENSIONS"
DECODED_KEYS = (
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "_Unsigned",
    _XARRAY_V2,
)

_WORK_BYTES = 12  # For each value: a float64, and the masks.


@dataclass(frozen=True)
class Packing:
    """A value is its stored bits read as `read_as`, times `scale`, plus `offset`."""

    read_as: str
    scale: float
    offset: float
    missing: tuple[float, ...]
    """The stored values that mean NaN."""

    @property
    def scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def dtype(self) -> str:
        if not self.scaled:
            return self.read_as
        # float32 tells 16-bit steps apart, unless they are tiny beside the offset.
        narrow = not is_float(self.read_as) and DTYPES[self.read_as].itemsize <= 2
        step = abs(self.scale)
        fits = 1e-30 < step < 1e30 and abs(self.offset) <= step * 2**17
        return "float32" if narrow and fits else "float64"

    def describe(self, stored: ArrayInfo) -> ArrayInfo:
        return dataclasses.replace(stored, dtype=self.dtype)

    def reader(self, stored: ChunkReader) -> ChunkReader:
        info = stored.info
        work_bytes = info.chunk_rows * math.prod(info.row_shape) * _WORK_BYTES
        return ConvertingReader(stored, self.describe(info), self._unpack, work_bytes)

    def _unpack(self, stored: Array, chunk: Bytes) -> None:
        values = stored.view(DTYPES[self.read_as])
        out = chunk.view(DTYPES[self.dtype]).reshape(stored.shape)
        with np.errstate(all="ignore"):  # The rows past the array's end hold any bits.
            out[:] = values.astype(np.float64) * self.scale + self.offset if self.scaled else values
            for mark in self.missing:
                out[(stored == mark) | (values == mark)] = np.nan


def parse_packing(document: Mapping[str, Any], dtype: str) -> tuple[Packing | None, str | None]:
    """How an array's values differ from those stored, and a warning of what cannot be decoded."""
    attributes = document.get("attributes")
    if not isinstance(attributes, dict):
        return None, None
    scale, offset = _factor(attributes, "scale_factor", 1), _factor(attributes, "add_offset", 0)
    read_as = dtype
    if "int" in dtype and (unsigned := str(attributes.get("_Unsigned")).lower()) in (
        "true",
        "false",
    ):
        read_as = "u" * (unsigned == "true") + dtype.removeprefix("u")
    plain = Packing(read_as, scale, offset, ())
    marks = [
        attributes.get("_FillValue"),
        *np.ravel(np.array(attributes.get("missing_value"), "O")),
    ]
    # In Zarr v2 xarray keeps its mask as the fill value. Other writers leave that at 0, meaning 0.
    is_xarrays = document["zarr_format"] == 2 and _XARRAY_V2 in attributes
    if is_xarrays and (document.get("fill_value") or plain.scaled):
        marks.append(document.get("fill_value"))
    numbers = {_mark(mark) for mark in marks if mark is not None}
    missing = tuple(sorted(number for number in numbers if not math.isnan(number)))
    caveat = None
    if missing and not is_float(plain.dtype):
        caveat = (
            f"marks missing values with {', '.join(map(str, missing))}, which is served as it is "
            "since integers have no NaN; leave such rows out with a filter"
        )
        missing = ()
    changes = plain.scaled or missing or read_as != dtype
    return dataclasses.replace(plain, missing=missing) if changes else None, caveat


def _factor(attributes: Mapping[str, Any], name: str, default: float) -> float:
    given = attributes.get(name)
    value = given[0] if isinstance(given, list) and len(given) == 1 else given
    if value is None:
        return float(default)
    if type(value) not in (int, float) or not math.isfinite(value):
        raise Unsupported(
            f"has a {name} ({str(given)[:80]}) that is not one finite number, so its values "
            "cannot be decoded; write the decoded values, or rename that attribute"
        )
    return float(value)


def _mark(given: Any) -> float:
    """JSON has no NaN, so a float may be text: its name, or in Zarr v3 its bytes in base64."""
    try:
        if isinstance(given, str) and given.endswith("="):
            return float(struct.unpack("<d", base64.b64decode(given))[0])
        return given if isinstance(given, int) else float(given)
    except (TypeError, ValueError, struct.error):
        raise Unsupported(
            f"marks missing values with {str(given)[:80]!r}, which is not a number; "
            "correct its _FillValue or missing_value"
        ) from None
