"""What callers pass as arrays, as NumPy arrays with every bit kept."""

import sys
from typing import Any

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array, bits_name


def to_numpy(values: Any, what: str) -> Array:
    """A tensor on any device, an array or a list, sharing memory where it can."""
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported torch.
    if torch is None or not isinstance(values, torch.Tensor):
        try:
            return np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"{what} is not one array ({error}); stack or concatenate its parts"
            ) from error
    if hasattr(values, "device_mesh"):
        raise InvalidArgumentError(
            f"{what} is a DTensor; give its full_tensor(), or its local part as actfeed.Pieces"
        )
    name = str(values.dtype).removeprefix("torch.")
    if name not in DTYPES or values.layout != torch.strided or values.is_meta or values.is_nested:
        raise InvalidArgumentError(
            f"{what} is a {values.layout} tensor of type {name} on {values.device}; "
            f"give a dense tensor of one of {', '.join(DTYPES)}"
        )
    bits = values.detach().resolve_neg().view(getattr(torch, bits_name(name)))
    array: Array = bits.numpy(force=True).view(DTYPES[name])
    return array
