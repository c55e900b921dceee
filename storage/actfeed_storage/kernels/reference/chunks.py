"""Which chunks hold some rows."""

import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.kernels.reference.checks import check_indices, check_lengths

Places = NDArray[np.int32]
MAX_SPAN = (1 << 31) - 1


def place_rows(
    ids: Ids, chunk_rows: int, first: int, span: int, chunks: Ids, places: Places, /
) -> int:
    """List in `chunks`, ascending, those that hold the rows. Returns how many there are.

    They must be among the `span` chunks from `first` on, and `chunks` has room for the most that
    there could be. `places` becomes the place in the list of each row's chunk.
    """
    if chunk_rows < 1 or first < 0 or not 0 <= span <= MAX_SPAN:
        raise ValueError("a chunk needs a row, and a span must fit 31 bits")
    check_lengths(ids, places)
    check_lengths(chunks, range(min(len(ids), span)))
    offsets = ids // chunk_rows
    offsets -= first
    check_indices(offsets, span)
    if span > 2 * len(ids):
        found, places[:] = sorted_places(offsets)
    else:
        present = np.zeros(span, bool)
        present[offsets] = True
        found = np.flatnonzero(present)
        places[:] = (np.cumsum(present, dtype=np.int32) - 1)[offsets]
    chunks[: len(found)] = found + first
    return len(found)


def sorted_places(numbers: Ids) -> tuple[Ids, Places]:
    """`np.unique(numbers, return_inverse=True)`, but several times faster.

    A table of their low bits gives the places of all the numbers that do not collide in it.
    """
    found = np.sort(numbers)
    found = np.concatenate([found[:1], found[1:][found[1:] != found[:-1]]])
    mask = (1 << min(20, (16 * len(found)).bit_length())) - 1
    table = np.zeros(mask + 1, np.int32)
    table[found & mask] = np.arange(len(found))
    places: Places = table[numbers & mask]
    wrong = np.flatnonzero(found[places] != numbers)
    places[wrong] = found.searchsorted(numbers[wrong])
    return found, places
