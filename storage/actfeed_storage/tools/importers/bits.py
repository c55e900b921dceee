"""Reads floats that were saved as integers or raw bytes, for want of their own type."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import DTYPES
from actfeed_storage.tools.importers.deferred import Tensor

LIKELY_TYPES = {1: "float8_e4m3fn", 2: "bfloat16"}
"""By their size, the types that are most often saved so."""


def holds_bits(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "iu" or (dtype.type is np.void and not dtype.names))


def can_be_viewed(dtype: np.dtype[Any], view_as: str) -> bool:
    return holds_bits(dtype) and dtype.itemsize == DTYPES[view_as].itemsize


def viewed(values: Tensor, view_as: str | None) -> Tensor:
    """`values` as that type if they could be its bits, and otherwise as they are."""
    if view_as and can_be_viewed(values.dtype, view_as):
        return values.view(DTYPES[view_as])
    return values


def on_bits(view_as: str | None, applied: bool, perhaps_bits: Collection[str]) -> Iterator[str]:
    """Notes. `perhaps_bits` are the 16-bit integer arrays of a source that has no floats."""
    if view_as and not applied:
        yield (
            f"{option('view_as=')} has no effect: no activations are integers or raw bytes of "
            f"the size of {view_as}"
        )
    if perhaps_bits:
        flag = option('view_as="bfloat16"')
        yield (
            f"the values of {listing(perhaps_bits)} are 16-bit integers; if they are the bits of "
            f"bfloat16, pass {flag}"
        )
