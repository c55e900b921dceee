"""A column's exact quantile in fixed memory: each pass over it settles 16 more bits."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np

from actfeed_storage.base.dtypes import DTYPES, Array, Ids, first_nonfinite_row, is_float
from actfeed_storage.derived.where.parse import Number

_DIGIT_BITS = 16


def quantile_passes(dtype: str) -> int:
    return -(-8 * DTYPES[dtype].itemsize // _DIGIT_BITS)


def quantile(dtype: str, level: Number, scan: Callable[[], Iterable[Array]]) -> Number:
    """Of the values that `scan` yields, NaNs aside. NaN if there are none.

    Between two values it is interpolated linearly, as NumPy does by default.
    """
    width = 8 * DTYPES[dtype].itemsize
    digit_bits = min(width, _DIGIT_BITS)
    # For the values on either side: the leading bits known so far, and the rank among sharers.
    targets = [(0, 0), (0, 0)]
    for known in range(0, width, digit_bits):
        counts = {prefix: np.zeros(1 << digit_bits, np.int64) for prefix, _ in targets}
        for values in scan():
            if first_nonfinite_row(values) is not None:
                values = values[~np.isnan(values)]
            _count_digits(values.view(f"u{width // 8}"), known, digit_bits, counts)
        if not known:
            if not (total := int(counts[0].sum())):
                return math.nan
            exact = (total - 1) * Fraction(repr(level))  # So that 0.1 is a tenth.
            targets = [(0, math.floor(exact)), (0, math.ceil(exact))]
        for index, (prefix, rank) in enumerate(targets):
            digits = _ascending_digits(dtype, prefix, known, digit_bits)
            through = np.cumsum(counts[prefix][digits])
            place = int(np.searchsorted(through, rank, side="right"))
            before = int(through[place - 1]) if place else 0
            targets[index] = (prefix << digit_bits | int(digits[place]), rank - before)
    sides = np.array([bits for bits, _ in targets], f"u{width // 8}").view(DTYPES[dtype])
    low, high = map(float if is_float(dtype) else int, sides)
    if math.isinf(low) or math.isinf(high):
        return low + high
    value = Fraction(low) + (Fraction(high) - Fraction(low)) * (exact % 1)
    # A float would round a large integer.
    is_large = not is_float(dtype) and value.denominator == 1 and abs(value) > 1 << 53
    return int(value) if is_large else float(value)


def _count_digits(words: Array, known: int, digit_bits: int, counts: dict[int, Ids]) -> None:
    word = words.dtype.type
    unknown = 8 * words.itemsize - known
    for prefix, histogram in counts.items():
        sharers = words[words >> word(unknown) == word(prefix)] if known else words
        digits = (sharers >> word(unknown - digit_bits)).astype(np.uint16)
        found = np.bincount(digits)
        histogram[: len(found)] += found


def _ascending_digits(dtype: str, prefix: int, known: int, digit_bits: int) -> Ids:
    """The next digit's patterns, in the order of the values that they lead to."""
    digits = np.arange(1 << digit_bits)
    if known:
        return digits[::-1] if is_float(dtype) and prefix >> (known - 1) else digits
    positive, negative = np.split(digits, 2)
    if is_float(dtype):
        return np.concatenate([negative[::-1], positive])
    return np.concatenate([negative, positive]) if dtype.startswith("int") else digits
