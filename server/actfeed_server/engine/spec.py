"""What a caller asks of the engine, and what the engine needs of a caller."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.order.rows import WHOLE, Position, Share
from actfeed_storage.order.shuffle import Shuffle

TICK_SECONDS = 0.3
"""A waiting caller is told this often whether its work has advanced."""


class OutputSpec(NamedTuple):
    arrays: tuple[str, ...]
    stacked: bool = False


class FollowSpec(NamedTuple):
    span_rows: int = 0
    after_rows: int | None = None
    medians: tuple[tuple[str, int | float], ...] = ()


@dataclass(frozen=True)
class FeedSpec:
    """`actfeed.proto` describes each field."""

    store: str
    outputs: tuple[OutputSpec, ...] = ()
    batch_size: int = 0
    seed: int = 0
    shuffle: Shuffle = True
    subset_digest: str = ""
    subset_name: str = ""
    where: str = ""
    by_item: bool = False
    store_rows: int | None = None
    store_items: int | None = None
    identity: str = ""
    fingerprint: str = ""
    follow: FollowSpec | None = None
    weights_column: str = ""
    weights_digest: str = ""

    def __post_init__(self) -> None:
        if (self.weights_column or self.weights_digest) and (self.follow or self.by_item):
            raise InvalidArgumentError(
                "weights are shares of a whole epoch, which a follower does not know yet; "
                'leave out follow=True, or thin the rows with where="hash(row_id) < COLUMN"'
                if self.follow
                else 'weights are for rows; use unit="rows", or repeat ids of items in subset='
            )


@dataclass(frozen=True)
class StreamSpec:
    start: Position
    share: Share = WHOLE
    parcel_batches: int = 1
    """The most batches that will be asked for in one parcel."""
    ring_slots: int = 0
    """The most slots that the caller can use. With 0, parcels are sent in pieces."""
    connections: int = 0
    """The most bulk connections that the caller can use."""
    quantized: bool = False
    """The caller expands quantised rows itself."""


class Waiter(Protocol):
    """Whoever waits for some work."""

    def progress(self, *_: object) -> None:
        """The work has advanced. Raises if nobody waits for it any more."""

    def check_open(self) -> None:
        """Raises if nobody waits for the work any more."""

    def miss_writer(self, who: str) -> None:
        """As `check_open`, while the work waits for a writer that shows no sign of life."""


class Caller(Waiter, Protocol):
    """Whoever waits for the engine's answer."""

    @property
    def stack(self) -> ExitStack:
        """Holds what the answer takes, until the caller is done with it."""


class OnBehalf(NamedTuple):
    """A caller for part of some work, whose memory is given back at another time."""

    stack: ExitStack
    waiter: Waiter

    def progress(self, *_: object) -> None:
        self.waiter.progress()

    def check_open(self) -> None:
        self.waiter.check_open()

    def miss_writer(self, who: str) -> None:
        self.waiter.miss_writer(who)


class StreamCaller(Caller, Protocol):
    resting_since: float
    """When it last had all the parcels that it had asked for. Infinity while it is owed one."""

    def give_way(self) -> None:
        """End the stream, from any thread, because a newcomer needs its memory."""


class Observer(Protocol):
    """Hears of the engine's work, by the name of the store."""

    def read(self, store: str, chunks: int, nbytes: int, seconds: float) -> None: ...

    def hit(self, store: str, chunks: int) -> None: ...
