"""Tensors that `torch.distributed.checkpoint` saves and loads as pieces of a global one."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from actfeed._torch.tensors import to_torch

_Index = tuple[int, ...]


@torch.inference_mode(False)
def checkpointable(
    local: Any, global_shape: Sequence[int], per_piece: Mapping[str, Sequence[Sequence[int]]]
) -> torch.Tensor:
    """A tensor over the memory of `local` that carries the four fields of `Pieces`."""
    tensor = (local if isinstance(local, torch.Tensor) else to_torch(local)).detach()
    if not hasattr(dcp, "CheckpointableTensor"):
        tensor = tensor.as_subclass(_HookedTensor)
    # A checkpoint keeps one piece for each offset, so an empty one could displace its neighbour.
    kept = [index for index, sizes in enumerate(per_piece["local_sizes"]) if all(sizes)]
    vars(tensor)["global_shape"] = global_shape
    for name, values in per_piece.items():
        vars(tensor)[name] = tuple(values[index] for index in kept)
    return tensor


class _HookedTensor(torch.Tensor):
    """Before 2.14 torch ignores the fields, so this answers through the hooks made for DTensor."""

    global_shape: _Index
    global_offsets: tuple[_Index, ...]
    local_offsets: tuple[_Index, ...]
    local_sizes: tuple[_Index, ...]

    # What is computed from it is a plain tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        pairs = zip(self.global_offsets, self.local_sizes, strict=True)
        return [ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, sizes in pairs]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        properties, shape = TensorProperties.create_from_tensor(self), torch.Size(self.global_shape)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        piece = self.global_offsets.index(tuple(index.offset or ()))
        pairs = zip(self.local_offsets[piece], self.local_sizes[piece], strict=True)
        return self[tuple(slice(start, start + size) for start, size in pairs)]

    def size(self, dim: Any = None) -> Any:
        """The global shape for the load planner, and the local one for every other caller.

        Only the caller tells them apart. The planner compares `size()` with the saved shape before
        it calls any hook, while `async_save` rebuilds the tensor from `size()` and its storage.
        DTensor escapes this by being global everywhere, but a marked batch must stay the local
        tensor, as on 2.14. `torch.Size` cannot be subclassed to equal both shapes.

        Only releases before 2.14 get here, and a miss is torch's "Size mismatch" error.
        """
        if sys._getframe(1).f_code is create_default_local_load_plan.__code__:
            return torch.Size(self.global_shape)
        return self.shape if dim is None else super().size(dim)

    def new_empty(self, *args: Any, **options: Any) -> "_HookedTensor":
        """`async_save` and `deepcopy` build their copy from this, and then add the fields."""
        return super().new_empty(*args, **options).as_subclass(_HookedTensor)
