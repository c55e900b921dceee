"""The one loop that copies rows from tables of them."""

from collections.abc import Sequence
from typing import NamedTuple

from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.kernels.reference.checks import check_indices
from actfeed_storage.kernels.reference.quantized import Coding, expand, pieces, widths

_PIECE_BYTES = 128 << 10  # Small enough to stay in the processor's cache between its two copies.


class Rows(NamedTuple):
    """`table[sources]`, not yet copied. A table is `[rows, row bytes]`."""

    table: Bytes
    sources: Ids
    coding: Coding | None = None
    """With one, the table's rows are quantised, and are expanded as they are copied."""

    @property
    def width(self) -> int:
        """The bytes that a row takes where it is copied to."""
        if not self.coding:
            return int(self.table.shape[1])
        expanded, stored = widths(self.coding)
        if stored != self.table.shape[1]:
            raise ValueError("the rows and their coding differ in shape")
        return expanded


def gather(
    layers: Sequence[Rows], out: Bytes, places: Ids | None = None, streaming: bool = False, /
) -> None:
    """`out[places]` becomes the layers' rows, side by side. No places means all of `out`.

    `streaming` says that this core will not read `out` soon, so it need not stay in the cache.
    """
    count = len(out if places is None else places)
    width = sum(layer.width for layer in layers)
    if not layers or width != out.shape[1] or any(len(each.sources) != count for each in layers):
        raise ValueError("the rows and their places differ in shape")
    for table, sources, _ in layers:
        check_indices(sources, len(table))
    if places is not None:
        check_indices(places, len(out))
    for layer in layers:
        (table, sources, coding), own = layer, out[:, : layer.width]
        if coding:
            for piece in pieces(coding, count):
                own[piece if places is None else places[piece]] = expand(
                    coding, table[sources[piece]]
                )
        else:
            _copy(table, sources, own, places)
        out = out[:, layer.width :]


def _copy(table: Bytes, sources: Ids, out: Bytes, places: Ids | None) -> None:
    # In its checking mode, `take` would copy every row twice.
    if places is None and out.flags.c_contiguous:
        table.take(sources, axis=0, out=out, mode="clip")
        return
    step = max(1, _PIECE_BYTES // table.shape[1])
    for start in range(0, len(sources), step):
        piece = slice(start, start + step)
        out[piece if places is None else places[piece]] = table.take(sources[piece], 0, mode="clip")
