"""Normalising and casting activations, with no finite value lost on the way."""

import math
from collections.abc import Mapping

import torch

from actfeed._torch.factors import Factors
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_proto.v1 import actfeed_pb2 as pb

_ROUNDING = 1 - 1e-6  # Room for the few roundings of a normalisation in float32.


class Scaling:
    """Normalises and casts one output of activations."""

    def __init__(
        self,
        spec: pb.Output,
        output: pb.ArrayInfo,
        factors: Mapping[str, Factors],
        dtype: torch.dtype | None,
        device: torch.device | None,
    ) -> None:
        stored = getattr(torch, output.dtype)
        self._names = list(spec.arrays)
        self._dtype = dtype or stored
        self.work = torch.float64 if torch.float64 in (stored, self._dtype) else torch.float32
        own = [factors[name] for name in spec.arrays if name in factors]
        scales = any(each.shift.any() or (each.scale != 1).any() for each in own)
        self.copies = scales or self._dtype != stored
        self._shift = self._scale = None
        self._safe = _largest(self._dtype)
        """No stored value up to this magnitude can overflow."""
        if scales:
            shape = tuple(output.row_shape[spec.stacked :])

            def per_value(parts: list[torch.Tensor]) -> torch.Tensor:
                whole = torch.stack([part.expand(shape) for part in parts])
                return whole.reshape(tuple(output.row_shape))

            scale = per_value([each.scale for each in own])
            shift = per_value([each.shift for each in own])
            if not _within(torch.stack([scale, shift]), _largest(self.work)):
                self.work = torch.float64
            self._scale = scale.to(device, self.work)
            self._shift = shift.to(device, self.work) if shift.any() else None
            room = (self._safe * _ROUNDING / scale.abs()).clamp(max=_largest(self.work))
            self._safe = float((room - shift.abs()).min()) if scale.isfinite().all() else -1.0
        self.checks = not _largest(stored) <= self._safe

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if not self.checks or _within(rows, self._safe):
            rows = rows if self._scale is None else self._scaled(rows.to(self.work))
            return rows if rows.dtype == self._dtype else rows.to(self._dtype)
        scaled = self._scaled(rows.to(self.work, copy=True))
        result = scaled.to(self._dtype)
        if not _within(scaled, _largest(self._dtype)):
            self._require_none_lost(rows.to(self.work), scaled, result.to(self.work))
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
        lost = ~result.isfinite() | (scaled.abs() > min(rounds_down, _largest(self.work)))
        lost &= stored.isfinite()
        if lost.any():
            place = tuple(lost.nonzero()[0].tolist())
            name = self._names[place[1] if len(self._names) > 1 else 0]
            value, remedy = f"{float(stored[place]):g}", ""
            if self._scale is not None:
                value += f", or {float(scaled[place]):g} once normalised"
                remedy = ", check the factors"
            raise InvalidArgumentError(
                f"array {name!r} holds {value}, which does not fit {info.dtype} "
                f"(at most {info.max:g}); give a wider {option('dtype=')}{remedy}, or leave such "
                f"rows out with {option('where=')}"
            )


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


def _within(values: torch.Tensor, bound: float) -> bool:
    """False if there is a NaN."""
    if values.is_meta or not values.numel():
        return True
    low, high = (values.half() if values.element_size() == 1 else values).aminmax()
    return -bound <= float(low) and float(high) <= bound
