"""The stream of a feed that follows its store."""

from collections.abc import Callable

from actfeed._core.arguments import warn
from actfeed._core.following import Follower
from actfeed._core.source import Stream
from actfeed._remote.receiver import Batch
from actfeed._remote.replicas import Stop
from actfeed_proto.errors import DroppedRowsError
from actfeed_storage.order.rows import Position


class FollowedStream:
    """Gives positions to the batches that the daemon only numbers, and moves the feed's place."""

    def __init__(
        self,
        follower: Follower,
        open_stream: Callable[[Position], Stream],
        start: Position,
    ) -> None:
        self._follower, self._open_stream = follower, open_stream
        self._next = start
        self._stop = Stop()
        self._place_until = follower.arrive(follower.index(start), self._stop)
        self._stream = open_stream(Position(0, follower.index(start)))

    def get(self) -> Batch:
        follower = self._follower
        position = follower.settled(self._next, False, stop=self._stop)
        if (index := follower.index(position)) >= self._place_until:
            self._place_until = follower.arrive(index, self._stop)
        if warning := follower.place.take_warning():
            warn(warning)
        while True:
            try:
                batch = self._stream.get()
                break
            except DroppedRowsError:
                self._stream.close()
                marks = [mark for mark, _ in follower.spans_of(index, self._stop)]
                follower.await_held(marks, f"step {follower.step_at(position):,}", self._stop)
                self._stream = self._open_stream(Position(0, index))
                if self._stop.event.is_set():
                    self._stream.close()
        self._next = follower.after(position, False)
        return batch._replace(position=position)

    def close(self) -> None:
        self._stop.set()
        self._stream.close()
