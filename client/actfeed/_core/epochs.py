"""How many batches an epoch has, and so which position follows which."""

from abc import ABC, abstractmethod

from actfeed._remote.replicas import Stop
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.order.rows import Position
from actfeed_storage.order.spans import ENDLESS


class Epoch:
    """The size of every epoch. Its partial batch has a position, but is no step.

    With `whole`, a method passes over partial batches.
    """

    def __init__(self, count: int | None, batch_size: int, unit: str = "rows") -> None:
        self._count, self.batch_size, self.unit = count, batch_size, unit

    @property
    def count(self) -> int:
        assert self._count is not None
        return self._count

    @property
    def steps(self) -> int:
        return self.count // self.batch_size

    @property
    def batches(self) -> int:
        return -(-self.count // self.batch_size)

    def length(self, whole: bool) -> int:
        return self.steps if whole else self.batches

    def step_at(self, position: Position) -> int:
        return (position.epoch and position.epoch * self.steps) + position.batch

    def index(self, position: Position) -> int:
        """The batches before `position`, partial ones included."""
        return (position.epoch and position.epoch * self.batches) + position.batch

    def size_of(self, position: Position) -> int:
        if self._count is None:
            return self.batch_size
        return min(self.batch_size, self._count - position.batch * self.batch_size)

    def position_of(self, step: int, *, wait: bool = True, stop: Stop | None = None) -> Position:
        """Where a feed is just before that step."""
        self.require_full_batch()
        return Position(*divmod(whole_number("step", step, 0), self.steps))

    def start_of(self, epoch: int) -> Position:
        return Position(whole_number("epoch", epoch, 0), 0)

    def settled(
        self, position: Position, whole: bool, *, wait: bool = True, stop: Stop | None = None
    ) -> Position:
        """The first batch from `position` on."""
        if whole:
            self.require_full_batch()
        return position.advanced(0, self.length(whole))

    def batch_of(self, step: int, *, wait: bool = True, stop: Stop | None = None) -> Position:
        return self.settled(
            self.position_of(step, wait=wait, stop=stop), True, wait=wait, stop=stop
        )

    def after(self, position: Position, whole: bool) -> Position:
        """Where a feed is once it has taken that batch."""
        return position.advanced(1, self.length(whole))

    def learn(self, batch: int, *, wait: bool = True, stop: Stop | None = None) -> None:
        """Find out whether the first epoch has that whole batch, or else where it ends."""

    def ends_by(self, step: int) -> bool:
        """Whether the first epoch is known to have no more steps than that."""
        return self._count is not None and self.steps <= step

    def require_full_batch(self) -> None:
        if self.ends_by(0):
            raise InvalidArgumentError(
                f"{option('batch_size')} ({self.batch_size}) is larger than the {self.count:,} "
                f"{self.unit} that are selected; lower it or widen the subset"
            )


class OpenEpoch(Epoch, ABC):
    """The epoch of a followed store, whose size is learnt on the way.

    Ranks learn it at different times, and must still agree on their position. So a feed that has
    taken the first epoch's last whole batch stays in that epoch until it asks for another.
    """

    @abstractmethod
    def learn(self, batch: int, *, wait: bool = True, stop: Stop | None = None) -> None:
        """It sets `_count` on meeting the end. Without `wait`, it may raise `NotYetKnownError`."""

    @property
    def count(self) -> int:
        if self._count is None:
            self.learn(ENDLESS, wait=False)
        return super().count

    def position_of(self, step: int, *, wait: bool = True, stop: Stop | None = None) -> Position:
        if step := whole_number("step", step, 0):
            self.learn(step - 1, wait=wait, stop=stop)
        return super().position_of(step) if self.ends_by(step - 1) else Position(0, step)

    def start_of(self, epoch: int) -> Position:
        if (start := super().start_of(epoch)).epoch:
            self.learn(ENDLESS)
        return start

    def settled(
        self, position: Position, whole: bool, *, wait: bool = True, stop: Stop | None = None
    ) -> Position:
        if not position.epoch:
            self.learn(position.batch, wait=wait, stop=stop)
        return position if self._count is None else super().settled(position, whole)

    def after(self, position: Position, whole: bool) -> Position:
        if position.epoch or self.ends_by(position.batch):
            return super().after(position, whole)
        return Position(0, position.batch + 1)
