"""What a zip and a mix share: several sources that are opened, streamed and saved as one."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from actfeed._core.arguments import no_effect
from actfeed._core.epochs import Epoch
from actfeed._core.source import Source, batch_at, closed_on_error
from actfeed._core.state import STATE_VERSION, require_version
from actfeed._core.store import StoreSource
from actfeed._remote.receiver import Batch, Caller
from actfeed._remote.replicas import Stop
from actfeed_proto.errors import Error, InvalidArgumentError, MismatchError
from actfeed_storage.base.arguments import listing
from actfeed_storage.order.rows import Position, Share

S = TypeVar("S", bound=Source)

Member = str | os.PathLike[str] | Mapping[str, Any]
"""A feed's `source`, or a dict of a feed's arguments."""
Opener = Callable[[Mapping[str, Any], Share], StoreSource]
"""Opens one store from a feed's arguments, to read this share of each batch."""

WHOLE_ONLY = frozenset(
    {"batch_size", "drop_last", "restart", "rank", "world_size", "group", "device", "unit"}
)


class JoinedStream:
    """Its batch at a position is `join` of each member's batch at `positions(position)`."""

    def __init__(
        self,
        members: Sequence[Source],
        positions: Callable[[Position, Stop], list[Position]],
        join: Callable[[list[Any]], Any],
        epoch: Epoch,
        start: Position,
        caller: Caller,
    ) -> None:
        self._positions, self._join = positions, join
        self._next, self._epoch, self._stop = epoch.settled(start, False), epoch, Stop()
        self._streams = []
        with closed_on_error() as stack:
            stack.callback(self.close)
            for member, position in zip(members, positions(self._next, self._stop), strict=True):
                self._streams.append(member.stream(position, caller))

    def get(self) -> Batch:
        position = self._epoch.settled(self._next, False, stop=self._stop)
        self._next = self._epoch.after(position, False)
        batches = list(map(batch_at, self._streams, self._positions(position, self._stop)))
        values = [batch.value for batch in batches]
        errors = [value for value in values if isinstance(value, Error)]
        try:
            value = errors[0] if errors else self._join(values)
        except Error as error:
            # A traceback would keep the members' batches, and so their parcels, alive.
            value = error.with_traceback(None)
        return Batch(position, value, [each for batch in batches for each in batch.receipts])

    def close(self) -> None:
        self._stop.set()
        with contextlib.ExitStack() as stack:  # Ctrl-C during one still stops the others.
            for stream in self._streams:
                stack.callback(stream.close)


def member_arguments(
    member: object, shared: Mapping[str, Any], whole_only: frozenset[str]
) -> dict[str, Any]:
    """The arguments that all members share, overridden by this one's own."""
    own = dict(member) if isinstance(member, Mapping) else {"source": member}
    if not isinstance(own.get("source"), str | os.PathLike | Mapping):
        raise InvalidArgumentError(
            f"{member!r} names no store; give a name, a path, or a dict of Feed's arguments "
            "that has 'source'"
        )
    if fixed := own.keys() & whole_only:
        raise InvalidArgumentError(f"{listing(fixed)} cannot differ between stores; give it once")
    return {**shared, **own}


def note_overridden(members: Collection[Member], shared: Mapping[str, Any]) -> None:
    for name, value in shared.items():
        if value is not None and all(isinstance(m, Mapping) and name in m for m in members):
            no_effect(name, "every source has its own")


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Says which member an error is about."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{label}: {error}") from None


def joint_fingerprint(kind: str, members: Iterable[Source]) -> str:
    words = [kind, *(member.fingerprint for member in members)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:32]


def joint_state(kind: str, **fields: Any) -> dict[str, Any]:
    return {"version": STATE_VERSION, "kind": kind, **fields}


def state_fields(kind: str, state: Any, *keys: str) -> list[Any]:
    if isinstance(state, Mapping) and state.get("kind") == kind:
        require_version(state.get("version"))
        if state.keys() >= set(keys):
            return [state[key] for key in keys]
    raise InvalidArgumentError(
        f"this is not a state of actfeed.{kind}; pass what state_dict() returned, unchanged"
    )


def each_restored(members: Mapping[str, S], states: Any) -> list[tuple[S, Position]]:
    """`members` are keyed by the labels that errors give them."""
    if not isinstance(states, list | tuple) or len(states) != len(members):
        raise MismatchError(f"the state is not of {len(members)} stores; pass it unchanged")
    restored = []
    for (label, member), state in zip(members.items(), states, strict=True):
        with blaming(label):
            restored.append(member.restored(state))
    return restored
