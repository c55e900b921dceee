"""`actfeed.Factors`: the core's factors, as tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from actfeed._core.factors import NumpyFactors
from actfeed_storage.derived.moments import Moments


@dataclass(frozen=True, eq=False)
class Factors:
    """A normalised row is `(row - shift) * scale`. Both are float64, and broadcast to a row."""

    shift: torch.Tensor
    scale: torch.Tensor

    @classmethod
    def from_moments(cls, moments: Moments, mode: str) -> "Factors":
        """The factors that `normalize=mode` takes from these moments."""
        factors: Factors = tensor_factors(NumpyFactors.from_moments(moments, mode))
        return factors

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factors) and NumpyFactors.of(self) == NumpyFactors.of(other)


@torch.inference_mode(False)
def tensor_factors(factors: NumpyFactors | Mapping[str, Any]) -> Any:
    """A copy as `Factors`, or as a dict of them, whatever torch's defaults and modes are."""
    if isinstance(factors, Mapping):
        return {name: tensor_factors(each) for name, each in factors.items()}
    return Factors(torch.from_numpy(factors.shift.copy()), torch.from_numpy(factors.scale.copy()))
