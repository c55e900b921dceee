"""The cached chunks of one array, side by side, so that one call gathers across them."""

import contextlib
import itertools
import mmap
import threading
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.format.arrays import ArrayInfo

_ENTRY_BYTES = 160  # The bookkeeping for one chunk.
_HUGE_PAGES_FROM = 32 << 20  # A pool fills gradually, and its last huge page may be mostly unused.
_EMPTY, _LOADING, _READY = range(3)


def chunk_cost(info: ArrayInfo) -> int:
    return info.chunk_bytes + _ENTRY_BYTES


def map_memory(size: int, *, huge: bool = True) -> mmap.mmap:
    """Zeroed, page-aligned memory that takes no room until touched, and is freed at once."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    memory = mmap.mmap(-1, max(1, size), flags=flags)
    # With small pages each random row misses the TLB, and a disk gets each read in many pieces.
    if huge:
        _advise(memory, "MADV_HUGEPAGE")
    return memory


class Pool:
    """Slots of one chunk each. Every method needs the cache's lock, which `loaded` shares.

    A slot is *resident*, and charged to the budget, from `assign` to `evict`. While `pins` is
    above zero it keeps its chunk. Only the thread that `claim`ed a slot writes to it.
    """

    def __init__(self, key: Hashable, info: ArrayInfo, capacity: int, lock: threading.Lock) -> None:
        self.key = key
        self.capacity = capacity
        self.cost = chunk_cost(info)
        self.loaded = threading.Condition(lock)
        size = capacity * info.chunk_bytes
        self._memory = map_memory(size, huge=size >= _HUGE_PAGES_FROM)
        self.chunks: Bytes = np.frombuffer(self._memory, np.uint8).reshape(capacity, -1)
        self.rows: Bytes = self.chunks.reshape(-1, info.row_bytes)
        self.pins = np.zeros(capacity, np.int32)
        self.pinned = 0
        self.released_at = np.zeros(capacity, np.int64)
        self.layout = object()
        """Replaced whenever a chunk comes or goes, so that what `find` said is good until then."""
        self._slots: dict[int, int] = {}
        self._keys = np.zeros(capacity, np.int64)
        self._states = np.zeros(capacity, np.uint8)
        self._top = 0  # No slot from here on has been used.
        self._holes: list[int] = []  # Free, and given back to the system.
        self._evicted: list[int] = []  # Free, and still in memory until `trim`.

    @property
    def resident(self) -> int:
        return len(self._slots)

    def find(self, keys: Ids) -> Ids:
        """The slot of each chunk, or -1."""
        return np.fromiter(
            map(self._slots.get, keys.tolist(), itertools.repeat(-1)), np.int64, len(keys)
        )

    def assign(self, keys: Ids) -> Ids:
        """Empty slots for these chunks, reusing memory that is already mapped."""
        if len(keys):
            self.layout = object()
        taken: list[int] = []
        for free in (self._evicted, self._holes):
            keep = max(0, len(free) - (len(keys) - len(taken)))
            taken += free[keep:]
            del free[keep:]
        fresh = len(keys) - len(taken)
        taken += range(self._top, self._top + fresh)
        self._top += fresh
        slots = np.sort(np.array(taken, np.int64))
        self._slots.update(zip(keys.tolist(), slots.tolist(), strict=True))
        self._keys[slots] = keys
        self._states[slots] = _EMPTY
        return slots

    def pin(self, slots: Ids) -> None:
        self.pinned += int(np.count_nonzero(self.pins[slots] == 0))
        self.pins[slots] += 1

    def unpin(self, slots: Ids) -> Ids:
        """Returns the slots that nothing pins any more."""
        self.pins[slots] -= 1
        free: Ids = slots[self.pins[slots] == 0]
        self.pinned -= len(free)
        return free

    def evict(self, slots: Ids) -> None:
        self.layout = object()
        for key in self._keys[slots].tolist():
            del self._slots[key]
        self.released_at[slots] = 0
        self._evicted += slots.tolist()

    def trim(self) -> None:
        """Give the memory of evicted slots back to the system."""
        if not self._evicted:
            return
        self._holes += self._evicted
        self._evicted.clear()
        # While it may use huge pages here, the kernel fills the holes again to rebuild them.
        _advise(self._memory, "MADV_NOHUGEPAGE")
        holes = np.sort(self._holes)
        size, page = self.chunks.shape[1], mmap.PAGESIZE
        breaks = np.flatnonzero(np.diff(holes) > 1)
        starts = -(-holes[np.concatenate([[0], breaks + 1])] * size // page) * page
        stops = (holes[np.concatenate([breaks, [-1]])] + 1) * size // page * page
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            if start < stop:
                self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def count_filled(self, slots: Ids) -> int:
        """Those that hold their chunk or are being read. A lease may end before it reads any."""
        return int(np.count_nonzero(self._states[slots] != _EMPTY))

    def unready(self, slots: Ids) -> NDArray[np.bool_]:
        unready: NDArray[np.bool_] = self._states[slots] != _READY
        return unready

    def claim(self, slots: Ids, most: int) -> Ids:
        """Up to `most` places in `slots` for the caller to load. None are left once all are ready.

        Waits while the only chunks missing are being read by others, so a chunk is read once.
        """
        while True:
            states = self._states[slots]
            empty = np.flatnonzero(states == _EMPTY)[:most]
            if len(empty) or (states == _READY).all():
                self._states[slots[empty]] = _LOADING
                return empty
            self.loaded.wait()

    def finish(self, slots: Ids, *, ready: bool) -> None:
        """End a claim. After a failure the next feed that needs the chunks tries for itself."""
        self._states[slots] = _READY if ready else _EMPTY
        self.loaded.notify_all()


def _advise(memory: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Not every kernel has huge pages.
        memory.madvise(getattr(mmap, advice))
