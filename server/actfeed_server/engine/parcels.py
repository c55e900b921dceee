"""How rows lie in a parcel."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from actfeed_server.engine.pinned import Output
from actfeed_storage.base.dtypes import Bytes, Ids, as_bytes
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.kernels.loops import Coding, Rows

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
    def take(self, name: str, rows: slice, out: Bytes, coding: Coding | None) -> None:
        """Write a stretch of the parcel's rows of one array, expanded if there is a `coding`."""

    def fill(self, buffer: Bytes, start: int = 0) -> None:
        """Write the parcel's bytes from `start` on, as far as `buffer` goes. It cuts no row."""
        for output, rows, at, stop in self._stretches(start, start + len(buffer)):
            out = buffer[at - start : stop - start].reshape(rows.stop - rows.start, -1)
            if output is None:
                out[:] = self._lengths(rows)
                continue
            layers = out.reshape(len(out), len(output.arrays), -1)
            for layer, info in enumerate(output.arrays):
                if info.name == ROW_ID:
                    layers[:, layer] = as_bytes(self.ids[rows])
                else:
                    self.take(info.name, rows, layers[:, layer], output.codings[layer])

    def parts(
        self, start: int, stop: int, locate: Callable[[str, slice, Coding | None], Rows]
    ) -> list[list[Rows]]:
        """The same bytes, not yet copied: stacks of layers. Neither end may cut a row."""
        parts: list[list[Rows]] = []
        for output, rows, at, end in self._stretches(start, stop):
            parts += _padding(at - start)
            start = end
            if output is None:
                parts.append([_whole(self._lengths(rows))])
                continue
            parts.append(
                [
                    _whole(as_bytes(self.ids[rows]))
                    if a.name == ROW_ID
                    else locate(a.name, rows, c)
                    for a, c in zip(output.arrays, output.codings, strict=True)
                ]
            )
        return parts + _padding(stop - start)

    def row_start(self, position: int) -> int:
        """The last place, up to `position`, at which the parcel can be cut."""
        if position >= self.size:
            return self.size
        index = bisect.bisect_right(self.offsets, position) - 1
        row_bytes = self._outputs[index].row_bytes if index < len(self._outputs) else 8
        return position - (position - self.offsets[index]) % row_bytes

    def piece(self, scratch: Bytes, start: int, stop: int) -> Bytes:
        """The bytes from `start` towards `stop` that fit in `scratch`, which must hold any row."""
        first = self.row_start(start)
        filled = scratch[: self.row_start(min(stop, first + len(scratch))) - first]
        self.fill(filled, first)
        return filled[start - first :]

    def pieces(self, scratch: Bytes) -> Iterator[Bytes]:
        """All of the parcel's bytes, a piece at a time. There is always one."""
        start = 0
        while True:
            yield (piece := self.piece(scratch, start, self.size))
            if (start := start + len(piece)) == self.size:
                return

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[Output | None, slice, int, int]]:
        """Each output's whole rows between two places, and where they start and stop.

        The item lengths are the output None.
        """
        for output, offset in zip([*self._outputs, None], self.offsets, strict=False):
            counted = self.ids if output else self._item_rows
            assert counted is not None
            row_bytes = output.row_bytes if output else 8
            first = max(0, (start - offset) // row_bytes)
            last = min(len(counted), (stop - offset) // row_bytes)
            if first < last:
                at = offset + first * row_bytes
                yield output, slice(first, last), at, offset + last * row_bytes

    def _lengths(self, items: slice) -> Bytes:
        assert self._item_rows is not None
        return as_bytes(self._item_rows[items])


def _whole(table: Bytes) -> Rows:
    return Rows(table, np.arange(len(table)))


def _padding(size: int) -> list[list[Rows]]:
    return [[_whole(np.zeros((1, size), np.uint8))]] if size else []
