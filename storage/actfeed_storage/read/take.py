"""Reads rows by their ids, from just the chunks that hold them and from each of those once."""

import itertools
from collections.abc import Iterator

import numpy as np

from actfeed_storage.dtypes import Bytes, Ids
from actfeed_storage.kernels.rows import copy_rows
from actfeed_storage.store import ChunkReader

_CUT_ROWS = 1 << 14  # Bounds the temporaries of cutting, whatever the number of ids.


def chunk_groups(ascending: Ids, chunk_rows: int, most: int) -> Iterator[slice]:
    """Stretches of row ids that each lie in at most `most` chunks, and share none."""
    start = 0
    while start < len(ascending):
        numbers = ascending[start : start + _CUT_ROWS] // chunk_rows
        firsts = start + np.flatnonzero(np.diff(numbers, prepend=-1))[::most]
        start = int(ascending.searchsorted((numbers[-1] + 1) * chunk_rows))
        yield from itertools.starmap(slice, itertools.pairwise([*firsts.tolist(), start]))


def take(
    reader: ChunkReader, ascending: Ids, out: Bytes, places: Ids | None, scratch: Bytes
) -> tuple[int, int]:
    """Write these rows to `out[places]`. Returns how many chunks and bytes that read.

    `scratch` must hold all of their chunks, as it does for one of `chunk_groups`.
    """
    info = reader.info
    numbers = ascending // info.chunk_rows
    is_first = np.diff(numbers, prepend=-1) > 0
    chunks = numbers[is_first]
    buffers = scratch[: len(chunks) * info.chunk_bytes].reshape(len(chunks), info.chunk_bytes)
    nbytes = reader.read(chunks.tolist(), list(buffers))
    sources = ascending + (np.cumsum(is_first) - 1 - numbers) * info.chunk_rows
    copy_rows(buffers.reshape(-1, info.row_bytes), sources, out, places)
    return len(chunks), nbytes
