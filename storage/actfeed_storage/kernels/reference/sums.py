"""The sums from which an array's moments are worked out."""

import numpy as np

from actfeed_storage.base.dtypes import DTYPES, Bytes
from actfeed_storage.kernels.reference.quantized import VALUE_TYPES


def sum_rows(dtype: str, rows: Bytes, totals: Bytes, lengths: Bytes, /) -> None:
    """Add rows of one of `VALUE_TYPES` to `totals`. The last two tables hold float64 values.

    `totals` has three rows: an origin, the summed distances from it, and their summed squares.
    `lengths` gets each row's squared norms, one for each of the equal vectors that make it up.
    The order of the additions is not fixed, so the last bits may differ from the C's.
    """
    size, vectors = totals.shape[1] // 8, lengths.shape[1] // 8
    if (
        dtype not in VALUE_TYPES
        or (len(totals), len(lengths)) != (3, len(rows))
        or rows.shape[1] != size * DTYPES[dtype].itemsize
        or not vectors
        or size % vectors
    ):
        raise ValueError("the rows and their sums differ in type or shape")
    origin, sums, squares = totals.view(np.float64)
    values = rows.view(DTYPES[dtype]).astype(np.float64)
    parts = values.reshape(len(rows), vectors, size // vectors)
    lengths.view(np.float64)[:] = np.einsum("ijk,ijk->ij", parts, parts)
    values -= origin
    sums += values.sum(axis=0)
    squares += np.einsum("ij,ij->j", values, values)
