"""An array of a store, and the sizes that follow from the width of its rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from actfeed_proto.errors import LimitError
from actfeed_storage.base.dtypes import DTYPES, Array, Bytes, is_float
from actfeed_storage.base.sizes import format_size
from actfeed_storage.kernels.loops import stored_bytes

ROW_ID = "row_id"
BLOCK_BYTES = 128 << 10

_MAX_CHUNK_BYTES = 1 << 30
_WINDOW_BYTES = 1 << 30
_MIN_WINDOW_ROWS = 65_536


class Quantization(NamedTuple):
    """Values of this type and shape are stored in `bits` bits each, as distances from a centre."""

    bits: int
    dtype: str
    row_shape: tuple[int, ...]
    centre: str = ""
    """The name of its file. It is empty until the array has rows."""


@dataclass(frozen=True)
class ArrayInfo:
    """One array of a store. `digest` tells apart the contents of a column added later."""

    name: str
    dtype: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    digest: str = ""
    quantization: Quantization | None = None
    revision: int = 0
    """How many times a column has been overwritten."""

    @property
    def stored(self) -> "ArrayInfo":
        """The array as its chunks hold it: itself, or plain bytes if it is quantised."""
        if not (quantization := self.quantization):
            return self
        size = stored_bytes(math.prod(quantization.row_shape), quantization.bits)
        return replace(self, dtype="uint8", row_shape=(size,))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * DTYPES[self.dtype].itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def is_activation(self) -> bool:
        return bool(self.quantization or (self.row_shape and is_float(self.dtype)))

    def from_bytes(self, data: Bytes) -> Array:
        """Rows of this array, given as contiguous bytes, in their own type and shape."""
        return data.reshape(-1).view(DTYPES[self.dtype]).reshape(-1, *self.row_shape)


def widest(arrays: Iterable[ArrayInfo]) -> ArrayInfo:
    """The array that a store's layout and shuffle suit: activations, if there are any."""
    return max(arrays, key=lambda array: (array.is_activation, array.stored.row_bytes))


def default_shuffle(arrays: Iterable[ArrayInfo]) -> tuple[int, int]:
    """The default `(block_rows, window_rows)` for a store of these arrays."""
    row_bytes = widest(arrays).stored.row_bytes
    return rows_in_block(row_bytes), max(_MIN_WINDOW_ROWS, _WINDOW_BYTES // row_bytes)


def rows_in_block(row_bytes: int) -> int:
    """The largest power of two of such rows that fits `BLOCK_BYTES`, and at least one."""
    return 1 << (max(1, BLOCK_BYTES // row_bytes).bit_length() - 1)


def check_chunk_bytes(name: str, size: int) -> None:
    if size > _MAX_CHUNK_BYTES:
        raise LimitError(
            f"a chunk of {name!r} decodes to {format_size(size)}, over the limit of "
            f"{format_size(_MAX_CHUNK_BYTES)} on decoded chunk size; write the array with "
            "fewer rows in a chunk"
        )
