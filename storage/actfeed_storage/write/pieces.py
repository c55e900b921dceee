"""The pieces of global tensors that ranks give to an append, and the checks on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.boxes import Box, first_gap, first_overlap
from actfeed_storage.write.rows import WriteOptions, checked_array

_BATCH_BYTES = 16 << 20


class Outline(NamedTuple):
    """A global tensor, and where one rank's pieces lie in it. Ranks exchange these, not values."""

    shape: tuple[int, ...]
    dtype: str
    boxes: tuple[Box, ...]

    def stand_in(self) -> Array:
        """An array of this shape and type that takes no memory."""
        return np.broadcast_to(np.zeros((), DTYPES.get(self.dtype, object)), self.shape)


@dataclass(frozen=True)
class LocalPieces:
    """One rank's pieces of a global tensor: `values[i]` belongs at `outline.boxes[i]`."""

    outline: Outline
    values: tuple[Array, ...]

    @classmethod
    def of(cls, given: "Array | LocalPieces") -> "LocalPieces":
        """A plain array is one piece that covers everything."""
        if isinstance(given, LocalPieces):
            return given
        box = Box((0,) * given.ndim, given.shape)
        return cls(Outline(given.shape, given.dtype.name, (box,)), (given,))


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


def check_pieces(
    arrays: Mapping[str, LocalPieces], manifest: Manifest, options: WriteOptions, first_row: int
) -> None:
    """Refuse the values that cannot be stored, before any rank has written one."""
    for name, pieces in arrays.items():
        info = manifest.arrays.get(name)
        for box, values in zip(pieces.outline.boxes, pieces.values, strict=True):
            if box.sizes and box.volume:
                for rows in batches(range(len(values)), values[:1].nbytes):
                    start = first_row + box.offsets[0] + rows.start
                    checked_array(name, values[rows.start : rows.stop], options, start, info)


def joined(by_rank: Sequence[LocalPieces | None]) -> Array | None:
    """The global tensor, if any rank has pieces of it."""
    given = [pieces for pieces in by_rank if pieces]
    if not given:
        return None
    whole = given[0].outline.stand_in().copy()
    for pieces in given:
        for box, values in zip(pieces.outline.boxes, pieces.values, strict=True):
            whole[box.slices] = values
    return whole


def batches(rows: range, row_bytes: int) -> Iterator[range]:
    """`rows`, a few megabytes at a time."""
    step = max(1, _BATCH_BYTES // max(1, row_bytes))
    return (rows[start : start + step] for start in range(0, len(rows), step))
