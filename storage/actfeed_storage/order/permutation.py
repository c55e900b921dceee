"""Keyed permutations of `range(n)`, from integer arithmetic that no library version can change."""

import threading

import cachetools
import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.kernels import loops
from actfeed_storage.kernels.hashing import GOLDEN, mix_one
from actfeed_storage.kernels.loops import TABLE_SIZE
from actfeed_storage.order.runs import expand_runs


def derive_key(*numbers: int) -> int:
    """One key from several numbers. They are mixed, so (seed 1, epoch 0) is not (0, 1)."""
    key = 0
    for number in numbers:
        key = mix_one(((key + int(GOLDEN)) ^ int(number)) % (1 << 64))
    return key


class Permutation:
    """Up to 2**20 values are sorted by random keys, which is uniform even for tiny `n`.

    More go through a Feistel network, which needs no memory and can start anywhere.
    """

    def __init__(self, n: int, key: int) -> None:
        self.n = n
        self._key = key

    def __call__(self, places: Ids) -> Ids:
        """The values at `places`."""
        if self.n <= TABLE_SIZE:
            return _table(self.n, self._key)[places].astype(np.int64)
        return self._walk(places, inverse=False)

    def inverse(self, values: Ids) -> Ids:
        """The places of `values`."""
        if self.n <= TABLE_SIZE:
            places = np.empty(self.n, np.int64)
            places[_table(self.n, self._key)] = np.arange(self.n)
            return places[values]
        return self._walk(values, inverse=True)

    def deal(self, values: Ids, starts: Ids, counts: Ids, targets: Ids, out: Ids) -> None:
        """Permute `n` values, and write each run of the result to `out` from its target on."""
        if self.n <= TABLE_SIZE:
            loops.deal_runs(values, _table(self.n, self._key), starts, counts, targets, out)
        else:
            out[expand_runs(targets, counts)] = values[self(expand_runs(starts, counts))]

    def _walk(self, inputs: Ids, *, inverse: bool) -> Ids:
        outputs = np.empty(len(inputs), np.int64)
        loops.permute_some(self.n, self._key, inverse, inputs, outputs)
        return outputs


def forget_tables() -> None:
    """Give back the memory of the permutations that were kept for reuse."""
    _table.cache_clear()


# Shared by all feeds and fixed in size, so it grows with neither data nor clients.
@cachetools.cached(
    cachetools.LRUCache(12 << 20, getsizeof=lambda table: table.nbytes + 512), lock=threading.Lock()
)
def _table(n: int, key: int) -> NDArray[np.uint32]:
    table = np.empty(n, np.uint32)
    loops.permute_all(key, table)
    return table
