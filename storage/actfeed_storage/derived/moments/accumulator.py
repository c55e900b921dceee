"""Running moments in float64, which never subtract two large, nearly equal, rounded sums."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array, as_bytes, is_float
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.kernels.loops import VALUE_TYPES, sum_rows

Floats = NDArray[np.float64]

_PIECE = 192 << 10  # Elements at a time, so that a widened copy stays in the processor's cache.
# float64 sums this many 16-bit values of like size, and their squares, with no rounding. So the
# subtraction that gives a group's variance loses nothing.
_GROUP_ROWS = 1024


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
        step = max(1, _PIECE // self._size)
        totals, lengths = np.zeros((3, self._size)), np.empty((count, self._vectors))
        origin, sums, squares = totals
        # Squares of wider types round, so those are summed as distances from the first row.
        if group.itemsize > 2:
            origin[:] = group[0]
        for start in range(0, count, step):
            piece, own = _summable(group[start : start + step]), lengths[start : start + step]
            sum_rows(piece.dtype.name, as_bytes(piece), as_bytes(totals), as_bytes(own))
        self._combine(
            count,
            origin + sums / count,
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


def _summable(piece: Array) -> Array:
    """The same values, in a type that the kernel takes."""
    if piece.dtype.name in VALUE_TYPES:
        return piece
    if is_float(piece.dtype.name):  # A float8. A table is ten times as fast as a cast.
        return _byte_values(piece.dtype.name).take(piece.view(np.uint8), mode="clip")
    return piece.astype(np.float64)


@functools.cache
def _byte_values(dtype: str) -> NDArray[np.float32]:
    return np.arange(256, dtype=np.uint8).view(DTYPES[dtype]).astype(np.float32)
