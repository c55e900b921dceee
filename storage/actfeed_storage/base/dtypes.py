"""The element types that a store can hold, by the names that torch and NumPy give them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

Array = NDArray[Any]
Ids = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]

# For each float type, the smallest bit pattern (sign aside) that is an infinity or a NaN.
_FIRST_NONFINITE = {
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7C,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_UNKNOWN_TO_ZARR = ("bfloat16", "float8_e4m3fn", "float8_e5m2")

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name) if name in _UNKNOWN_TO_ZARR else name)
    for name in (*_FIRST_NONFINITE, *_INTEGERS, "bool")
}


def is_float(name: str) -> bool:
    return name in _FIRST_NONFINITE


def bits_name(name: str) -> str:
    """The type under which Zarr and plain NumPy carry `name`: itself, or unsigned bits."""
    return f"uint{8 * DTYPES[name].itemsize}" if name in _UNKNOWN_TO_ZARR else name


def float_name(dtype: object, what: str = "dtype") -> str:
    """The name of a float type given as text, a NumPy type or a torch type."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if not is_float(name):
        raise InvalidArgumentError(
            f"{option(what)} {name!r} is not a floating-point type; "
            f"use one of {', '.join(_FIRST_NONFINITE)}"
        )
    return name


def as_bytes(values: Array) -> Bytes:
    """A C-contiguous array as `[rows, row bytes]`, sharing its memory."""
    row_size = values.size // len(values) if len(values) else 0
    return values.reshape(len(values), row_size).view(np.uint8)


def first_nonfinite_row(values: Array, bound: float | None = None) -> int | None:
    """The first row of a C-contiguous array that holds a NaN or an infinity.

    With a `bound`, any value that is at least so large counts as infinite.
    """
    limit = _FIRST_NONFINITE.get(values.dtype.name)
    if limit is None or not values.size:
        return None
    # Two integer maxima are many times faster than isfinite on 8- and 16-bit floats.
    size = values.dtype.itemsize
    if bound:
        with np.errstate(over="ignore"):
            limit = int(np.array(bound).astype(values.dtype).view(f"u{size}"))
    sign = 1 << (8 * size - 1)
    bits = as_bytes(values).view(f"u{size}")
    if int(bits.view(f"i{size}").max()) < limit and int(bits.max()) < sign + limit:
        return None
    return int(((bits & (sign - 1)) >= limit).any(axis=1).argmax())
