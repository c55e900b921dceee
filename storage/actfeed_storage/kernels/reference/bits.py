"""Counting and finding the set bits of a bitmap."""

from typing import NamedTuple

import numpy as np

from actfeed_storage.base.dtypes import Ids, Words
from actfeed_storage.kernels.reference.checks import check_indices, check_lengths

_PIECE = 1 << 18
_MARK_BITS = 10
_EACH_BYTE = np.uint64(0x0101_0101_0101_0101)
_HIGH_BITS = np.uint64(0x8080_8080_8080_8080)
# _NTH_BIT[byte, n] is the place of the byte's n-th set bit.
_NTH_BIT = np.argsort(
    np.unpackbits(~np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"),
    axis=1,
    kind="stable",
)


class Bits(NamedTuple):
    """Bit `r % 64` of word `r // 64` is row `r`."""

    words: Words
    before: Ids
    """The set bits before each word, and then all of them."""
    marks: Ids
    """The word that holds every 1,024th set bit, which narrows a search to a few words."""

    @classmethod
    def of(cls, words: Words) -> "Bits":
        before = np.zeros(len(words) + 1, np.int64)
        for start in range(0, len(words), _PIECE):
            before[start + 1 :][:_PIECE] = _popcount(words[start : start + _PIECE])
        np.cumsum(before, out=before)
        marked = np.arange((before[-1] >> _MARK_BITS) + 2) << _MARK_BITS
        return cls(words, before, before.searchsorted(marked, "right") - 1)


def rank_bits(bits: Bits, rows: Ids, out: Ids, /) -> None:
    """`out` becomes the number of set bits before each of `rows`, which may lie past the end."""
    check_indices(rows, 1 << 63)
    check_lengths(rows, out)
    words, before, _ = bits
    word, bit = np.minimum(rows >> 6, len(words) - 1), (rows & 63).view(np.uint64)
    below = words[word] & ((np.uint64(1) << bit) - np.uint64(1))
    out[:] = np.where(rows < 64 * len(words), before[word] + _popcount(below), before[-1])


def select_bits(bits: Bits, ranks: Ids, out: Ids, /) -> None:
    """`out` becomes the rows of the set bits that have these ranks."""
    check_indices(ranks, int(bits.before[-1]))
    check_lengths(ranks, out)
    for start in range(0, len(ranks), _PIECE):
        out[start : start + _PIECE] = _select(bits, ranks[start : start + _PIECE])


def _select(bits: Bits, ranks: Ids) -> Ids:
    word = np.searchsorted(bits.before, ranks, side="right") - 1
    held, nth = bits.words[word], (ranks - bits.before[word]).view(np.uint64)
    # Compare `nth` with the running count after each of the word's 8 bytes, all at once.
    running = _byte_counts(held) * _EACH_BYTE
    passed = (((nth * _EACH_BYTE) | _HIGH_BITS) - running) & _HIGH_BITS
    shift = ((passed >> np.uint64(7)) * _EACH_BYTE) >> np.uint64(56) << np.uint64(3)
    nth -= (running << np.uint64(8) >> shift) & np.uint64(0xFF)
    bit = _NTH_BIT[((held >> shift) & np.uint64(0xFF)).view(np.int64), nth.view(np.int64)]
    rows: Ids = 64 * word + shift.view(np.int64) + bit
    return rows


def _byte_counts(words: Words) -> Words:
    """Each byte replaced by its number of set bits."""
    pairs = words - ((words >> np.uint64(1)) & np.uint64(0x5555_5555_5555_5555))
    twos = np.uint64(0x3333_3333_3333_3333)
    nibbles = (pairs & twos) + ((pairs >> np.uint64(2)) & twos)
    counts: Words = (nibbles + (nibbles >> np.uint64(4))) & np.uint64(0x0F0F_0F0F_0F0F_0F0F)
    return counts


def _popcount(words: Words) -> Ids:
    return ((_byte_counts(words) * _EACH_BYTE) >> np.uint64(56)).view(np.int64)
