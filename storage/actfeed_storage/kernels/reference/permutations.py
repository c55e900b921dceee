"""The two keyed permutations. Saved feed states rest on every bit of them."""

import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Ids, Words
from actfeed_storage.kernels.hashing import FIRST_FACTOR, GOLDEN, SECOND_FACTOR, mix
from actfeed_storage.kernels.reference.checks import check_indices, check_lengths

TABLE_SIZE = 1 << 20
_ROUNDS = 6
_PIECE = 1 << 14  # Keeps a round's temporaries in the processor's cache.


def permute_all(key: int, out: NDArray[np.uint32], /) -> None:
    """`out` becomes `range(len(out))`, sorted by random draws."""
    if len(out) > TABLE_SIZE:
        raise ValueError("a table holds at most 2**20 values")
    low = np.uint64(TABLE_SIZE - 1)
    words = _draws(len(out), key)
    words &= ~low
    words |= np.arange(len(out), dtype=np.uint32)
    words.sort()
    words &= low
    out[:] = words


def permute_some(n: int, key: int, inverse: bool, inputs: Ids, out: Ids, /) -> None:
    """`out` becomes `inputs` under a Feistel network's permutation of `range(n)`.

    The network permutes a power of two, so it is applied until a value falls below `n`.
    """
    if n < 3:
        raise ValueError("the network needs 3 values or more")
    check_indices(inputs, n)
    check_lengths(inputs, out)
    keys, rounds = _draws(_ROUNDS, key), range(_ROUNDS)[:: -1 if inverse else 1]
    for start in range(0, len(inputs), _PIECE):
        piece = _network(n, inputs[start : start + _PIECE].astype(np.uint64), keys, rounds)
        outside = np.flatnonzero(piece >= np.uint64(n))
        while len(outside):
            piece[outside] = again = _network(n, piece[outside], keys, rounds)
            outside = outside[again >= np.uint64(n)]
        out[start : start + _PIECE] = piece.view(np.int64)


def _network(n: int, words: Words, keys: Words, rounds: range) -> Words:
    bits = (n - 1).bit_length()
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


def _draws(count: int, key: int) -> Words:
    words = np.arange(1, count + 1, dtype=np.uint64)
    words *= GOLDEN
    words += np.uint64(key)
    return mix(words)
