"""How one output of activations is to be normalised and cast, whichever library does it."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from actfeed._core.factors import NumpyFactors
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import DTYPES, Array

_ROUNDING = 1 - 1e-6  # Room for the few roundings of a normalisation in float32.


class ScalingPlan:
    """A row becomes `(row - shift) * scale` in the type `work`, and is then cast to `dtype`.

    `shift` and `scale` are None where they would change nothing.
    """

    def __init__(
        self,
        spec: pb.Output,
        output: pb.ArrayInfo,
        factors: Mapping[str, NumpyFactors],
        dtype: str | None,
    ) -> None:
        self._names = list(spec.arrays)
        self.dtype = dtype or output.dtype
        self.work = "float64" if "float64" in (output.dtype, self.dtype) else "float32"
        self.shift: Array | None = None
        self.scale: Array | None = None
        self.safe = largest(self.dtype)
        """No stored value up to this magnitude can overflow."""
        own = [factors[name] for name in spec.arrays if name in factors]
        if any(each.shift.any() or (each.scale != 1).any() for each in own):

            def per_value(parts: list[Array]) -> Array:
                shape = tuple(output.row_shape[spec.stacked :])
                whole = np.stack([np.broadcast_to(part, shape) for part in parts])
                return whole.reshape(output.row_shape)

            self._take(*(per_value([getattr(each, k) for each in own]) for k in ("shift", "scale")))
        self.copies = self.scale is not None or self.dtype != output.dtype
        self.checks = not largest(output.dtype) <= self.safe

    @np.errstate(all="ignore")
    def _take(self, shift: Array, scale: Array) -> None:
        if not np.abs([shift, scale]).max() <= largest(self.work):
            self.work = "float64"
        self.scale = scale.astype(self.work)
        self.shift = shift.astype(self.work) if shift.any() else None
        room = np.minimum(self.safe * _ROUNDING / np.abs(scale), largest(self.work))
        self.safe = float((room - np.abs(shift)).min()) if np.isfinite(scale).all() else -1.0

    def overflow_error(
        self, place: Sequence[int], stored: float, scaled: float
    ) -> InvalidArgumentError:
        """For the finite value at `place` in a batch, which would not be served as it is."""
        name = self._names[place[1] if len(self._names) > 1 else 0]
        value, remedy = f"{stored:g}", ""
        if self.scale is not None:
            value += f", or {scaled:g} once normalised"
            remedy = ", check the factors"
        return InvalidArgumentError(
            f"array {name!r} holds {value}, which does not fit {self.dtype} "
            f"(at most {largest(self.dtype):g}); give a wider {option('dtype=')}{remedy}, or "
            f"leave such rows out with {option('where=')}"
        )


def largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(DTYPES[dtype]).max)  # type: ignore[no-untyped-call]
