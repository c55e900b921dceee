"""Quantised rows: `value = centre + scale * code`, with one scale for each group of 32 values.

A row is one group after another, and the last may be short. A group is its scale, a bfloat16, and
then its codes: signed integers of `bits` bits, low bits first, filled up to a whole byte.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import DTYPES, Array, Bytes, as_bytes

BITS = (8, 6, 4)
VALUE_TYPES = ("float16", "bfloat16", "float32", "float64")
GROUP = 32
SCALE_BYTES = 2
LEAST = np.float32(2.0**-100)
"""The least scale. If no centre but 0 is smaller either, no sum is a subnormal number, so the bits
are the same on a processor that is set to flush those."""

_HALF_OVERFLOW = 65520  # The least number that float16 rounds to infinity.
_PIECE_VALUES = 32 << 10  # So that the temporaries stay in the processor's cache.


class Coding(NamedTuple):
    """How one array's rows are quantised. `centre` is contiguous, and has the shape of a row."""

    bits: int
    dtype: str
    centre: NDArray[np.float32]


def stored_bytes(values: int, bits: int) -> int:
    """The size of a quantised row of so many values."""
    return SCALE_BYTES * -(-values // GROUP) + -(-values * bits // 8)


def quantize(coding: Coding, rows: Bytes, out: Bytes, /) -> None:
    """Write the quantised form of `rows`, whose values must be less than 2**126 in size."""
    if (rows.shape[1], out.shape[1]) != widths(coding) or len(rows) != len(out):
        raise ValueError("the rows and their coding differ in shape")
    bits, centre = coding.bits, _grouped(coding.centre.reshape(1, -1), GROUP)
    for piece in pieces(coding, len(rows)):
        values = np.ascontiguousarray(rows[piece]).view(DTYPES[coding.dtype])
        gaps = _grouped(values.astype(np.float32), GROUP) - centre
        exact = np.abs(gaps).max(axis=2, keepdims=True) / np.float32(2 ** (bits - 1) - 1)
        # Rounding the scale up clips no code. With 8 significant bits, its products are exact.
        halves = (np.maximum(exact, LEAST).view(np.uint32) + 0xFFFF) >> 16
        scales = (halves << 16).view(np.float32)
        codes = np.rint(gaps * (1 / scales))
        if coding.dtype == "float16":
            codes -= np.copysign(np.abs(centre + scales * codes) >= _HALF_OVERFLOW, codes)
        fields = codes.astype(np.int8).view(np.uint8).reshape(*halves.shape[:2], -1, 4)
        words = (fields & (2**bits - 1)).astype("<u4") << _shifts(bits)
        joined = words.sum(axis=3, keepdims=True, dtype="<u4").view(np.uint8)[..., : bits // 2]
        groups = [halves.astype("<u2").view(np.uint8), joined.reshape(*halves.shape[:2], -1)]
        out[piece] = np.concatenate(groups, axis=2).reshape(len(values), -1)[:, : out.shape[1]]


def expand(coding: Coding, stored: Bytes) -> Bytes:
    """The bytes of the values of some quantised rows."""
    bits, centre = coding.bits, coding.centre.reshape(-1)
    groups = _grouped(stored, stored_bytes(GROUP, bits))
    halves = np.ascontiguousarray(groups[..., :SCALE_BYTES]).view("<u2")
    scales = (halves.astype(np.uint32) << 16).view(np.float32)
    fours = groups[..., SCALE_BYTES:].reshape(*halves.shape[:2], -1, bits // 2)
    words = _grouped(fours, 4).view("<u4")[..., 0, :]
    codes = (words << (32 - bits - _shifts(bits))).view(np.int32) >> (32 - bits)
    gaps = scales * codes.reshape(*halves.shape[:2], GROUP).astype(np.float32)
    values = centre + gaps.reshape(len(stored), -1)[:, : len(centre)]
    return as_bytes(values.astype(DTYPES[coding.dtype]))


def widths(coding: Coding) -> tuple[int, int]:
    """The bytes of a row's values, and of its quantised form."""
    bits, dtype, centre = coding
    if bits not in BITS or dtype not in VALUE_TYPES or not centre.size or centre.itemsize != 4:
        raise ValueError("a coding has other bits, type or centre than it may")
    return centre.size * DTYPES[dtype].itemsize, stored_bytes(centre.size, bits)


def pieces(coding: Coding, rows: int) -> Iterator[slice]:
    step = max(1, _PIECE_VALUES // coding.centre.size)
    return (slice(start, start + step) for start in range(0, rows, step))


def _grouped(values: Array, size: int) -> Array:
    """The last axis in groups of `size`, of which the last is filled up with zeros."""
    *lead, count = values.shape
    groups = np.zeros((*lead, count + -count % size), values.dtype)
    groups[..., :count] = values
    return groups.reshape(*lead, -1, size)


@functools.cache
def _shifts(bits: int) -> NDArray[np.uint32]:
    """Where four codes lie in the bytes that they fill."""
    return np.arange(0, 4 * bits, bits, dtype=np.uint32)
