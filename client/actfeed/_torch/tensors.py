"""Tensors over NumPy's memory, in every type that a store holds."""

import torch

from actfeed_storage.base.dtypes import Array, bits_name


def to_torch(values: Array) -> torch.Tensor:
    """A tensor over the same memory, which keeps `values` alive."""
    name = values.dtype.name
    if bits_name(name) == name:
        return torch.from_numpy(values)
    return torch.from_numpy(values.view(bits_name(name))).view(getattr(torch, name))
