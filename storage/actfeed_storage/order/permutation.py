"""Keyed permutations of `range(n)`, from integer arithmetic that no library version can change."""

import threading

import cachetools
import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Ids, Words
from actfeed_storage.kernels.hashing import FIRST_FACTOR, GOLDEN, SECOND_FACTOR, mix

_TABLE_BITS = 20
_ROUNDS = 6
_PIECE = 1 << 14  # Keeps a round's temporaries in the processor's cache.


def derive_key(*numbers: int) -> int:
    """One key from several numbers. They are mixed, so (seed 1, epoch 0) is not (0, 1)."""
    key = np.zeros(1, np.uint64)
    for number in numbers:
        key = mix((key + GOLDEN) ^ np.uint64(number % (1 << 64)))
    return int(key[0])


class Permutation:
    """Up to 2**20 values are sorted by random keys, which is uniform even for tiny `n`.

    More go through a Feistel network, which needs no memory and can start anywhere.
    """

    def __init__(self, n: int, key: int) -> None:
        self.n = n
        self._key = key

    def __call__(self, places: Ids) -> Ids:
        """The values at `places`."""
        if self.n <= 1 << _TABLE_BITS:
            return _table(self.n, self._key)[places].astype(np.int64)
        return self._walk(places, range(_ROUNDS))

    def inverse(self, values: Ids) -> Ids:
        """The places of `values`."""
        if self.n <= 1 << _TABLE_BITS:
            places = np.empty(self.n, np.int64)
            places[_table(self.n, self._key)] = np.arange(self.n)
            return places[values]
        return self._walk(values, range(_ROUNDS)[::-1])

    def _walk(self, inputs: Ids, rounds: range) -> Ids:
        """The network permutes a power of two, so apply it until a value falls below `n`."""
        keys = _stream(_ROUNDS, self._key)
        outputs = np.empty(len(inputs), np.uint64)
        for start in range(0, len(inputs), _PIECE):
            piece = self._network(inputs[start : start + _PIECE].astype(np.uint64), keys, rounds)
            outside = np.flatnonzero(piece >= self.n)
            while len(outside):
                piece[outside] = again = self._network(piece[outside], keys, rounds)
                outside = outside[again >= self.n]
            outputs[start : start + _PIECE] = piece
        return outputs.view(np.int64)

    def _network(self, words: Words, keys: Words, rounds: range) -> Words:
        bits = (self.n - 1).bit_length()
        widths = (bits // 2, bits - bits // 2)
        halves = [words & np.uint64((1 << widths[0]) - 1), words >> np.uint64(widths[0])]
        for number in rounds:
            side = number % 2
            noise = halves[1 - side] + keys[number]
            noise *= FIRST_FACTOR
            noise ^= noise >> np.uint64(32)
            noise *= SECOND_FACTOR
            noise >>= np.uint64(64 - widths[side])
            halves[side] ^= noise
        joined: Words = halves[0] | (halves[1] << np.uint64(widths[0]))
        return joined


def _stream(count: int, key: int) -> Words:
    words = np.arange(1, count + 1, dtype=np.uint64)
    words *= GOLDEN
    words += np.uint64(key)
    return mix(words)


# Shared by all feeds and fixed in size, so it grows with neither data nor clients.
@cachetools.cached(
    cachetools.LRUCache(12 << 20, getsizeof=lambda table: table.nbytes + 512), lock=threading.Lock()
)
def _table(n: int, key: int) -> NDArray[np.uint32]:
    low = np.uint64((1 << _TABLE_BITS) - 1)
    words = _stream(n, key)
    words &= ~low
    words |= np.arange(n, dtype=np.uint32)
    words.sort()
    words &= low
    return words.astype(np.uint32)
