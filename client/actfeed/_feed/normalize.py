"""Scaling activations by their moments."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from actfeed._feed.arguments import warn
from actfeed._remote.source import Source
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.dtypes import DTYPES
from actfeed_storage.moments import Moments
from actfeed_storage.selection import Prefix
from actfeed_storage.store import listing

MODES = ("unit_mean_squared_norm", "mean_norm_sqrt_d", "standardize")

_EXACT_BYTES = 1 << 30
_SAMPLE_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class Factors:
    """A normalised row is `(row - shift) * scale`. Both are float64, and broadcast to a row."""

    shift: torch.Tensor
    scale: torch.Tensor

    @classmethod
    def from_moments(cls, moments: Moments, mode: str) -> "Factors":
        """The factors that `normalize=mode` takes from these moments."""
        _check_mode(mode)
        if mode == "standardize":
            shift, spread = moments.mean, np.sqrt(moments.variance)
        else:
            spread = np.sqrt(moments.mean_squared_norm)
            if mode == "mean_norm_sqrt_d":
                spread = moments.mean_norm / math.sqrt(moments.mean.shape[-1])
            shift, spread = np.zeros(()), spread[..., None] if np.ndim(spread) else spread
        if not np.isfinite(spread).all():
            raise InvalidArgumentError(
                "cannot normalize rows that hold NaN or infinity; leave them out with where="
            )
        # What never varies is left unscaled.
        return cls(_float64(shift), _float64(1 / np.where(spread > 0, spread, 1)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Factors):
            return False
        pairs = zip(self._to_state().values(), other._to_state().values(), strict=True)
        return all(np.array_equal(mine, theirs, equal_nan=True) for mine, theirs in pairs)

    def _to_state(self) -> dict[str, Any]:
        return {"shift": self.shift.tolist(), "scale": self.scale.tolist()}

    @classmethod
    def _from_state(cls, state: Mapping[str, Any]) -> "Factors":
        return cls(_float64(state["shift"]), _float64(state["scale"]))


Normalize = str | Mapping[str, Factors] | None


def activation_arrays(info: pb.FeedInfo) -> dict[str, tuple[int, ...]]:
    """The row shape of each activation array that a feed reads."""
    return {
        name: tuple(output.row_shape[spec.stacked :])
        for spec, output in zip(info.spec.outputs, info.outputs, strict=True)
        for name in spec.arrays
        if output.activation
    }


def resolve_factors(
    normalize: Normalize, source: Source, store: pb.StoreInfo
) -> dict[str, Factors]:
    if normalize is None:
        return {}
    shapes = activation_arrays(source.info)
    if not shapes:
        raise InvalidArgumentError("normalize needs a floating-point activation array in arrays=")
    if isinstance(normalize, Mapping):
        return {name: _given(normalize, name, shape) for name, shape in shapes.items()}
    _check_mode(normalize)
    return {
        name: Factors.from_moments(default_moments(source, store, name), normalize)
        for name in shapes
    }


def default_moments(source: Source, store: pb.StoreInfo, name: str) -> Moments:
    """Exact or sampled by the array and the selected rows alone, never by what is cached."""
    row_bytes = next(
        math.prod(output.row_shape[spec.stacked :]) * DTYPES[output.dtype].itemsize
        for spec, output in zip(source.spec.outputs, source.info.outputs, strict=True)
        if name in spec.arrays
    )
    source = source.of_rows()
    rows, sample = source.info.rows, 0
    if rows * row_bytes > _EXACT_BYTES:
        if rows not in store.commits or source.info.selection != Prefix(rows).digest:
            sample = _SAMPLE_ROWS
        elif gathered := source.moments(name, cached_only=True):
            return gathered
        else:
            warn(
                f"the store lacks its writer's moments of {name!r} over {rows:,} rows, so those "
                "rows are read once, now; to open sooner, give normalize= the "
                f"Factors.from_moments of a feed's moments(sample={_SAMPLE_ROWS})"
            )
    moments = source.moments(name, sample)
    assert moments is not None
    return moments


@torch.inference_mode(False)
def _float64(values: Any) -> torch.Tensor:
    """A plain tensor, whatever torch's defaults and modes are."""
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().clone()


def _given(factors: Mapping[str, Factors], name: str, shape: tuple[int, ...]) -> Factors:
    found = factors.get(name)
    if not isinstance(found, Factors):
        raise InvalidArgumentError(
            f"normalize has no Factors for array {name!r}, only keys {listing(map(str, factors))}; "
            "pass the `factors` of a feed that reads it and has a normalize= of its own"
        )
    parts = [_float64(found.shift), _float64(found.scale)]
    for part in parts:
        sizes = zip(part.shape[::-1], shape[::-1], strict=False)
        if part.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
            raise InvalidArgumentError(
                f"the factors for {name!r} have shape {list(part.shape)}, but its rows have "
                f"shape {list(shape)}; take them from a feed of the same array"
            )
    return Factors(*parts)


def _check_mode(mode: object) -> None:
    if mode not in MODES:
        raise InvalidArgumentError(
            f"normalize ({mode!r}) must be one of {listing(MODES)}, or another feed's `factors`"
        )
