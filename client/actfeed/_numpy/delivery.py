"""From a store's arrays to what a `NumpyFeed`'s caller gets: the same, scaled and cast."""

from typing import Any

import numpy as np

from actfeed._core.scaling import ScalingPlan
from actfeed._core.store import StoreSource
from actfeed_storage.base.dtypes import DTYPES, Array, Ids, first_nonfinite_row


class Delivery:
    """What a store's source is mapped with. It runs on the thread that receives the batches."""

    expands = False

    def __init__(self, source: StoreSource) -> None:
        self._keys = source.request.outputs.keys
        self._plans = source.scaling_plans()
        self.copies = any(plan and plan.copies for plan in self._plans)

    def __call__(self, arrays: list[Array], lengths: Ids | None) -> Any:
        values = [
            _scaled(rows, plan) if plan and plan.copies else rows
            for rows, plan in zip(arrays, self._plans, strict=False)
        ]
        batch = values[0] if self._keys is None else dict(zip(self._keys, values, strict=True))
        return batch if lengths is None else (batch, lengths)


@np.errstate(over="ignore", invalid="ignore")
def _scaled(rows: Array, plan: ScalingPlan) -> Array:
    scaled = rows.astype(plan.work)
    if plan.shift is not None:
        scaled -= plan.shift
    if plan.scale is not None:
        scaled *= plan.scale
    result = scaled.astype(DTYPES[plan.dtype], copy=False)
    if plan.checks and first_nonfinite_row(result) is not None:
        lost = np.argwhere(np.isfinite(rows) & ~np.isfinite(result))
        if len(lost):
            place = tuple(lost[0])
            raise plan.overflow_error(place, float(rows[place]), float(scaled[place]))
    return result
