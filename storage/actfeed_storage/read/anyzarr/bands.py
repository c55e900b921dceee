"""Reads a view of another program's array, in chunks of whole rows.

A band is the stored chunks that hold one stretch of the view's rows: one chunk, or several where
the chunks split the columns.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from actfeed_proto.errors import LimitError
from actfeed_storage.base.dtypes import DTYPES, Array, Bytes, bits_name, is_float
from actfeed_storage.format.arrays import BLOCK_BYTES, ArrayInfo, check_chunk_bytes, rows_in_block
from actfeed_storage.io.files import Files
from actfeed_storage.read.advice import Chunking
from actfeed_storage.read.anyzarr.pipeline import Shape
from actfeed_storage.read.anyzarr.stored import StoredArray, StoredReader, Tile
from actfeed_storage.read.views import View

_MAX_TILES = 1 << 16
_BATCH_TILES = 1024
_TILE_BYTES = 512  # What Python spends on a tile while it is read.
_COLUMN_ROWS = 256
_ACCEPT = (
    "it was lost or never written. To read absent chunks as the fill value, pass "
    "`--missing-chunks fill`, or set ACTFEED_MISSING_CHUNKS=fill for a feed without a server"
)

_Region = tuple[slice | int, ...]


@dataclass(frozen=True)
class Bands:
    """How a view's rows lie in an array's stored chunks."""

    array: StoredArray
    view: View

    @cached_property
    def picks(self) -> tuple[int | None, ...]:
        """For every axis, the index picked or None."""
        return (None, *self.view.picks, *(None for _ in self.view.row_shape))

    @cached_property
    def splits(self) -> int:
        """Bands in a sequence: more than one if each chunk holds a stretch of one sequence."""
        shape, chunk = self.array.shape, self.array.chunk_shape
        if self.view.picks[:1] == (None,) and chunk[0] == 1 and shape[1] % chunk[1] == 0:
            return shape[1] // chunk[1]
        return 1

    @cached_property
    def lead(self) -> int:
        """How many axes the bands run over."""
        return 2 if self.splits > 1 else 1

    @cached_property
    def extent(self) -> Shape:
        """The region of the array that a band covers, before any picking."""
        return (*self.array.chunk_shape[: self.lead], *self.array.shape[self.lead :])

    @cached_property
    def across(self) -> list[range]:
        """The coordinates of a band's chunks on each of the other axes."""
        axes = zip(self.extent, self.array.chunk_shape, self.picks, strict=True)
        return [
            range(-(-size // step)) if pick is None else range(pick // step, pick // step + 1)
            for size, step, pick in list(axes)[self.lead :]
        ]

    @cached_property
    def tiles(self) -> int:
        return math.prod(map(len, self.across))

    @cached_property
    def rows(self) -> int:
        return self.array.chunk_shape[0] * self.view.fan // self.splits

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.view.row_shape) * DTYPES[self.array.dtype].itemsize

    @cached_property
    def verbatim(self) -> bool:
        """Whether a band is one chunk that decodes to just the band's bytes."""
        whole = self.tiles == 1 and self.array.chunk_bytes == self.rows * self.row_bytes
        return whole and self.array.pipeline.plain

    @cached_property
    def direct(self) -> bool:
        return self.verbatim and self.array.pipeline.raw

    @cached_property
    def chunk_rows(self) -> int:
        """Uncompressed rows can be read in any stretches, so large chunks of them are cut up."""
        if not self.direct:
            return self.rows
        cut = rows_in_block(self.row_bytes)
        if not (self.view.row_shape and is_float(self.array.dtype)):
            cut = min(cut, _COLUMN_ROWS)  # A column is read with each block of the activations.
        return self.rows if self.rows <= 2 * cut else cut

    def chunking(self) -> Chunking:
        size = self.array.chunk_bytes
        if self.direct:
            return Chunking(self.chunk_rows * self.row_bytes, min(size, BLOCK_BYTES))
        return Chunking(self.tiles * size, size)

    def first_place(self, band: int) -> Shape:
        return (*divmod(band, self.splits)[: self.lead], *(axis[0] for axis in self.across))

    def places(self, band: int) -> Iterator[Shape]:
        first = divmod(band, self.splits)[: self.lead]
        return (first + rest for rest in itertools.product(*self.across))

    def band_of(self, place: Shape) -> int:
        return place[0] * self.splits + (place[1] if self.lead == 2 else 0)

    def regions(self, place: Shape) -> tuple[_Region, _Region]:
        """Where a chunk's share lies in the chunk, and in the band."""
        inside: list[slice | int] = [slice(None)] * self.lead
        outside = inside.copy()
        for axis in range(self.lead, len(place)):
            step, pick = self.array.chunk_shape[axis], self.picks[axis]
            start = place[axis] * step
            if pick is None:
                count = min(step, self.extent[axis] - start)
                inside.append(slice(count))
                outside.append(slice(start, start + count))
            else:
                inside.append(pick - start)
        return tuple(inside), tuple(outside)


class BandReader(StoredReader):
    """With `fill`, an absent chunk reads as the fill value. Without, it is an error."""

    def __init__(self, files: Files, bands: Bands, info: ArrayInfo, *, fill: bool) -> None:
        self.direct = bands.direct
        self.uncompressed = bands.direct or (bands.verbatim and bands.array.pipeline.only_checks)
        super().__init__(files, bands.array)
        if not self.direct:
            check_chunk_bytes(info.name, max(info.chunk_bytes, bands.array.chunk_bytes))
        if bands.tiles > _MAX_TILES:
            raise LimitError(
                f"a row of {info.name!r} is spread over {bands.tiles:,} chunks, over the limit "
                f"of {_MAX_TILES:,}; write the array with wider chunks"
            )
        self.info = info
        self.rows = bands.view.rows
        self.scratch_bytes += bands.tiles * _TILE_BYTES
        self._bands = bands
        self._fill = fill
        self._bits = np.dtype(bits_name(info.dtype))
        self._shape = [n for n, pick in zip(bands.extent, bands.picks, strict=True) if pick is None]

    @property
    def read_bytes(self) -> int:
        return self._bands.chunking().touched_bytes

    def read(self, chunks: Sequence[int], buffers: Sequence[Bytes]) -> int:
        total, tiles = 0, list[Tile]()
        for number, buffer in zip(chunks, buffers, strict=True):
            chunk = int(number)
            if self.direct:
                tiles += self._stretches(chunk, buffer)
            else:
                tiles += (Tile(chunk, place, buffer) for place in self._bands.places(chunk))
            if len(tiles) >= _BATCH_TILES:
                total += self.fetch(tiles)
                tiles = []
        return total + self.fetch(tiles)

    def _stretches(self, chunk: int, buffer: Bytes) -> Iterator[Tile]:
        """The byte ranges of uncompressed chunks that hold a stretch of rows."""
        bands, rows = self._bands, self.rows_of(chunk)
        row, width = rows.start, bands.row_bytes
        while row < rows.stop:
            band, within = divmod(row, bands.rows)
            count = min(bands.rows - within, rows.stop - row)
            target = buffer[(row - rows.start) * width :][: count * width]
            yield Tile(chunk, bands.first_place(band), target, within * width)
            row += count

    def deliver(self, tile: Tile, data: Bytes, length: int) -> None:
        if self._bands.verbatim:
            super().deliver(tile, data, length)
        else:
            inside, outside = self._bands.regions(tile.place)
            self._band(tile)[outside] = self.array.pipeline.decode(data)[inside]

    def absent(self, tile: Tile) -> None:
        if not self._fill:
            raise self.fault(tile, "is missing", _ACCEPT)
        if self.direct:
            tile.target.view(self._bits)[:] = self.array.fill
        else:
            self._band(tile)[self._bands.regions(tile.place)[1]] = self.array.fill

    def rows_lost(self, tile: Tile) -> range:
        start = self._bands.band_of(tile.place) * self._bands.rows
        return range(start, min(self.rows, start + self._bands.rows))

    def _band(self, tile: Tile) -> Array:
        return tile.target.view(self._bits).reshape(self._shape)
