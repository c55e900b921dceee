"""Tensors that cannot be mapped, and are read a block at a time as their rows are needed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actfeed_storage.base.dtypes import Array

_BLOCK_BYTES = 1 << 20

Places = tuple[Array, ...]
"""For each leading axis, the index of each wanted row. The first axis's never fall."""


@dataclass(frozen=True)
class Deferred:
    """As much of a NumPy array as an import needs."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    take: Callable[[Places], Array]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, dtype: np.dtype[Any]) -> "Deferred":
        return replace(self, dtype=dtype, take=lambda at: self.take(at).view(dtype))


Tensor = Array | Deferred


def deferred(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    read: Callable[[int, int], Array],
    chunk_entries: int = 1,
) -> Deferred:
    """`read` gives a range of the first axis, which the file keeps in chunks of `chunk_entries`."""
    chunk_bytes = chunk_entries * math.prod(shape[1:]) * dtype.itemsize
    step = chunk_entries * max(1, _BLOCK_BYTES // max(1, chunk_bytes))
    last: tuple[Places, Array] | None = None

    @functools.lru_cache(maxsize=1)
    def block(start: int) -> Array:
        return read(start, min(shape[0], start + step))

    def gather(at: Places) -> Array:
        rows = np.empty((len(at[0]), *shape[len(at) :]), dtype.newbyteorder("="))
        for start in (np.unique(at[0] // step) * step).tolist():
            part = slice(*np.searchsorted(at[0], [start, start + step]))
            rows[part] = block(start)[(at[0][part] - start, *(axis[part] for axis in at[1:]))]
        return rows

    def take(at: Places) -> Array:
        nonlocal last
        if last is None or last[0] is not at:  # Each of a tensor's layers asks for the same rows.
            last = at, gather(at)
        return last[1]

    return Deferred(shape, dtype.newbyteorder("="), take)


def rows_at(values: Tensor, at: Places) -> Array:
    return values.take(at) if isinstance(values, Deferred) else values[at]


def whole(values: Tensor) -> Array:
    return values.take((np.arange(values.shape[0]),)) if isinstance(values, Deferred) else values


def layer_of(values: Tensor, layer: int) -> Tensor:
    """One entry of the axis before the last."""
    if not isinstance(values, Deferred):
        return values[..., layer, :]
    shape = (*values.shape[:-2], values.shape[-1])
    return Deferred(shape, values.dtype, lambda at: values.take(at)[..., layer, :])
