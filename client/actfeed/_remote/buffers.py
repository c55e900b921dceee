"""The memory that parcels are received into when there is no ring."""

import mmap
import weakref
from collections import deque

import numpy as np

from actfeed._remote.pins import Pins
from actfeed_storage.base.dtypes import Bytes


class Buffers:
    """Memory for parcels, used again once the caller has dropped every view of it.

    Fresh memory costs a page fault for each page, which is more than the copy into it.
    """

    def __init__(self, count: int, pins: Pins | None = None) -> None:
        # A pinned buffer must not just drop off the end. No batch keeps one, so there are few.
        self._used: deque[tuple[Bytes, weakref.ref[Bytes]]] = deque(maxlen=None if pins else count)
        self._pins = pins

    def take(self, size: int) -> Bytes:
        for index, (memory, view) in enumerate(self._used):
            # A batch that is kept holds its whole buffer, so it gets none that is far too large.
            if view() is None and size <= len(memory) and (self._pins or len(memory) <= 2 * size):
                del self._used[index]
                break
        else:
            memory = self._pinned(size, self._pins) if self._pins else np.empty(size, np.uint8)
        # Through a memoryview, so that views of `data` keep `data` alive, and not only `memory`.
        data = np.frombuffer(memory.data, np.uint8, size)
        self._used.appendleft((memory, weakref.ref(data)))
        return data

    def _pinned(self, size: int, pins: Pins) -> Bytes:
        """A new buffer, in place of a free one that is too small."""
        for index, (memory, view) in enumerate(self._used):
            if view() is None:
                del self._used[index]
                pins.discard(memory)
                break
        # Pinning is slow, so leave room for the next parcel of items to be a little larger.
        memory = pinnable(size + size // 8)
        pins.add(memory)
        return memory


def pinnable(size: int) -> Bytes:
    """At least `size` bytes, in pages of their own.

    They are mapped as shared. After a fork, a write to a private page can move it, and the GPU
    would go on reading the old one.
    """
    pages = size // mmap.PAGESIZE + 1
    return np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_SHARED), np.uint8)
