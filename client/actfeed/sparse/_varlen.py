"""A batch of items of varying length, held as one run of rows."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from actfeed.sparse._checks import describe
from actfeed_proto.errors import InvalidArgumentError

# torch cannot assign by index in these types, in which token ids are often stored.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class VarLenTensor:
    """Rows `feats` of shape `[N, ...]`, cut into items by `layout`, one slice an item.

    The slices follow one another from row 0 to row N. An item may be empty.
    """

    def __init__(self, feats: Tensor, layout: Iterable[slice]) -> None:
        self._feats = checked_feats(feats)
        self._layout = checked_layout(layout, len(feats))

    @staticmethod
    def layout_from_seqlen(seqlen: Iterable[int] | Tensor) -> list[slice]:
        """The layout of items with these numbers of rows."""
        given = seqlen.tolist() if hasattr(seqlen, "tolist") else seqlen
        try:
            lengths = list(map(operator.index, given))
        except TypeError as error:
            raise InvalidArgumentError(f"seqlen must hold one integer an item: {error}") from None
        if min(lengths, default=0) < 0:
            raise InvalidArgumentError(f"item lengths must be 0 or more; got {min(lengths)}")
        return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]

    @staticmethod
    def from_tensor_list(tensors: Iterable[Tensor]) -> "VarLenTensor":
        """Join one `[length, ...]` tensor for each item."""
        items = [checked_feats(tensor) for tensor in tensors]
        if not items:
            raise InvalidArgumentError("from_tensor_list got no tensors; give at least one")
        first = items[0]
        for index, item in enumerate(items):
            if item.shape[1:] != first.shape[1:] or item.device != first.device:
                raise InvalidArgumentError(
                    f"item {index} is {describe(item)} but item 0 is {describe(first)}; "
                    "give them one device, and one shape after the first axis"
                )
        return VarLenTensor(torch.cat(items), VarLenTensor.layout_from_seqlen(map(len, items)))

    @property
    def feats(self) -> Tensor:
        """The rows of all items."""
        return self._feats

    @property
    def layout(self) -> list[slice]:
        """Each item's slice of `feats`."""
        return self._layout

    @property
    def seqlen(self) -> Tensor:
        """Each item's number of rows, as int64 on the device of `feats`."""
        return layout_lengths(self._layout, self.device)

    @property
    def batch_size(self) -> int:
        """The number of items, empty ones included."""
        return len(self._layout)

    @property
    def shape(self) -> torch.Size:
        """Items, then the shape of one row."""
        return torch.Size((self.batch_size, *self._feats.shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        """The type of `feats`."""
        return self._feats.dtype

    @property
    def device(self) -> torch.device:
        """The device of `feats`."""
        return self._feats.device

    def __len__(self) -> int:
        return self.batch_size

    def __getitem__(self, item: int) -> Tensor:
        """A view of one item's rows."""
        return self._feats[self._layout[operator.index(item)]]

    def __iter__(self) -> Iterator[Tensor]:
        return (self._feats[rows] for rows in self._layout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.batch_size} items, feats {describe(self._feats)})"

    def replace(self, feats: Tensor) -> Self:
        """The same items with other features, one row for each row of this batch."""
        if len(checked_feats(feats)) != len(self._feats):
            raise InvalidArgumentError(
                f"feats has {len(feats):,} rows but the batch has {len(self._feats):,}; "
                "give one row for each"
            )
        other = copy.copy(self)
        other._feats = feats
        return other

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast `feats` as `Tensor.to` does. Index tensors follow and keep their types."""
        feats = self._feats.to(*args, **kwargs)
        if feats.device == self.device:
            return self.replace(feats)
        non_blocking = kwargs.get("non_blocking", False)
        return self._rebuilt(feats, lambda each: each.to(feats.device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, from which `to(device, non_blocking=True)` is prompt."""
        return self._rebuilt(self._feats.pin_memory(), Tensor.pin_memory)

    def to_padded(self, value: float = 0) -> tuple[Tensor, Tensor]:
        """`[items, longest, ...]` filled out with `value`, and a mask that is true at real rows."""
        longest = max((rows.stop - rows.start for rows in self._layout), default=0)
        mask = torch.arange(longest, device=self.device) < self.seqlen[:, None]
        padded = self._feats.new_full((*mask.shape, *self._feats.shape[1:]), value)
        if signed := _SIGNED.get(self.dtype):
            padded.view(signed)[mask] = self._feats.view(signed)
        else:
            padded[mask] = self._feats
        return padded, mask

    def to_nested(self) -> Tensor:
        """A nested tensor with the `torch.jagged` layout that shares the memory of `feats`."""
        lengths = [rows.stop - rows.start for rows in self._layout]
        return torch.nested.nested_tensor_from_jagged(
            self._feats,
            torch.tensor([0, *accumulate(lengths)], device=self.device),
            # Without these, torch pads to the total number of rows or waits for the device.
            min_seqlen=min(lengths, default=0),
            max_seqlen=max(lengths, default=0),
        )

    def _rebuilt(self, feats: Tensor, move: Callable[[Tensor], Tensor]) -> Self:
        """A batch of `feats` in which every other tensor of this one has gone through `move`."""
        return self.replace(feats)


def checked_feats(feats: object) -> Tensor:
    """Return `feats` if it is a tensor with an axis of rows."""
    if not isinstance(feats, Tensor) or feats.ndim == 0:
        raise InvalidArgumentError(f"feats must be a tensor [rows, ...]; got {describe(feats)}")
    return feats


def checked_layout(layout: Iterable[slice], num_rows: int) -> list[slice]:
    """Return `layout` with plain int bounds, if its slices tile `num_rows` rows in order."""
    checked: list[slice] = []
    end = 0
    for rows in layout:
        try:
            stop = num_rows if rows.stop is None else operator.index(rows.stop)
            follows = (rows.start or 0) == end <= stop and rows.step in (None, 1)
        except (AttributeError, TypeError):
            follows = False
        if not follows:
            raise InvalidArgumentError(
                f"layout[{len(checked)}] must be a slice that runs forward from row {end:,}; "
                f"got {rows!r}. Build the layout with VarLenTensor.layout_from_seqlen(lengths)"
            )
        checked.append(slice(end, stop))
        end = stop
    if end != num_rows:
        raise InvalidArgumentError(
            f"the layout covers {end:,} rows but feats has {num_rows:,}; "
            "the items' lengths must add up to the rows"
        )
    return checked


def layout_lengths(layout: list[slice], device: torch.device) -> Tensor:
    """The number of rows in each slice."""
    lengths = [rows.stop - rows.start for rows in layout]
    return torch.tensor(lengths, dtype=torch.int64, device=device)


def visit_tensors(batch: VarLenTensor, visit: Callable[[Tensor], None]) -> None:
    """Call `visit` with `feats`, and with any coordinates and index maps."""

    def visited(tensor: Tensor) -> Tensor:
        visit(tensor)
        return tensor

    batch._rebuilt(visited(batch.feats), visited)
