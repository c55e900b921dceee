"""From a store's arrays to what the caller gets: tensors, scaled, cast and on their device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from actfeed import sparse
from actfeed._core.store import StoreSource
from actfeed._torch.device import Mover
from actfeed._torch.expanding import Expansion
from actfeed._torch.scaling import Scaling
from actfeed._torch.tensors import to_torch
from actfeed_storage.base.dtypes import Array, Ids

NeighborMaps = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Finish:
    """How the caller wants a store's batches."""

    device: torch.device | None
    neighbor_maps: NeighborMaps


class Delivery:
    """What a store's source is mapped with. It runs on the thread that receives the batches."""

    @torch.inference_mode(False)
    def __init__(self, finish: Finish, source: StoreSource) -> None:
        self.finish = finish
        self._keys = source.request.outputs.keys
        self._has_coords = source.opened.has_coords
        self._mover = Mover(finish.device)
        plans = source.scaling_plans()
        with self._mover.working():
            self._scalings = [Scaling(plan, finish.device) if plan else None for plan in plans]
            self._expansions = {
                index: Expansion(
                    codings, source.remote.info.outputs[index].row_shape, finish.device
                )
                for index, codings in enumerate(source.remote.quantized.codings)
                if codings and finish.device
            }
        self.expands = bool(self._expansions)
        self.copies = finish.device is not None or any(plan and plan.copies for plan in plans)

    def __call__(self, arrays: list[Array], lengths: Ids | None) -> Any:
        with self._mover.working():
            values: list[Any] = []
            for index, (array, scaling) in enumerate(zip(arrays, self._scalings, strict=False)):
                tensor = self._mover.moved(to_torch(array))
                if index in self._expansions and tensor.dtype == torch.uint8:
                    tensor = self._expansions[index](tensor)
                values.append(scaling(tensor) if scaling else tensor)
            if lengths is not None:
                coords = to_torch(arrays[-1]) if self._has_coords else None
                first = as_items(values[0], lengths, coords, self.finish.neighbor_maps)
                values = [first, *map(first.replace, values[1:])]
        return values[0] if self._keys is None else dict(zip(self._keys, values, strict=True))


def as_items(
    feats: torch.Tensor, lengths: Ids, coords: torch.Tensor | None, neighbor_maps: NeighborMaps
) -> sparse.VarLenTensor:
    """Sequences, or voxel grids if `coords` gives each row's three axes."""
    layout = sparse.VarLenTensor.layout_from_seqlen(lengths)
    if coords is None:
        return sparse.VarLenTensor(feats, layout)
    item = torch.from_numpy(np.arange(len(lengths)).repeat(lengths)).to(coords.device)
    located = torch.cat([item[:, None], coords.long()], dim=1)
    voxels = sparse.SparseTensor(feats, located.to(feats.device), layout)
    for arguments in neighbor_maps:
        sparse.neighbor_map(voxels, **arguments)
    return voxels
