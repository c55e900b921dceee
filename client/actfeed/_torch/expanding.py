"""Expands quantised rows on a device, to the same bits as the kernel does on the host."""

from collections.abc import Sequence

import numpy as np
import torch

from actfeed_storage.kernels.loops import GROUP, SCALE_BYTES, Coding, stored_bytes


class Expansion:
    """For an output whose rows have `row_shape`, and a layer for each of `codings`."""

    def __init__(
        self, codings: Sequence[Coding], row_shape: Sequence[int], device: torch.device | None
    ) -> None:
        self._bits, self._dtype = codings[0].bits, getattr(torch, codings[0].dtype)
        self._row_shape = tuple(row_shape)
        centres = np.stack([coding.centre.reshape(-1) for coding in codings])
        self._layers, self._width = centres.shape
        grouped = _grouped(torch.from_numpy(centres), GROUP)
        self._centres = grouped.to(device)

    def __call__(self, stored: torch.Tensor) -> torch.Tensor:
        layers = stored.unflatten(1, (self._layers, stored_bytes(self._width, self._bits)))
        groups = _grouped(layers, stored_bytes(GROUP, self._bits))
        scales = groups[..., :SCALE_BYTES].contiguous().view(torch.bfloat16).float()
        codes = _unpacked(groups[..., SCALE_BYTES:], self._bits)
        # The product is exact, so it does not matter whether the device fuses it with the sum.
        values = codes.float().mul_(scales).add_(self._centres).flatten(2)[..., : self._width]
        return values.to(self._dtype).contiguous().view(len(stored), *self._row_shape)


def _grouped(values: torch.Tensor, size: int) -> torch.Tensor:
    """The last axis in groups of `size`, of which the last is filled up with zeros."""
    if spare := -values.shape[-1] % size:
        values = torch.nn.functional.pad(values, (0, spare))
    return values.reshape(*values.shape[:-1], values.shape[-1] // size, size)


def _unpacked(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The signed codes in the last axis. Each four fill a whole number of bytes."""
    if bits == 8:
        return packed.view(torch.int8)
    fours, codes = _grouped(packed, bits // 2), []
    for first in range(0, 4 * bits, bits):
        byte, shift = divmod(first, 8)
        field = fours[..., byte] >> shift
        if shift + bits > 8:
            field |= fours[..., byte + 1] << (8 - shift)
        codes.append((field << (8 - bits)).view(torch.int8) >> (8 - bits))
    return torch.stack(codes, dim=-1).flatten(-2)
