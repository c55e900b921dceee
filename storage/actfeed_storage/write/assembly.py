"""Puts rows together from the pieces of global tensors, wherever those pieces are held.

Each shard has one owner, the rank that holds most of it. Other ranks leave their share of it in a
scratch file in the store's folder, which all of them can reach in any case.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, StorageError
from actfeed_storage.dtypes import DTYPES, Array, as_bytes
from actfeed_storage.io.durable import PARTIAL
from actfeed_storage.write.boxes import Box, first_gap, first_overlap

_SLAB_BYTES = 16 << 20


class Outline(NamedTuple):
    """What the other ranks are told of one rank's pieces."""

    shape: tuple[int, ...]
    dtype: str
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class Held:
    """One rank's pieces of a global tensor: `values[i]` belongs at `outline.boxes[i]`."""

    outline: Outline
    values: tuple[Array, ...]

    @classmethod
    def whole(cls, values: Array) -> "Held":
        box = Box((0,) * values.ndim, values.shape)
        return cls(Outline(values.shape, values.dtype.name, (box,)), (values,))


def checked_cover(outlines: Sequence[Mapping[str, Outline]]) -> dict[str, Outline]:
    """Each array with the boxes of all ranks, which must cover it exactly once."""
    merged = {}
    for name in {name: None for outline in outlines for name in outline}:
        given = [(rank, each[name]) for rank, each in enumerate(outlines) if name in each]
        first_rank, first = given[0]
        for rank, outline in given:
            if outline[:2] != first[:2]:
                raise InvalidArgumentError(
                    f"array {name!r} is {first.dtype} with global_shape {list(first.shape)} on "
                    f"rank {first_rank}, but {outline.dtype} with {list(outline.shape)} on rank "
                    f"{rank}; describe one global tensor on all ranks"
                )
        places = [(r, i, box) for r, outline in given for i, box in enumerate(outline.boxes)]
        boxes = tuple(box for *_, box in places)
        if pair := first_overlap(boxes):
            one, other = ("piece {1} of rank {0} at {2}".format(*places[index]) for index in pair)
            raise InvalidArgumentError(
                f"array {name!r} has an overlap between {one} and {other}; give each element from "
                "one rank only (a plain tensor is a piece that covers everything)"
            )
        if (gap := first_gap(boxes, first.shape)) is not None:
            raise InvalidArgumentError(
                f"array {name!r} has a gap: no piece covers index {list(gap)} of its global_shape "
                f"{list(first.shape)}; give every element once"
            )
        merged[name] = first._replace(boxes=boxes)
    return merged


class _Cut(NamedTuple):
    """Rows `start` to `stop` of one piece, all in one shard."""

    name: str
    rank: int
    piece: int
    box: Box
    start: int
    stop: int
    row_bytes: int
    offset: int = -1
    """Where it lies in its rank's scratch file, if another rank owns the shard."""


class Assembly:
    """One append of `count` rows, which are numbered from 0 here. Every rank makes the same plan.

    `head` fills the store's last shard and `tail` begins a new one. Both are rank 0's. Between
    them lie whole shards, and `shards` are this rank's.
    """

    def __init__(
        self,
        outlines: Sequence[Mapping[str, Outline]],
        held: Mapping[str, Held],
        rank: int,
        span: range,
        shard_rows: int,
        scratch: Path,
    ) -> None:
        self._arrays = {name: outline for each in outlines for name, outline in each.items()}
        self._held = held
        self._rank = rank
        self._scratch = scratch
        self._first, self._shard_rows = span.start, shard_rows
        self.head = range(min(len(span), -span.start % shard_rows))
        self.tail = range(max(self.head.stop, len(span) - span.stop % shard_rows), len(span))
        self.shards: list[range] = []
        self._cuts: dict[int, list[_Cut]] = collections.defaultdict(list)
        for cut in self._cut(outlines):
            self._cuts[self._shard(cut.start)].append(cut)
        ends = [0] * len(outlines)
        owned = [0] * len(outlines)
        for shard, cuts in sorted(self._cuts.items()):
            start = shard * shard_rows - span.start
            owner = 0
            if self.head.stop <= start < self.tail.start:
                shares = [0] * len(outlines)
                for cut in cuts:
                    shares[cut.rank] += (cut.stop - cut.start) * cut.row_bytes
                owner = max(range(len(shares)), key=lambda r: (shares[r], -owned[r]))
                owned[owner] += 1
                self.shards += [range(start, start + shard_rows)] if owner == rank else []
            for index, cut in enumerate(cuts):
                if cut.rank != owner:
                    cuts[index] = cut._replace(offset=ends[cut.rank])
                    ends[cut.rank] += (cut.stop - cut.start) * cut.row_bytes

    def send(self) -> None:
        """Write what this rank holds of other ranks' shards."""
        cuts = [cut for cuts in self._cuts.values() for cut in cuts if cut.rank == self._rank]
        if leaving := sorted((c for c in cuts if c.offset >= 0), key=lambda cut: cut.offset):
            with self._path(self._rank).open("xb") as file:
                for cut in leaving:
                    for rows in slabs(range(cut.start, cut.stop), cut.row_bytes):
                        file.write(as_bytes(np.ascontiguousarray(self._own(cut, rows))).data)

    def read(self, rows: range) -> Iterator[tuple[range, dict[str, Array]]]:
        """Whole rows of a shard that this rank owns, a few megabytes at a time."""
        arrays = self._arrays.items()
        row_bytes = sum(math.prod(o.shape[1:]) * DTYPES[o.dtype].itemsize for _, o in arrays)
        for slab in slabs(rows, row_bytes):
            whole = {
                name: np.empty((len(slab), *o.shape[1:]), DTYPES[o.dtype]) for name, o in arrays
            }
            for cut in self._cuts[self._shard(slab.start)]:
                if part := range(max(slab.start, cut.start), min(slab.stop, cut.stop)):
                    place = slice(part.start - slab.start, part.stop - slab.start)
                    fetch = self._own if cut.offset < 0 else self._received
                    whole[cut.name][place, *cut.box.slices[1:]] = fetch(cut, part)
            yield slab, whole

    def close(self) -> None:
        self._path(self._rank).unlink(missing_ok=True)

    def _cut(self, outlines: Sequence[Mapping[str, Outline]]) -> Iterator[_Cut]:
        for rank, each in enumerate(outlines):
            for name, outline in each.items():
                for piece, box in enumerate(outline.boxes):
                    row_bytes = math.prod(box.sizes[1:]) * DTYPES[outline.dtype].itemsize
                    start, end = box.offsets[0], box.offsets[0] + box.sizes[0]
                    while row_bytes and start < end:
                        stop = min(end, (self._shard(start) + 1) * self._shard_rows - self._first)
                        yield _Cut(name, rank, piece, box, start, stop, row_bytes)
                        start = stop

    def _shard(self, row: int) -> int:
        return (self._first + row) // self._shard_rows

    def _own(self, cut: _Cut, rows: range) -> Array:
        values = self._held[cut.name].values[cut.piece][rows.start - cut.box.offsets[0] :]
        return values[: len(rows)].astype(DTYPES[values.dtype.name], copy=False)

    def _received(self, cut: _Cut, rows: range) -> Array:
        values = np.empty((len(rows), *cut.box.sizes[1:]), DTYPES[self._arrays[cut.name].dtype])
        with self._path(cut.rank).open("rb") as file:
            file.seek(cut.offset + (rows.start - cut.start) * cut.row_bytes)
            if file.readinto(as_bytes(values).data) != values.nbytes:
                raise StorageError(
                    f"{file.name}, with rank {cut.rank}'s pieces of {cut.name!r}, is too "
                    "short; check that the file system shows each rank what the others wrote"
                )
        return values

    def _path(self, rank: int) -> Path:
        return self._scratch.with_name(f"{self._scratch.stem}-{rank}{PARTIAL}")


def slabs(rows: range, row_bytes: int) -> Iterator[range]:
    step = max(1, _SLAB_BYTES // max(1, row_bytes))
    return (rows[start : start + step] for start in range(0, len(rows), step))
