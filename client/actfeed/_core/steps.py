"""Iteration over a batch source by steps and by epochs: what every public feed inherits."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Self

from actfeed._core.epochs import Epoch
from actfeed._core.reader import Reader, S
from actfeed._core.source import Ranks
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.order.rows import Position


class Cursor:
    """Where a feed is. Unless it follows a store, it can be copied to another process."""

    def __init__(self, epoch: Epoch, drop_last: bool, restart: bool) -> None:
        self.epoch, self.drop_last, self.restart = epoch, drop_last, restart
        self.moves = 0
        self.move_to(Position(0, 0))

    @property
    def epoch_batches(self) -> int:
        """The batches in a whole epoch of `for x in feed`."""
        return self.epoch.length(self.drop_last)

    def move_to(self, position: Position, taken: Position | None = None) -> None:
        """Make `position` the next batch, after the caller has `taken` one or has jumped."""
        self.position, self.taken = position, taken
        self.moves += 1

    def restore(self, reader: Reader[Any], state: Mapping[str, Any]) -> None:
        """Go to where `state` was saved, in the source that saved it."""
        with reader.lock:
            position = reader.restore(state)
            self.epoch = reader.source.epoch
            self.move_to(position)


class Steps(Generic[S]):
    def __init__(
        self,
        source: S,
        ranks: Ranks,
        drop_last: bool,
        restart: bool = False,
        hand_over: Callable[[Any], Any] | None = None,
    ) -> None:
        self.rank, self.world_size = ranks.rank, ranks.world_size
        self._cursor = Cursor(source.epoch, bool(drop_last), bool(restart))
        self._reader = Reader(source, hand_over)
        weakref.finalize(self, self._reader.close_soon).atexit = False

    def close(self) -> None:
        """Stop prefetching. Batches already received stay valid."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        facts = [self._reader.source.summary, f"batch_size={self._cursor.epoch.batch_size}"]
        facts += [f"rank {self.rank} of {self.world_size}"] * (self.world_size > 1)
        facts += [f"step={self.step}", f"epoch={self.epoch}", *["closed"] * self._reader.closed]
        return f"<{type(self).__name__} {', '.join(facts)}>"

    @property
    def step(self) -> int:
        """The full batches handed to the caller, so the batch just received is `step - 1`."""
        return self._cursor.epoch.step_at(self._cursor.position)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._cursor.position.epoch

    @property
    def fingerprint(self) -> str:
        """A hash of all that fixes which rows, of which arrays, each step holds."""
        return self._reader.source.fingerprint

    def iter_steps(self, n_steps: int | None = None, *, until: int | None = None) -> Iterator[Any]:
        """The next `n_steps` full batches, or those before step `until`, or else no end of them.

        Each epoch is shuffled afresh, and its partial batch is skipped.
        """
        if n_steps is not None and until is not None:
            raise InvalidArgumentError("give either n_steps or until, not both")
        self._cursor.epoch.require_full_batch()
        n_steps = None if n_steps is None else whole_number("n_steps", n_steps, 0)
        until = None if until is None else whole_number("until", until, 0)
        return self._steps(n_steps, until)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch, with its partial batch unless `drop_last`.

        With `restart`, it is the whole first epoch, wherever the feed is.
        """
        if self._cursor.drop_last:
            self._cursor.epoch.require_full_batch()
        return self._whole_pass() if self._cursor.restart else self._rest_of_epoch()

    def __len__(self) -> int:
        """The batches in a whole epoch of `for x in feed`."""
        return self._cursor.epoch_batches

    def seek(self, step: int | None = None, *, epoch: int | None = None) -> None:
        """Go to just before full batch `step`, or to the start of `epoch`. Nothing is replayed."""
        if (step is None) == (epoch is None):
            raise InvalidArgumentError("give either a step or epoch=, and not both")
        if step is None or (step == 0 and self._cursor.epoch.ends_by(0)):
            self._cursor.move_to(self._cursor.epoch.start_of(epoch or 0))
        else:
            self._cursor.move_to(self._cursor.epoch.position_of(step))

    def state_dict(self) -> dict[str, Any]:
        """The position and all that fixes the order: JSON-safe, and the same on every rank."""
        return self._reader.source.state(self._cursor.position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a saved state, under any world size, over the rows that it pinned."""
        self._cursor.restore(self._reader, state_dict)

    def _steps(self, left: int | None, until: int | None) -> Iterator[Any]:
        cursor = self._cursor
        while left != 0 and (until is None or self.step < until):
            left = left and left - 1
            yield self._take(cursor.epoch.settled(cursor.position, True), whole=True)

    def _rest_of_epoch(self) -> Iterator[Any]:
        cursor, epoch = self._cursor, self.epoch
        while True:
            cursor.position = cursor.epoch.settled(cursor.position, cursor.drop_last)
            if cursor.position.epoch != epoch:
                return
            yield self._take(cursor.position, whole=cursor.drop_last)

    def _whole_pass(self) -> Iterator[Any]:
        """It keeps a position of its own, so one pass does not shorten another."""
        cursor = self._cursor
        for position, batch in first_epoch(self, cursor.drop_last):
            cursor.move_to(cursor.epoch.after(position, cursor.drop_last), position)
            yield batch

    def _take(self, position: Position, *, whole: bool) -> Any:
        # Before the lock, which a forked child may have inherited while it was held.
        self._reader.check_open("carry on an iterator")
        with self._reader.lock:
            batch = self._reader.batch_at(position)
            self._cursor.move_to(self._cursor.epoch.after(position, whole), position)
        return batch


def source_of(feed: Steps[S]) -> S:
    """The batch source of a feed that is open in this process."""
    feed._reader.check_open()
    return feed._reader.source


def first_epoch(feed: Steps[Any], whole: bool = False) -> Iterator[tuple[Position, Any]]:
    """Each batch of epoch 0 and its position, the partial one too unless `whole`.

    The feed does not move.
    """
    epoch, position = source_of(feed).epoch, Position(0, 0)
    while not (position := epoch.settled(position, whole)).epoch:
        feed._reader.check_open("carry on an iterator")
        with feed._reader.lock:
            batch = feed._reader.batch_at(position)
        yield position, batch
        position = epoch.after(position, whole)
