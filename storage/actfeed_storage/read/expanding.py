"""From quantised rows to their values."""

from collections.abc import Sequence

import numpy as np

from actfeed_storage.base.dtypes import DTYPES, Array, Bytes
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.kernels.loops import Coding, Rows, gather, stored_bytes
from actfeed_storage.read.chunks import ChunkReader, ConvertingReader


def expand(codings: Sequence[Coding], stored: Bytes, out: Bytes) -> None:
    """Fill the rows of `out` from contiguous rows, each of which has a layer for each coding."""
    count = len(codings)
    table = stored.reshape(-1, stored_bytes(codings[0].centre.size, codings[0].bits))
    layers = [Rows(table, np.arange(n, len(table), count), c) for n, c in enumerate(codings)]
    gather(layers, out)


def expanded(coding: Coding, stored: Bytes) -> Array:
    """Contiguous quantised rows, in their array's own type and shape."""
    values = np.empty((len(stored), *coding.centre.shape), DTYPES[coding.dtype])
    expand([coding], stored, values.reshape(len(stored), coding.centre.size).view(np.uint8))
    return values


def expanding_reader(stored: ChunkReader, info: ArrayInfo, coding: Coding) -> ChunkReader:
    def convert(rows: Array, chunk: Bytes) -> None:
        expand([coding], rows, chunk.reshape(len(rows), -1))

    return ConvertingReader(stored, info, convert)
