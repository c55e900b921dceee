"""What every batch source is: a fixed sequence of batches that can be streamed from anywhere."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self

from actfeed._core.epochs import Epoch
from actfeed._remote.receiver import Batch, Caller
from actfeed._remote.rendezvous import Run
from actfeed_storage.order.rows import Position, Share


class Ranks(NamedTuple):
    """This process's place among those that share each batch, and the run that it is part of."""

    rank: int = 0
    world_size: int = 1
    run: Run | None = None

    @property
    def share(self) -> Share:
        return Share(self.rank, self.rank + 1, self.world_size)


class Stream(Protocol):
    """A source's batches in order, partial ones included. After an error it can only be closed."""

    def get(self) -> Batch: ...

    def close(self) -> None:
        """Stop its threads. Another thread that is waiting in `get` gets an error."""


class Source(ABC):
    """It has no position and never changes: a stream runs, and a saved state gives a new source."""

    @property
    @abstractmethod
    def epoch(self) -> Epoch: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    @property
    @abstractmethod
    def summary(self) -> str:
        """What it reads, for a `repr`. No daemon is asked."""

    @abstractmethod
    def stream(self, start: Position, caller: Caller) -> Stream: ...

    @abstractmethod
    def state(self, position: Position) -> dict[str, Any]: ...

    @abstractmethod
    def restored(self, state: Mapping[str, Any]) -> tuple[Self, Position]:
        """The source that saved `state` and where it was, or an error that names what differs."""

    @abstractmethod
    def close(self) -> None:
        """Give up its claims on the private daemon."""


@contextlib.contextmanager
def closed_on_error() -> Iterator[contextlib.ExitStack]:
    """A stack whose callbacks run only if the block fails."""
    with contextlib.ExitStack() as stack:
        yield stack
        stack.pop_all()


def batch_at(stream: Stream, position: Position) -> Batch:
    """The stream's batch at `position`, past any partial batch that lies before it."""
    while (batch := stream.get()).position != position:
        pass
    return batch
