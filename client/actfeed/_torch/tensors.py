"""Tensors over NumPy's memory, in every type that a store holds."""

import torch

from actfeed_storage.base.dtypes import DTYPES, Array, bits_name

_AS_BITS = {
    dtype: (DTYPES[bits_name(name)], getattr(torch, name))
    for name, dtype in DTYPES.items()
    if bits_name(name) != name
}
"""The types that `from_numpy` does not know."""


def to_torch(values: Array) -> torch.Tensor:
    """A tensor over the same memory, which keeps `values` alive."""
    if values.dtype not in _AS_BITS:
        return torch.from_numpy(values)
    bits, own = _AS_BITS[values.dtype]
    return torch.from_numpy(values.view(bits)).view(own)
