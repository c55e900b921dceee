"""The ranks that write one store together."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar, cast

from actfeed_proto import errors

T = TypeVar("T")


class Team(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def share(self, value: T) -> list[T]:
        """Every rank's small, picklable `value`, by rank. Waits for all of them."""


class _Alone:
    rank = 0
    size = 1

    def share(self, value: T) -> list[T]:
        return [value]


ALONE: Team = _Alone()


class _Failure(NamedTuple):
    """Travels in place of an exception, which may not survive pickling."""

    kind: str
    message: str


def on_rank_0(team: Team, work: Callable[[], T]) -> T:
    """The result of `work`, which only rank 0 does."""
    return cast(T, together(team, lambda: None if team.rank else work())[0])


def together(team: Team, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If it fails on one rank it raises on all, so none hangs."""
    outcome: T | _Failure
    try:
        outcome = work()
    except BaseException as error:
        kind = type(error).__name__
        if getattr(errors, kind, None) is type(error):
            failure = _Failure(kind, str(error))
        else:
            failure = _Failure(errors.StorageError.__name__, f"{kind}: {error}")
        try:
            team.share(failure)
        except Exception as second:
            error.add_note(f"The other ranks could not be told: {second}")
        raise
    results = []
    for rank, theirs in enumerate(team.share(outcome)):
        if isinstance(theirs, _Failure):
            raise getattr(errors, theirs.kind)(f"rank {rank} failed: {theirs.message}")
        results.append(theirs)
    return results
