"""The geometry of a tensor's pieces."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + s) for o, s in zip(self.offsets, self.sizes, strict=True))

    def fits(self, shape: Sequence[int]) -> bool:
        return all(axis.stop <= size for axis, size in zip(self.slices, shape, strict=True))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{axis.start}:{axis.stop}" for axis in self.slices) + "]"


def first_overlap(boxes: Sequence[Box]) -> tuple[int, int] | None:
    """The indices of two boxes that share an element."""
    order = sorted((i for i, box in enumerate(boxes) if box.volume), key=lambda i: boxes[i].offsets)
    if len(order) < 2 or not boxes[0].sizes:
        return (order[0], order[1]) if len(order) > 1 else None
    low = np.array([boxes[i].offsets for i in order])
    high = low + [boxes[i].sizes for i in order]
    # Only a box that starts before this one's last row can meet it.
    for one, stop in enumerate(np.searchsorted(low[:, 0], high[:, 0])):
        later = slice(one + 1, stop)
        meets = ((low[later] < high[one]) & (low[one] < high[later])).all(axis=1)
        if meets.any():
            pair = order[one], order[one + 1 + int(meets.argmax())]
            return min(pair), max(pair)
    return None


def first_gap(boxes: Sequence[Box], shape: Sequence[int]) -> tuple[int, ...] | None:
    """The first index of `shape` that no box covers. The boxes fit it and do not overlap."""
    if sum(box.volume for box in boxes) == math.prod(shape):
        return None
    if not shape:
        return ()
    # The cover of a slice across the first axis changes only where a box starts or ends.
    changes = dict.fromkeys([0], 0)
    for box in boxes:
        for place, sign in ((box.offsets[0], 1), (box.offsets[0] + box.sizes[0], -1)):
            changes[place] = changes.get(place, 0) + sign * math.prod(box.sizes[1:])
    covered = 0
    for place in sorted(changes):
        covered += changes[place]
        if covered < math.prod(shape[1:]):
            break
    across = [Box(o[1:], s[1:]) for o, s in boxes if o[0] <= place < o[0] + s[0]]
    return (place, *(first_gap(across, shape[1:]) or ()))
