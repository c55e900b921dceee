"""A stable, seeded hash. Orders, splits and samples rest on it, so it can never change."""

import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Words

GOLDEN = np.uint64(0x9E37_79B9_7F4A_7C15)
FIRST_FACTOR = np.uint64(0xBF58_476D_1CE4_E5B9)
SECOND_FACTOR = np.uint64(0x94D0_49BB_1331_11EB)


def mix(words: Words) -> Words:
    """The SplitMix64 finaliser, in place: a bijection that spreads each bit over all 64."""
    words ^= words >> np.uint64(30)
    words *= FIRST_FACTOR
    words ^= words >> np.uint64(27)
    words *= SECOND_FACTOR
    words ^= words >> np.uint64(31)
    return words


def mix_one(word: int) -> int:
    """`mix` of one word, for which NumPy would take ten times as long."""
    word = (word ^ word >> 30) * int(FIRST_FACTOR) % (1 << 64)
    word = (word ^ word >> 27) * int(SECOND_FACTOR) % (1 << 64)
    return word ^ word >> 31


def unit_hash(words: Words, key: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each word, under a key from `derive_key`."""
    mixed = words * GOLDEN
    mixed += np.uint64(key)
    mix(mixed)
    mixed >>= np.uint64(11)
    fractions: NDArray[np.float64] = np.multiply(mixed.view(np.int64), 2.0**-53)
    return fractions
