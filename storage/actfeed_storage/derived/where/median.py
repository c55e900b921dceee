"""A column's exact median in fixed memory: each pass over it settles 16 more bits."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from actfeed_storage.base.dtypes import DTYPES, Array, Ids, first_nonfinite_row, is_float
from actfeed_storage.derived.where.parse import Number

_DIGIT_BITS = 16


def median_passes(dtype: str) -> int:
    return -(-8 * DTYPES[dtype].itemsize // _DIGIT_BITS)


def median(dtype: str, scan: Callable[[], Iterable[Array]]) -> Number:
    """Of the values that `scan` yields, NaNs aside. NaN if there are none."""
    width = 8 * DTYPES[dtype].itemsize
    digit_bits = min(width, _DIGIT_BITS)
    # For the two middle values: the leading bits known so far, and the rank among their sharers.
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
            targets = [(0, (total - 1) // 2), (0, total // 2)]
        for index, (prefix, rank) in enumerate(targets):
            digits = _ascending_digits(dtype, prefix, known, digit_bits)
            through = np.cumsum(counts[prefix][digits])
            place = int(np.searchsorted(through, rank, side="right"))
            before = int(through[place - 1]) if place else 0
            targets[index] = (prefix << digit_bits | int(digits[place]), rank - before)
    middle = np.array([bits for bits, _ in targets], f"u{width // 8}").view(DTYPES[dtype])
    if is_float(dtype):
        low, high = map(float, middle)
        return low / 2 + high / 2 if math.isinf(low + high) else (low + high) / 2
    twice = int(middle[0]) + int(middle[1])
    # A float would round a large integer.
    return twice // 2 if abs(twice) > 1 << 54 and twice % 2 == 0 else twice / 2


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
