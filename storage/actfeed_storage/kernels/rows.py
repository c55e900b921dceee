"""The one loop that copies rows from a table of them."""

from actfeed_storage.base.dtypes import Bytes, Ids

_PIECE_BYTES = 128 << 10  # Small enough to stay in the processor's cache between its two copies.


def copy_rows(table: Bytes, sources: Ids, out: Bytes, places: Ids | None = None) -> None:
    """`out[places] = table[sources]`, for tables of `[rows, row bytes]`. No places means in order.

    The caller answers for `sources` being within the table: NumPy's checking mode would copy
    every row twice.
    """
    if places is None and out.flags.c_contiguous:
        table.take(sources, axis=0, out=out, mode="clip")
        return
    step = max(1, _PIECE_BYTES // table.shape[1])
    for start in range(0, len(sources), step):
        piece = slice(start, start + step)
        out[piece if places is None else places[piece]] = table.take(sources[piece], 0, mode="clip")
