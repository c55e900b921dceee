"""A segment: consecutive batches whose rows are held in memory under one lease."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from actfeed_server.engine.choice import ROW_PLAN_BYTES
from actfeed_server.engine.cutting import at
from actfeed_server.engine.listing import Listing, Places
from actfeed_server.engine.loader import Load, Loader, Task
from actfeed_server.engine.pinned import PinnedStore
from actfeed_server.memory.budget import Budget, Lease, Tenant
from actfeed_server.memory.chunks import Want
from actfeed_server.memory.pool import map_memory
from actfeed_storage.base.dtypes import Bytes, Ids
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.kernels.loops import Rows
from actfeed_storage.order.rows import Batches, Position, Share
from actfeed_storage.order.selection import Selection
from actfeed_storage.read.chunks import ChunkReader

Locate = Callable[[Ids | range], Rows]
"""Where one array's rows lie, for these entries of a segment's ids. Good only inside the lease."""


@dataclass
class Contents:
    """What a segment's lease pays for. Nothing else may keep a reference to it."""

    batches: Batches
    arrays: dict[str, Locate] = field(default_factory=dict)
    tasks: Iterator[Task] | None = None
    hits: int = 0


@dataclass(eq=False)
class Segment:
    """`share` of each batch from `start` to `stop`. Without a lease it holds no rows."""

    start: Position
    stop: Position
    share: Share
    lease: Lease | None
    load: Load
    readers: Mapping[str, ChunkReader]
    unleased: Batches | None = None
    entered: bool = False
    """A stream has reached it, so it is no longer read-ahead."""
    checked: bool = False
    checking: threading.Lock = field(default_factory=threading.Lock)

    @property
    def revoked(self) -> bool:
        return self.lease is not None and self.lease.ended_at is not None

    def serves(self, share: Share) -> bool:
        own = self.share
        return (
            own.start * share.parts <= share.start * own.parts
            and share.stop * own.parts <= own.stop * share.parts
        )


def selection_wants(pinned: PinnedStore, selection: Selection) -> list[Want]:
    """For each array, one chunk that has every selected row and then a flag for each of them.

    The cache gives such a chunk fresh, zeroed memory, so no row starts out flagged as present.
    """
    wants = []
    for name, reader in pinned.readers.items():
        size = selection.count * (reader.info.row_bytes + 1)
        key = pinned.cache_keys[name], selection.digest
        info = ArrayInfo(name, "uint8", (size,), 1)
        wants.append(Want(key, info, 1, np.zeros(1, np.int64), costly=True))
    return wants


class Filled(NamedTuple):
    lease: Lease
    load: Load
    batches: int


@dataclass(frozen=True)
class Filler:
    """Leases the memory for some batches, and starts the reads that fill it.

    Each way of holding rows returns None if the budget refuses.
    """

    pinned: PinnedStore
    budget: Budget
    loader: Loader
    tenant: Tenant
    ahead: bool

    def in_chunks(self, listing: Listing) -> Filled | None:
        with self._lease(listing.wants, listing.nbytes) as lease:
            if not lease:
                return None
            contents, tasks = Contents(listing.batches), list[Task]()
            arrays = zip(self.pinned.readers.items(), listing.wants, lease.pinned, strict=True)
            for (name, reader), want, held in arrays:
                chunk_rows = reader.info.chunk_rows
                shifts = (held.slots - want.chunks) * chunk_rows
                places = listing.plans[chunk_rows].places
                contents.arrays[name] = functools.partial(
                    _from_chunks, held.pool.rows, listing.batches.ids, shifts, places
                )
                tasks += self.loader.chunk_tasks(
                    reader, want, held, lambda: lease.ended_at is not None
                )
                contents.hits += held.hits
            contents.tasks = iter(tasks) if tasks else None
            return self._started(lease, contents)

    def in_selection(self, batches: Batches, selection: Selection) -> Filled | None:
        wants = selection_wants(self.pinned, selection)
        with self._lease(wants, len(batches.ids) * ROW_PLAN_BYTES) as lease:
            if not lease:
                return None
            contents, ranks = Contents(batches), selection.rank(batches.ids)
            outs, present = [], {}
            for (name, reader), held in zip(self.pinned.readers.items(), lease.pinned, strict=True):
                rows, flags = np.split(held.pool.chunks[held.slots[0]], [-selection.count])
                table = rows.reshape(selection.count, -1)
                contents.arrays[name] = functools.partial(_from_selection, table, ranks)
                found = int(np.count_nonzero(flags[ranks]))
                contents.hits += -(-found // reader.info.chunk_rows)
                if found < len(ranks):
                    outs.append((reader, table))
                    present[reader] = flags
            if outs:
                contents.tasks = self.loader.row_tasks(outs, batches.ids, ranks, present)
            return self._started(lease, contents)

    def staged(self, nbytes: int, list_batches: Callable[[], Batches | None]) -> Filled | None:
        """The batches are listed only once the lease covers their ids."""
        with self._lease([], nbytes) as lease:
            if not lease:
                return None
            if (batches := list_batches()) is None:
                self.budget.end(lease)
                return None
            contents, count, outs = Contents(batches), len(batches.ids), []
            for name, reader in self.pinned.readers.items():
                size = reader.info.row_bytes
                stage = np.frombuffer(map_memory(count * size), np.uint8, count * size)
                outs.append((reader, table := stage.reshape(count, size)))
                contents.arrays[name] = functools.partial(_from_stage, table)
            contents.tasks = self.loader.row_tasks(outs, batches.ids)
            return self._started(lease, contents)

    @contextlib.contextmanager
    def _lease(self, wants: Sequence[Want], private_bytes: int) -> Iterator[Lease | None]:
        lease = self.budget.lease(self.tenant, wants, private_bytes, ahead=self.ahead)
        if lease is None:
            yield None
            return
        try:
            yield lease
        except BaseException:
            self.budget.end(lease)
            raise
        finally:
            self.budget.exit(lease)

    def _started(self, lease: Lease, contents: Contents) -> Filled:
        lease.contents = contents
        tasks = iter(functools.partial(_next_task, self.budget, lease), None)
        load = self.loader.start(tasks if contents.tasks else None, self.tenant)
        return Filled(lease, load, len(contents.batches))


def _next_task(budget: Budget, lease: Lease) -> Task | None:
    """The load stops when the lease ends. It reaches its tasks through the lease, to keep none."""
    contents = lease.contents
    if lease.ended_at is not None or (task := next(contents.tasks, None)) is None:
        return None

    def within_lease() -> None:
        if budget.enter(lease):
            try:
                task()
            finally:
                budget.exit(lease)

    return within_lease


def _from_chunks(table: Bytes, ids: Ids, shifts: Ids, places: Places, entries: Ids | range) -> Rows:
    """A row lies at its id plus its chunk's shift, which is inside a slot that the lease pins."""
    sources = shifts.take(at(places, entries))
    sources += at(ids, entries)
    return Rows(table, sources)


def _from_selection(table: Bytes, ranks: Ids, entries: Ids | range) -> Rows:
    return Rows(table, at(ranks, entries))


def _from_stage(table: Bytes, entries: Ids | range) -> Rows:
    if isinstance(entries, range):
        return Rows(table, np.arange(entries.start, entries.stop))
    return Rows(table, entries)
