"""Running moments in float64, which never subtract two large, nearly equal, rounded sums."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array, first_nonfinite_row, is_float
from actfeed_storage.format.arrays import ArrayInfo

Floats = NDArray[np.float64]

_PIECE = 96 << 10  # Elements widened at a time, so that every pass stays in the processor's cache.
# float64 sums this many 16-bit values of like size, and their squares, with no rounding. So the
# subtraction that gives a group's variance loses nothing.
_GROUP_ROWS = 1024
_HALF_BITS = np.int32(-0x7000_2000)  # 0x8FFFE000: a float16's three fields inside a float32.
_HALF_SCALE = 2.0**112  # What the two types' exponent biases differ by.
_DOT_ELEMENTS = 8192  # Longer dot products wake the BLAS library's threads.
_SUBNORMAL = np.ones(1, np.int32).view(np.float32)


@dataclass(frozen=True)
class Moments:
    """`mean` and the population `variance` have a row's shape. Norms are over its last axis."""

    rows: int
    mean: Floats
    variance: Floats
    mean_norm: Floats
    mean_squared_norm: Floats
    sampled: bool


class Accumulator:
    """The moments of the rows added so far. A NaN or an infinity spoils only what it enters."""

    def __init__(self, info: ArrayInfo) -> None:
        self.info = info
        self.rows = 0
        self._size = math.prod(info.row_shape)
        self._vectors = math.prod(info.row_shape[:-1])
        self._mean = np.zeros(self._size)
        self._deviations = np.zeros(self._size)  # Summed squared distances from the mean.
        self._norms = np.zeros((2, self._vectors))  # Summed norms, then summed squared norms.

    def add(self, rows: Array) -> None:
        if rows.shape[1:] != self.info.row_shape or rows.dtype != DTYPES[self.info.dtype]:
            raise InvalidArgumentError(
                f"array {self.info.name!r} has rows of {self.info.dtype} "
                f"{list(self.info.row_shape)}, not {rows.dtype} {list(rows.shape[1:])}"
            )
        with np.errstate(all="ignore"):
            for start in range(0, len(rows), _GROUP_ROWS):
                group = np.ascontiguousarray(rows[start : start + _GROUP_ROWS])
                self._add_group(group.reshape(-1, self._size))

    def merge(self, other: "Accumulator") -> None:
        """Take in the rows that `other` has seen."""
        if other.rows:
            with np.errstate(all="ignore"):
                self._combine(other.rows, other._mean, other._deviations, other._norms)

    def result(self, *, sampled: bool = False) -> Moments:
        if not self.rows:
            raise InvalidArgumentError(
                f"no rows of {self.info.name!r} are selected, so it has no moments; "
                "widen the subset"
            )
        shape = self.info.row_shape
        return Moments(
            rows=self.rows,
            mean=self._mean.reshape(shape).copy(),
            variance=(self._deviations / self.rows).reshape(shape),
            mean_norm=(self._norms[0] / self.rows).reshape(shape[:-1]),
            mean_squared_norm=(self._norms[1] / self.rows).reshape(shape[:-1]),
            sampled=sampled,
        )

    def to_bytes(self) -> bytes:
        fields = [np.array([self.rows]), self._mean, self._deviations, self._norms.reshape(-1)]
        return np.concatenate(fields).astype("<f8").tobytes()

    @classmethod
    def from_bytes(cls, info: ArrayInfo, data: bytes) -> "Accumulator":
        self = cls(info)
        values = np.frombuffer(data, "<f8").astype(np.float64)
        self.rows = int(values[0])
        self._mean, self._deviations, norms = np.split(values[1:], [self._size, 2 * self._size])
        self._norms = norms.reshape(2, self._vectors)
        return self

    def _add_group(self, group: Array) -> None:
        count = len(group)
        step = min(count, max(1, _PIECE // self._size))
        wide = np.empty((step, self._size))
        # NumPy casts float16 one element at a time. Moving its bits is several times faster, but
        # cannot carry a NaN or an infinity, nor work where the processor flushes subnormals.
        by_bits = (
            group.dtype == np.float16
            and _SUBNORMAL.astype(np.float64)[0] > 0
            and first_nonfinite_row(group) is None
        )
        bits = np.empty(wide.shape if by_bits else 0, np.int32)
        # Squares of wider types round, so those are summed as distances from the first row.
        origin = group[0].astype(np.float64) if group.itemsize > 2 else None
        sums, squares = np.zeros((2, self._size))
        lengths = np.empty((count, self._vectors))
        for start in range(0, count, step):
            piece = group[start : start + step]
            values = wide[: len(piece)]
            _widen(_scaled_down(piece, bits[: len(piece)]) if by_bits else piece, values)
            lengths[start : start + step] = _dots(values.reshape(len(piece), self._vectors, -1))
            if origin is not None:
                values -= origin
            sums += values.sum(axis=0)
            squares += np.einsum("ij,ij->j", values, values)
        if by_bits:
            sums *= _HALF_SCALE
            squares *= _HALF_SCALE**2
            lengths *= _HALF_SCALE**2
        self._combine(
            count,
            sums / count if origin is None else origin + sums / count,
            np.maximum(count * squares - sums * sums, 0) / count,
            np.stack([np.sqrt(lengths).sum(axis=0), lengths.sum(axis=0)]),
        )

    def _combine(self, count: int, mean: Floats, deviations: Floats, norms: Floats) -> None:
        share = count / (self.rows + count)
        gap = mean - self._mean
        self._deviations += deviations + gap * (self.rows * share) * gap
        self._mean += gap * share
        self._norms += norms
        self.rows += count


def _scaled_down(halves: Array, bits: NDArray[np.int32]) -> Array:
    """Finite float16 values divided by `_HALF_SCALE`, exactly, as float32 in `bits`."""
    np.copyto(bits, halves.view(np.int16))
    bits <<= 13
    bits &= _HALF_BITS
    return bits.view(np.float32)


def _widen(piece: Array, out: Floats) -> None:
    if piece.itemsize == 1 and is_float(piece.dtype.name):  # A table is ten times as fast.
        _byte_values(piece.dtype.name).take(piece.view(np.uint8), out=out, mode="clip")
    else:
        np.copyto(out, piece)


@functools.cache
def _byte_values(dtype: str) -> Floats:
    return np.arange(256, dtype=np.uint8).view(DTYPES[dtype]).astype(np.float64)


def _dots(vectors: Floats) -> Floats:
    """Squared norms over the last of three axes."""
    if 16 <= vectors.shape[-1] <= _DOT_ELEMENTS:
        return (vectors[..., None, :] @ vectors[..., None])[..., 0, 0]
    squares: Floats = np.einsum("ijk,ijk->ij", vectors, vectors)
    return squares
