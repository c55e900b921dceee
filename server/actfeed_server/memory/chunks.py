"""Which chunks are in memory, and which go first when room is needed."""

import itertools
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from actfeed_server.memory.pool import Pool, chunk_cost
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.format.arrays import ArrayInfo


@dataclass(frozen=True)
class Want:
    """Ascending chunks of one array of `rows` rows. Feeds with equal `key`s share them."""

    key: Hashable
    info: ArrayInfo
    rows: int
    chunks: Ids
    costly: bool = False
    """Reading one again takes many times its size, so it is evicted after all the others."""
    _found: dict[object, Ids] = field(default_factory=dict, init=False, compare=False)

    @property
    def nbytes(self) -> int:
        return len(self.chunks) * chunk_cost(self.info)

    def keys(self) -> Ids:
        """An edge chunk is cached for one row count, so its padding is never taken for rows."""
        return np.where(self.chunks == self.rows // self.info.chunk_rows, -self.rows, self.chunks)

    def slots_in(self, pool: Pool) -> Ids:
        """The slot of each chunk, or -1. Taking one lease asks for them several times."""
        if pool.layout not in self._found:
            self._found.clear()
            self._found[pool.layout] = pool.find(self.keys())
        return self._found[pool.layout].copy()


class Pinned(NamedTuple):
    pool: Pool
    slots: Ids
    hits: int
    costly: bool


class _Cohort(NamedTuple):
    """Slots that were released together. A slot used again since has a later `released_at`."""

    pool: Pool
    slots: Ids
    released_at: int

    def evictable(self) -> Ids:
        pool, slots = self.pool, self.slots
        stale: Ids = slots[(pool.released_at[slots] == self.released_at) & (pool.pins[slots] == 0)]
        return stale


class ChunkCache:
    """Evicts the chunks released longest ago. Every method needs `lock`."""

    def __init__(self, lock: threading.Lock) -> None:
        self._lock = lock
        self._current: dict[Hashable, Pool] = {}
        self._pools: set[Pool] = set()  # Also those that a larger pool has replaced.
        # By whether they are costly, and then in the order of their release.
        self._cohorts: tuple[deque[_Cohort], ...] = (deque(), deque())
        self._listed = 0
        self._clock = itertools.count(1)
        self.evictions = 0

    @property
    def resident_bytes(self) -> int:
        return sum(pool.resident * pool.cost for pool in self._pools)

    @property
    def pinned_bytes(self) -> int:
        return sum(pool.pinned * pool.cost for pool in self._pools)

    def pinned_bytes_after(self, wants: Sequence[Want], limit: int, less: Sequence[Pinned]) -> int:
        """What would be pinned if `less` were released and `wants` were pinned."""
        total = self.pinned_bytes
        released: dict[Pool, Ids] = {}
        for pool in {pinned.pool for pinned in less}:
            slots, counts = np.unique(
                np.concatenate([p.slots for p in less if p.pool is pool]), return_counts=True
            )
            released[pool] = slots[pool.pins[slots] == counts]
            total -= len(released[pool]) * pool.cost
        for want in wants:
            total += want.nbytes
            found, slots = self._find(want, limit)
            if found:
                held = slots[(slots >= 0) & (found.pins[slots] > 0)]
                total -= len(np.setdiff1d(held, released.get(found, []), True)) * found.cost
        return total

    def pin(self, wants: Sequence[Want], room: int, limit: int) -> list[Pinned]:
        """Give each chunk a slot and pin it, evicting others to stay within `room` bytes."""
        found = []
        for want in wants:
            pool, slots = self._find(want, limit)
            pool = pool or self._new_pool(want, limit)
            pool.pin(slots[slots >= 0])
            found.append((pool, slots))
            room -= int(np.count_nonzero(slots < 0)) * pool.cost
        self._evict_to(room)
        pinned = []
        for want, (pool, slots) in zip(wants, found, strict=True):
            missing = slots < 0
            slots[missing] = pool.assign(want.keys()[missing])
            pool.pin(slots[missing])
            pinned.append(Pinned(pool, slots, pool.count_filled(slots), want.costly))
        self._trim()
        return pinned

    def unpin(self, pinned: Pinned) -> None:
        pool = pinned.pool
        if len(slots := pool.unpin(pinned.slots)):
            pool.released_at[slots] = now = next(self._clock)
            self._cohorts[pinned.costly].append(_Cohort(pool, slots, now))
            self._listed += len(slots)
        # A store that fits in memory is never evicted, and would lengthen the list for ever.
        if self._listed > 2 * sum(pool.resident for pool in self._pools):
            self._cohorts = tuple(map(_pruned, self._cohorts))
            self._listed = sum(len(c.slots) for cohorts in self._cohorts for c in cohorts)

    def shrink(self, room: int) -> None:
        """Evict until the cache takes at most `room` bytes, or holds only pinned chunks."""
        self._evict_to(room)
        self._trim()

    def _find(self, want: Want, limit: int) -> tuple[Pool | None, Ids]:
        """The array's pool and the chunks' slots; no pool if the array has outgrown it."""
        if pool := self._current.get(want.key):
            slots = want.slots_in(pool)
            needed = pool.resident + int(np.count_nonzero(slots < 0))
            if min(needed, limit // pool.cost) <= pool.capacity:
                return pool, slots
        return None, np.full(len(want.chunks), -1)

    def _new_pool(self, want: Want, limit: int) -> Pool:
        info = want.info
        growth = 0 if want.costly else want.rows // info.chunk_rows + 16  # The store may grow.
        capacity = min(limit // chunk_cost(info), want.rows // info.chunk_rows + growth)
        pool = self._current[want.key] = Pool(want.key, info, capacity, self._lock)
        self._pools.add(pool)
        return pool

    def _evict_to(self, room: int) -> None:
        excess = self.resident_bytes - room
        while excess > 0 and (cohorts := next(filter(None, self._cohorts), None)):
            cohort = cohorts.popleft()
            slots, rest = np.split(cohort.evictable(), [-(-excess // cohort.pool.cost)])
            if len(rest):
                cohorts.appendleft(cohort._replace(slots=rest))
            cohort.pool.evict(slots)
            self._listed -= len(cohort.slots) - len(rest)
            self.evictions += len(slots)
            excess -= len(slots) * cohort.pool.cost

    def _trim(self) -> None:
        for pool in list(self._pools):
            pool.trim()
            if not pool.resident:
                self._pools.remove(pool)
                if self._current.get(pool.key) is pool:
                    del self._current[pool.key]


def _pruned(cohorts: deque[_Cohort]) -> deque[_Cohort]:
    current = (cohort._replace(slots=cohort.evictable()) for cohort in cohorts)
    return deque(cohort for cohort in current if len(cohort.slots))
