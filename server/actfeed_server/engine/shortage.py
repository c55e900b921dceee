"""Notices when a job reads its chunks again for want of memory, and words the warning."""

from actfeed_server.engine.choice import Choice, Room, Sizes
from actfeed_server.engine.coverage import Coverage
from actfeed_server.engine.feeds import ResolvedFeed
from actfeed_server.engine.loader import Loader
from actfeed_server.engine.segment import Segment
from actfeed_server.engine.sizing import fraction, lanes_read, window_rows
from actfeed_storage.base.sizes import format_size

_REMEDY = (
    "raise --memory (memory= for a feed without a server), or shuffle in a Window of fewer rows"
)


class Shortage:
    """`warning` is set once. The counts are rough, so its callers share it without a lock."""

    def __init__(self, feed: ResolvedFeed, coverage: Coverage, loader: Loader) -> None:
        self.warning = ""
        self._loader = loader
        self._feed = feed
        self._coverage = coverage
        self._batches = 0  # Served, or held for serving.
        self._revoked = False

    def note_dropped(self, batches: int, *, revoked: bool) -> None:
        """These batches were planned, and will be planned again."""
        self._batches -= batches
        self._revoked |= revoked

    def note_segment(self, segment: Segment, choice: Choice, sizes: Sizes, room: Room) -> None:
        order = self._feed.order
        self._batches += self._feed.index(segment.stop) - self._feed.index(segment.start)
        if self._feed.spec.shuffle and not self.warning:
            left = order.window_end(segment.start.batch) - segment.start.batch
            if not choice.reads_once and choice.batches < left:
                window = max(sizes.all_chunk_bytes, left * sizes.batch_bytes)
                self.warning = (
                    f"this feed's shuffle window takes {format_size(window)}, but the daemon has "
                    f"only {format_size(room.private)} for it. The batches are the same, but "
                    f"chunks are read several times; {_REMEDY}"
                )
            elif ratio := self._wasteful_ratio(segment, room):
                self.warning = (
                    f"for want of memory, the daemon has read {ratio:.1f} bytes for each byte "
                    f"that it served this feed. The batches are the same; {_REMEDY}"
                )

    def _wasteful_ratio(self, segment: Segment, room: Room) -> float | None:
        """Bytes read for each served, if that is over two and a window's memory would lower it."""
        feed, share, read = self._feed, segment.share, self._loader.bytes_read
        rows = self._batches * feed.order.batch_rows()
        served = rows * fraction(share) * feed.pinned.read_bytes
        if not served or read <= 2 * served:
            return None
        window = window_rows(feed)
        touched = lanes_read(share, feed)
        cramped = touched * self._coverage.cached_bytes(window, window) > room.for_chunks
        # A sparse selection, or a rank without its neighbours, reads much with any memory.
        least = touched * self._coverage.read_bytes(window, window) * rows / window
        wasteful = (cramped or self._revoked) and read > 1.5 * least
        return read / served if wasteful else None
