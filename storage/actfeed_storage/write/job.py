"""A write whose rows can be made again, and how to tell whether a store is its own."""

import hashlib
import json
import reprlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.format.manifest import Commit
from actfeed_storage.write.names import Names
from actfeed_storage.write.rows import WriteOptions, common_length
from actfeed_storage.write.team import Team, together


class Note(NamedTuple):
    """What a commit of some rows records besides them."""

    item_ends: Ids
    """The row after each item that ends in them."""
    bookmark: Mapping[str, Any] | None = None
    names: Names | None = None
    """For each column whose names the job finds as it goes, those that it has met up to there."""


class OpenJob(ABC):
    """A job that finds its rows as it goes. It may have no end, and a later one may extend it."""

    rows = None
    key: Mapping[str, Any]
    after: Commit
    """What the store holds, which the job has found to be its own first rows."""
    known: int
    """The rows found so far. They go beyond `after` if there are any more."""
    attachments: Mapping[str, bytes] = MappingProxyType({})
    """Files to publish, by their keys, before any more rows."""

    @property
    @abstractmethod
    def expected_rows(self) -> int | None:
        """An estimate that is the same on all ranks, if there is one."""

    @abstractmethod
    def total(self, done: int) -> int:
        """For a report of progress."""

    @abstractmethod
    def advance(self, start: int, stop: int) -> int:
        """Find the rows up to `stop` at least, if there are so many, and return `known`.

        All ranks call it together. They have written all rows before `start`.
        """

    @abstractmethod
    def read(self, start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        """As `Job.read`, for rows that are known."""

    @abstractmethod
    def note(self, rows: range) -> Note: ...


@dataclass(frozen=True)
class Job:
    """A job whose rows are all known beforehand."""

    rows: int
    key: Mapping[str, Any]
    """JSON that fixes the rows. A store is resumed only under an equal key."""
    read: Callable[[int, int], Iterator[Mapping[str, Array]]]
    """Yields rows `start` to `stop` in order, in bounded batches that it never changes afterwards.

    It runs on the caller's thread. It should be lazy, for it may be closed before `stop`.
    """
    item_ends: Ids | None = None
    """The row after each item."""

    @property
    def known(self) -> int:
        return self.rows

    expected_rows = known

    def total(self, done: int) -> int:
        return self.rows

    def advance(self, start: int, stop: int) -> int:
        return self.rows

    def note(self, rows: range) -> Note:
        return Note(ends_within(np.empty(0) if self.item_ends is None else self.item_ends, rows))


AnyJob = Job | OpenJob


def ends_within(ends: Array, rows: range) -> Ids:
    """An empty item goes with the rows before it, or if there are none with the first."""
    first, last = np.searchsorted(ends, [rows.start or -1, rows.stop], "right")
    return np.ascontiguousarray(ends[first:last], np.int64)


def agreed(team: Team, description: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    described, *others = together(team, description)
    for rank, other in enumerate(others, 1):
        if found := differences(other, described):
            raise MismatchError(
                f"rank {rank} has another job than rank 0 ({found}); give all the same arguments"
            )
    return described


def describe(job: AnyJob, options: WriteOptions) -> dict[str, Any]:
    """All that fixes the store's contents, as it reads back from JSON."""
    if isinstance(job, OpenJob):
        return describe_open(job.key, options)
    if job.rows < 0:
        raise InvalidArgumentError(f"a job cannot have {job.rows} rows")
    boundaries = None
    if job.item_ends is not None:
        ends = np.ascontiguousarray(job.item_ends, "<i8")
        if (np.diff(ends, prepend=0) < 0).any() or (ends[-1] if len(ends) else 0) != job.rows:
            raise InvalidArgumentError(
                f"the items' ends must never fall, and the last must be the {job.rows:,} rows"
            )
        boundaries = hashlib.sha256(ends.data).hexdigest()[:32]
    return _description(int(job.rows), job.key, boundaries, options)


def describe_open(key: Mapping[str, Any], options: WriteOptions) -> dict[str, Any]:
    return _description(None, key, None, options)


def _description(
    rows: int | None, key: Mapping[str, Any], boundaries: str | None, options: WriteOptions
) -> dict[str, Any]:
    settings = ("dtype", "compression", "chunk_rows", "shard_rows")
    description = {
        "rows": rows,  # First, since it tells a user more than the hashes that follow.
        "key": dict(key),
        "item_boundaries": boundaries,
        **{name: getattr(options, name) for name in settings},
    }
    if options.quantize:
        description["quantize"] = options.quantize
    if options.names:
        names = json.dumps(options.names, sort_keys=True)
        description["names"] = hashlib.sha256(names.encode()).hexdigest()[:32]
    try:
        return dict(json.loads(json.dumps(description, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"a job's key must be JSON: {error}") from error


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    """How two descriptions differ, for an error message. Empty if they do not."""
    return "; ".join(list(_differences("", theirs, ours))[:4])


def _differences(where: str, theirs: Any, ours: Any) -> Iterator[str]:
    if theirs == ours:
        return
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for name in {**ours, **theirs}:
            if theirs.get(name) is None and ours.get(name) is None:
                if (name in theirs) != (name in ours):
                    yield f"only one of them sets {name!r}"
            else:
                yield from _differences(f"{where}.{name}", theirs.get(name), ours.get(name))
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for index, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from _differences(f"{where}[{index}]", *pair)
    else:
        brief = reprlib.Repr()
        brief.maxstring = 120
        name = option(where.removeprefix(".key").removeprefix("."))
        yield f"{name} is {brief.repr(theirs)} there and {brief.repr(ours)} here"


class JobReader:
    """Takes a job's rows in runs. Runs that adjoin share one call of `Job.read`."""

    def __init__(self, job: AnyJob) -> None:
        self._job = job
        self._batches: Iterator[Mapping[str, Array]] = iter(())
        self._held: deque[Mapping[str, Array]] = deque()
        self._row = self._held_rows = self._stop = self._wanted = 0

    def seek(self, start: int, stop: int) -> None:
        """Get ready to take rows `start` to `stop`."""
        self._wanted = stop
        if start != self._row:
            self.close()
            self._row = self._stop = start

    def peek(self) -> Mapping[str, Array]:
        """The next batch, which has at least one row."""
        return self.look_ahead(1)[0]

    def look_ahead(self, rows: int) -> Sequence[Mapping[str, Array]]:
        """Batches that hold at least the next `rows` rows, and that are still to be taken."""
        if self._row == self._stop:
            self._batches, self._stop = iter(self._job.read(self._row, self._wanted)), self._wanted
        while self._held_rows < rows:
            batch, row = next(self._batches, None), self._row + self._held_rows
            count = 0 if batch is None else common_length(batch, row)
            if batch is None or row + count > self._stop:
                raise InvalidArgumentError(
                    f"the source gave rows up to {row + count:,} when asked for those up to "
                    f"{self._stop:,}; it may have changed since its rows were counted"
                )
            if count:
                self._held.append(dict(batch))
                self._held_rows += count
        return self._held

    def take(self, most: int) -> tuple[Mapping[str, Array], int]:
        """The next rows, `most` at the most, and their number."""
        batch = self.peek()
        self._held.popleft()
        count = common_length(batch, self._row)
        if count > most:
            self._held.appendleft({name: values[most:] for name, values in batch.items()})
            batch, count = {name: values[:most] for name, values in batch.items()}, most
        self._row += count
        self._held_rows -= count
        if self._row == self._stop:
            for extra in self._batches:  # A source may check itself after its last batch.
                if common_length(extra, self._row):
                    raise InvalidArgumentError(
                        f"the source gave rows beyond the {self._stop:,} asked for; "
                        "it may have changed since its rows were counted"
                    )
        return batch, count

    def close(self) -> None:
        batches, self._batches = self._batches, iter(())
        self._held, self._held_rows = deque(), 0
        if close := getattr(batches, "close", None):
            close()
