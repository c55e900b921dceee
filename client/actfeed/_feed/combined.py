"""What mixtures and aligned stores share: several feeds that move, save and close as one."""

import contextlib
import hashlib
import inspect
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from actfeed._feed.arguments import no_effect
from actfeed._feed.feed import Feed
from actfeed._feed.ranks import resolve_ranks
from actfeed._feed.state import STATE_VERSION, require_version
from actfeed._feed.steps import Steps
from actfeed_proto.errors import Error, InvalidArgumentError, MismatchError
from actfeed_storage.order.shuffle import whole_number
from actfeed_storage.store import listing

Member = str | os.PathLike[str] | Mapping[str, Any]
"""A feed's `source`, or a dict of a feed's arguments."""

WHOLE_ONLY = frozenset({"batch_size", "drop_last", "rank", "world_size", "group", "device", "unit"})
_FEED_ARGUMENTS = frozenset(inspect.signature(Feed).parameters)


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
    if unknown := {*own, *shared} - _FEED_ARGUMENTS:
        raise InvalidArgumentError(f"Feed has no argument {listing(map(str, unknown))}")
    if fixed := own.keys() & whole_only:
        raise InvalidArgumentError(f"{listing(fixed)} cannot differ between stores; give it once")
    return {**shared, **own}


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Says which member an error is about."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{label}: {error}") from None


class Combined(Steps):
    """`_shared` holds the arguments for every member, with the ranks resolved once."""

    def __init__(self, batch_size: int, options: Mapping[str, Any]) -> None:
        shared = dict(options)
        if shared.get("unit", "rows") != "rows":
            raise InvalidArgumentError(
                f"{type(self).__name__} reads rows, not unit={shared['unit']!r}; leave unit out"
            )
        ranks = resolve_ranks(*(shared.pop(name, None) for name in ("rank", "world_size", "group")))
        size = whole_number("batch_size", batch_size, 1)
        super().__init__(size, bool(shared.get("drop_last")), "rows", *ranks)
        self._shared = {**shared, "rank": self.rank, "world_size": self.world_size}

    @property
    @abstractmethod
    def _members(self) -> Sequence["Feed | Combined"]: ...

    @property
    def fingerprint(self) -> str:
        """A hash of all that fixes which rows, of which arrays, each step holds."""
        parts = [type(self).__name__, *(member.fingerprint for member in self._members)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    def close(self) -> None:
        """Stop prefetching. Batches already received stay valid."""
        for member in self._members:
            member.close()

    @property
    def _feeds(self) -> list[Feed]:
        return [feed for member in self._members for feed in feeds_of(member)]

    def _note_overridden(self, members: Collection[Member], given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if value is not None and all(isinstance(m, Mapping) and name in m for m in members):
                no_effect(name, "every source has its own")

    def _check_lendable(self) -> None:
        for member in self._members:
            member._check_lendable()

    def _header(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "kind": type(self).__name__}

    def _read_state(self, saved: Any, *keys: str) -> list[Any]:
        kind = type(self).__name__
        if isinstance(saved, Mapping) and saved.get("kind") == kind:
            require_version(saved.get("version"))
            if saved.keys() >= set(keys):
                return [saved[key] for key in keys]
        raise InvalidArgumentError(
            f"this is not a state of actfeed.{kind}; pass what state_dict() returned, unchanged"
        )

    def _members_restorer(self, labels: Sequence[str], states: Any) -> Callable[[], None]:
        """Checks every member's state before any of them moves."""
        if not isinstance(states, list | tuple) or len(states) != len(labels):
            raise MismatchError(f"the state is not of {len(labels)} stores; pass it unchanged")
        restorers = []
        for label, member, state in zip(labels, self._members, states, strict=True):
            with blaming(label):
                restorers.append(member._restorer(state))

        def restore() -> None:
            for restorer in restorers:
                restorer()

        return restore


def feeds_of(member: Feed | Combined) -> list[Feed]:
    return [member] if isinstance(member, Feed) else member._feeds
