"""`actfeed.Pieces`."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.write.boxes import Box, first_overlap

if TYPE_CHECKING:
    import torch

_PER_PIECE = ("global_offsets", "local_offsets", "local_sizes")


@dataclass(frozen=True, eq=False)
class Pieces:
    """One rank's pieces of a global tensor, as `torch.distributed.checkpoint` describes them.

    Piece `i` has the shape `local_sizes[i]`. It lies at `local_offsets[i]` in `local` and belongs
    at `global_offsets[i]` in the global tensor. The rest of `local` is padding, and is never read.
    """

    local: Any
    global_shape: Sequence[int]
    global_offsets: Sequence[Sequence[int]]
    local_offsets: Sequence[Sequence[int]]
    local_sizes: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        if not hasattr(self.local, "shape"):
            raise InvalidArgumentError(
                f"local is a {type(self.local).__name__}; give a tensor or a NumPy array"
            )
        local_shape = tuple(self.local.shape)
        shape = _index("global_shape", self.global_shape, len(local_shape))
        object.__setattr__(self, "global_shape", shape)
        for name in _PER_PIECE:
            object.__setattr__(self, name, _indices(name, getattr(self, name), len(shape)))
        counts = {name: len(getattr(self, name)) for name in _PER_PIECE}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise InvalidArgumentError(
                f"the counts of pieces differ: {found}; give each one entry for each piece"
            )
        self._check_side("global", shape)
        self._check_side("local", local_shape)

    def as_tensor(self) -> "torch.Tensor":
        """A tensor over `local` that `torch.distributed.checkpoint` saves and loads in pieces."""
        from actfeed._torch.checkpoint import checkpointable

        per_piece = {name: getattr(self, name) for name in _PER_PIECE}
        return checkpointable(self.local, self.global_shape, per_piece)

    def _check_side(self, side: Literal["global", "local"], shape: tuple[int, ...]) -> None:
        places = boxes(self, side)
        remedy = f"check {side}_offsets and local_sizes"
        for index, box in enumerate(places):
            if not box.fits(shape):
                raise InvalidArgumentError(
                    f"piece {index} at {box} lies outside the {side} shape {list(shape)}; {remedy}"
                )
        if pair := first_overlap(places):
            one, other = (f"piece {index} at {places[index]}" for index in pair)
            raise InvalidArgumentError(f"{one} and {other} overlap in the {side} tensor; {remedy}")


def boxes(pieces: Pieces, side: Literal["global", "local"]) -> tuple[Box, ...]:
    """Where each piece lies in the global or the local tensor."""
    offsets = pieces.global_offsets if side == "global" else pieces.local_offsets
    pairs = zip(offsets, pieces.local_sizes, strict=True)
    return tuple(Box(tuple(start), tuple(sizes)) for start, sizes in pairs)


def as_pieces(value: Any) -> Pieces | None:
    """`value` as `Pieces` if it is one, or a tensor that carries the four fields itself."""
    if isinstance(value, Pieces):
        return value
    if not hasattr(value, "global_shape"):
        return None
    fields: list[Any] = [getattr(value, name, None) for name in _PER_PIECE]
    return Pieces(value, value.global_shape, *fields)


def _indices(name: str, values: Any, dimensions: int) -> tuple[tuple[int, ...], ...]:
    try:
        entries = list(values)
    except TypeError:
        raise InvalidArgumentError(
            f"{name} is {values!r}; give a list with one entry for each piece"
        ) from None
    return tuple(_index(f"{name}[{i}]", entry, dimensions) for i, entry in enumerate(entries))


def _index(name: str, values: Any, dimensions: int) -> tuple[int, ...]:
    try:
        index = tuple(map(operator.index, values))
    except TypeError:
        index = (-1,)
    if any(not 0 <= value < 1 << 56 for value in index):
        raise InvalidArgumentError(
            f"{name} is {values!r}; give one integer, 0 or more, for each dimension"
        )
    if len(index) != dimensions:
        raise InvalidArgumentError(
            f"{name} has {len(index)} dimensions, but the local tensor has {dimensions}; "
            "give one integer for each"
        )
    return index
