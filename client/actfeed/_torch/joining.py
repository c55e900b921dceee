"""From one batch of each of a mixture's members to the mixture's batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from actfeed import sparse
from actfeed._core import blend
from actfeed._core.mix import MixSource
from actfeed._torch.delivery import NeighborMaps, as_items
from actfeed._torch.device import Mover

_Places = list[torch.Tensor]
_Joined = dict[tuple[int, ...], tuple[sparse.VarLenTensor, _Places]]


class Joiner:
    """What a mixture's source is mapped with."""

    @torch.inference_mode(False)
    def __init__(self, source: MixSource, device: torch.device | None, maps: NeighborMaps) -> None:
        self._source_ids, self._id_keys = source.source_ids, source.id_keys
        self._host_places = blend.places(source.source_ids, len(source.members))
        self._neighbor_maps = maps
        self._mover = Mover(device)
        with self._mover.working():
            self._ids, *self._places = self._moved([source.source_ids, *self._host_places])

    @torch.inference_mode(False)
    def __call__(self, values: list[Any]) -> Any:
        with self._mover.working():
            batch = self._joined(values, {})
            for key in self._id_keys:
                batch[key] = self._ids.clone()
        return batch

    def _joined(self, values: Sequence[Any], joined: _Joined) -> Any:
        first = values[0]
        if isinstance(first, dict):
            return {key: self._joined([value[key] for value in values], joined) for key in first}
        if isinstance(first, torch.Tensor):
            return _interleave(values, self._places)
        # The arrays of a store share one layout, and must go on sharing coordinates and maps.
        layouts, feats = tuple(id(v.layout) for v in values), [value.feats for value in values]
        if layouts in joined:
            items, places = joined[layouts]
            return items.replace(_interleave(feats, places))
        each = [np.array([s.stop - s.start for s in value.layout], np.int64) for value in values]
        lengths = blend.interleave(each, self._host_places)
        places = self._moved(blend.places(self._source_ids.repeat(lengths), len(values)))
        coords = None
        if isinstance(first, sparse.SparseTensor):
            coords = _interleave([value.coords for value in values], places)[:, 1:]
        items = as_items(_interleave(feats, places), lengths, coords, self._neighbor_maps)
        joined[layouts] = items, places
        return items

    def _moved(self, arrays: Sequence[Any]) -> list[torch.Tensor]:
        return [self._mover.moved(torch.from_numpy(array)) for array in arrays]


def _interleave(tensors: Sequence[torch.Tensor], places: _Places) -> torch.Tensor:
    """One tensor that has the rows of each of these at its places."""
    first = tensors[0]
    joined = first.new_empty((sum(map(len, tensors)), *first.shape[1:]))
    # As integers, because neither library can scatter every type that a store holds.
    bits = getattr(torch, f"int{8 * first.element_size()}")
    for tensor, rows in zip(tensors, places, strict=True):
        if joined.is_cpu:  # NumPy copies whole rows, and torch value by value.
            joined.view(bits).numpy()[rows.numpy()] = tensor.view(bits).numpy()
        else:
            joined.view(bits).index_copy_(0, rows, tensor.view(bits))
    return joined
