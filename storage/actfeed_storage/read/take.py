"""Reads rows by their ids, from just the chunks that hold them and from each of those once."""

import itertools
from collections.abc import Iterator

import numpy as np

from actfeed_storage.base.dtypes import Array, Bytes, Ids
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.kernels.loops import Coding, Rows, gather
from actfeed_storage.read.chunks import ChunkReader

_SCRATCH_BYTES = 1 << 20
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
    reader: ChunkReader,
    ascending: Ids,
    out: Bytes,
    places: Ids | None,
    scratch: Bytes,
    coding: Coding | None = None,
) -> tuple[int, int]:
    """Write these rows to `out[places]`. Returns how many chunks and bytes that read.

    `scratch` must hold all of their chunks, as it does for one of `chunk_groups`.
    """
    info = reader.info
    numbers = ascending // info.chunk_rows
    chunks = numbers[np.diff(numbers, prepend=-1) > 0]
    buffers = scratch[: len(chunks) * info.chunk_bytes].reshape(len(chunks), info.chunk_bytes)
    nbytes = reader.read(chunks.tolist(), list(buffers))
    pick_rows(info, chunks, buffers, ascending, out, places, coding)
    return len(chunks), nbytes


def take_rows(reader: ChunkReader, ids: Ids) -> Array:
    """The rows `ids`, given in any order and shape, for a caller with no memory budget."""
    info, places = reader.info, np.argsort(ids, axis=None)
    ascending, most = ids.reshape(-1)[places], max(1, _SCRATCH_BYTES // info.chunk_bytes)
    out = np.empty((ids.size, info.row_bytes), np.uint8)
    scratch = np.empty(most * info.chunk_bytes, np.uint8)
    for group in chunk_groups(ascending, info.chunk_rows, most):
        take(reader, ascending[group], out, places[group], scratch)
    return info.from_bytes(out).reshape(*ids.shape, *info.row_shape)


def pick_rows(
    info: ArrayInfo,
    chunks: Ids,
    data: Bytes,
    ids: Ids,
    out: Bytes,
    places: Ids | None,
    coding: Coding | None = None,
) -> None:
    """Write the rows `ids` to `out[places]`, from `data`, which holds the ascending `chunks`."""
    numbers = ids // info.chunk_rows
    sources = ids + (chunks.searchsorted(numbers) - numbers) * info.chunk_rows
    gather([Rows(data.reshape(-1, info.row_bytes), sources, coding)], out, places)
