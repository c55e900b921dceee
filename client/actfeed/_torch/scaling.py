"""Normalising and casting activations, with no finite value lost on the way."""

import math

import torch

from actfeed._core.scaling import ScalingPlan, largest


class Scaling:
    """Carries out a plan on tensors."""

    def __init__(self, plan: ScalingPlan, device: torch.device | None) -> None:
        self.plan = plan
        self._dtype, self._work = getattr(torch, plan.dtype), getattr(torch, plan.work)
        self._shift, self._scale = (
            None if values is None else torch.from_numpy(values).to(device)
            for values in (plan.shift, plan.scale)
        )

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if not self.plan.checks or _within(rows, self.plan.safe):
            rows = rows if self._scale is None else self._scaled(rows.to(self._work))
            return rows if rows.dtype == self._dtype else rows.to(self._dtype)
        scaled = self._scaled(rows.to(self._work, copy=True))
        result = scaled.to(self._dtype)
        if not _within(scaled, largest(self.plan.dtype)):
            self._require_none_lost(rows.to(self._work), scaled, result.to(self._work))
        return result

    def _scaled(self, rows: torch.Tensor) -> torch.Tensor:
        """In place, because the batch is this thread's own."""
        if self._shift is not None:
            rows -= self._shift
        if self._scale is not None:
            rows *= self._scale
        return rows

    def _require_none_lost(
        self, stored: torch.Tensor, scaled: torch.Tensor, result: torch.Tensor
    ) -> None:
        info = torch.finfo(self._dtype)
        # torch clamps to float8_e4m3fn's range, so a finite result can be far from its value too.
        rounds_down = info.max + info.eps * 2.0 ** (math.frexp(info.max)[1] - 2)
        lost = ~result.isfinite() | (scaled.abs() > min(rounds_down, largest(self.plan.work)))
        lost &= stored.isfinite()
        if lost.any():
            place = tuple(lost.nonzero()[0].tolist())
            raise self.plan.overflow_error(place, float(stored[place]), float(scaled[place]))


def _within(values: torch.Tensor, bound: float) -> bool:
    """False if there is a NaN."""
    if values.is_meta or not values.numel():
        return True
    low, high = (values.half() if values.element_size() == 1 else values).aminmax()
    return -bound <= float(low) and float(high) <= bound
