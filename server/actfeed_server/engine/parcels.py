"""How rows lie in a parcel."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from actfeed_server.engine.pinned import Output
from actfeed_storage.base.dtypes import Bytes, Ids, as_bytes
from actfeed_storage.format.arrays import ROW_ID

ALIGNMENT = 64


def parcel_offsets(outputs: Sequence[Output], rows: int, items: int | None = None) -> list[int]:
    """Where each output starts, then the item lengths if there are any, and last the size."""
    sizes = [rows * output.row_bytes for output in outputs] + ([] if items is None else [8 * items])
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


class Parcel(ABC):
    """Rows `ids` of each output, one output after another, and then any item lengths."""

    def __init__(self, outputs: Sequence[Output], ids: Ids, item_rows: Ids | None = None) -> None:
        self._outputs, self.ids, self._item_rows = outputs, ids, item_rows
        items = None if item_rows is None else len(item_rows)
        *self.offsets, self.size = parcel_offsets(outputs, len(ids), items)

    @abstractmethod
    def take(self, name: str, rows: slice, out: Bytes) -> None:
        """Write a stretch of the parcel's rows of one array."""

    def fill(self, buffer: Bytes, start: int = 0) -> None:
        """Write the parcel's bytes from `start` on, as far as `buffer` goes. It cuts no row."""

        def rows_within(offset: int, row_bytes: int, rows: int) -> tuple[slice, Bytes]:
            first = min(rows, max(0, (start - offset) // row_bytes))
            count = max(0, min(rows, (start + len(buffer) - offset) // row_bytes) - first)
            at = offset + first * row_bytes - start
            return slice(first, first + count), buffer[at:][: count * row_bytes]

        for output, offset in zip(self._outputs, self.offsets, strict=False):
            part, out = rows_within(offset, output.row_bytes, len(self.ids))
            layers = out.reshape(-1, len(output.arrays), output.arrays[0].row_bytes)
            for layer, info in enumerate(output.arrays if len(layers) else ()):
                if info.name == ROW_ID:
                    layers[:, layer] = as_bytes(self.ids[part])
                else:
                    self.take(info.name, part, layers[:, layer])
        if self._item_rows is not None:
            part, out = rows_within(self.offsets[-1], 8, len(self._item_rows))
            out[:] = self._item_rows[part].view(np.uint8)

    def pieces(self, scratch: Bytes) -> Iterator[Bytes]:
        """The parcel's bytes, gathered into `scratch` a piece at a time. It must hold any row."""
        row_bytes = [*(output.row_bytes for output in self._outputs), 8]
        start = 0
        while True:
            stop = min(self.size, start + len(scratch))
            if stop < self.size:
                index = bisect.bisect_right(self.offsets, stop) - 1
                stop -= (stop - self.offsets[index]) % row_bytes[index]
            self.fill(scratch[: stop - start], start)
            yield scratch[: stop - start]
            if (start := stop) == self.size:
                return
