"""What all of a daemon's calls share: its stores, memory, threads and jobs."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from actfeed_proto.errors import Error, LimitError, SubsetMissingError
from actfeed_server.engine.catalog import Catalog, Snapshot
from actfeed_server.engine.cursor import Cursor
from actfeed_server.engine.feeds import ResolvedFeed, resolve_feed
from actfeed_server.engine.following import START, FollowedFeed, Origin, follow_feed
from actfeed_server.engine.job import Job
from actfeed_server.engine.loader import Loader, ReadLimits
from actfeed_server.engine.pinned import PinnedStore, check_pin, pin_store, store_for
from actfeed_server.engine.planner import Planner
from actfeed_server.engine.sizing import JobBuffers, StreamBuffers, fraction
from actfeed_server.engine.spans import StoreSpans, require_lineage
from actfeed_server.engine.spec import Caller, FeedSpec, Observer, StreamCaller, StreamSpec
from actfeed_server.engine.threads import ElasticPool
from actfeed_server.engine.uploads import Uploads
from actfeed_server.engine.watch import Watch
from actfeed_server.limits import Limits, check_limit
from actfeed_server.memory.budget import Budget, Reservation
from actfeed_server.memory.results import ResultCache
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.order.spans import Mark
from actfeed_storage.read.scan import ScanOptions, full_speed

T = TypeVar("T")

_ROOM_ROUNDS, _ROOM_SECONDS = 3, 0.3
_REST_SECONDS = 0.25  # Streams busier than this would only end one another, over and over.
_SCAN_SHARE = 4  # A scan reads ahead in at most this fraction of the unreserved memory.


@dataclass(eq=False)
class _OpenJob:
    """A job, from before its first stream has its buffers until its last one has left."""

    opening: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    job: Job | None = None
    reservation: Reservation | None = None
    cursors: set[Cursor] = field(default_factory=set)


class Engine:
    def __init__(
        self, catalog: Catalog, budget: Budget, observer: Observer, limits: Limits, threads: int
    ) -> None:
        self.catalog, self.budget, self.observer, self.limits = catalog, budget, observer, limits
        self.results = ResultCache(budget, self.reserve)
        self.uploads = Uploads(self.results, self.reserve)
        self.watch = Watch(catalog)
        self.gatherers = ElasticPool(threads, "actfeed-gather")
        # A plan may wait long, for memory or an epoch's order, and must not hold up other jobs'.
        self._planners = ElasticPool(limits.streams, "actfeed-plan")
        # One pool for each store, so that a mount that hangs takes no other store's threads.
        self._readers = weakref.WeakValueDictionary[str, ElasticPool]()
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, _OpenJob] = {}

    def reserve(self, nbytes: int, what: str) -> Reservation:
        """Rather than refuse, give up unused results, and then the streams that are at rest."""
        rounds = _ROOM_ROUNDS
        while rounds and nbytes <= self.budget.limit:
            # Another call may be quicker to take the room, so only a reservation proves it.
            with contextlib.suppress(LimitError):
                return self.budget.reserve(nbytes, what)
            if not self.results.drop_unused(self.budget.shortfall(nbytes)):
                rounds -= 1
                self._end_resting_streams(self.budget.shortfall(nbytes))
                self.budget.shortfall(nbytes, wait_seconds=_ROOM_SECONDS)
        return self.budget.reserve(nbytes, what)

    def reserve_for(self, caller: Caller, nbytes: int, what: str) -> None:
        caller.stack.callback(self.reserve(nbytes, what).release)

    def open_feed(self, spec: FeedSpec, caller: Caller, origin: Origin = START) -> ResolvedFeed:
        """The feed on the store as it is now. A follower goes on from `origin`."""
        if spec.follow:
            return self._within_limits(follow_feed(self.spans(spec, caller), origin, caller))
        feed = self.resolve(self.catalog.latest(spec.store), spec, caller)
        feed.pinned.store.require_held(feed.pinned.readers, feed.selection)
        return feed

    def spans(self, spec: FeedSpec, caller: Caller) -> StoreSpans:
        """For a follower. It waits for the first span."""
        return StoreSpans(spec, self.watch, self.results, self.scanning, caller)

    def resolve(self, snapshot: Snapshot, spec: FeedSpec, caller: Caller) -> ResolvedFeed:
        pinned = pin_store(snapshot, spec)
        scanning = functools.partial(self.scanning, pinned, spec)
        feed = resolve_feed(pinned, spec, self.results, self.uploads, caller, scanning)
        return self._within_limits(feed)

    def _within_limits(self, feed: ResolvedFeed) -> ResolvedFeed:
        nbytes = feed.order.batch_rows() * feed.pinned.served_bytes
        remedy = "lower the batch size, or ask for fewer arrays"
        check_limit("batch bytes", nbytes, self.limits.batch_bytes, "bytes in a step", remedy)
        return feed

    def on_open_store(self, spec: FeedSpec, work: Callable[[Snapshot], T]) -> T:
        """`work` on the store as it was last seen, if that holds the pin, or else as it is now."""
        if spec.identity and (snapshot := self.catalog.last_seen(spec.store)):
            try:
                return work(snapshot)
            except SubsetMissingError:
                raise
            except Error:
                pass  # The feed may have been opened on a later commit, through another daemon.
        return work(self.catalog.latest(spec.store))

    def check_store(self, pinned: PinnedStore, spec: FeedSpec) -> None:
        """Raise if the rows read so far may have come from a store that replaced the pinned one."""
        if pinned.lineage.in_doubt:
            names = list(pinned.readers)
            latest = store_for((snapshot := self.catalog.latest(spec.store)).store, names)
            check_pin(latest, spec, spec.store_rows or pinned.rows, names)
            if spec.follow:  # Its pin covers only the first span.
                require_lineage(snapshot, pinned)

    def loader(self, store: str, pinned: PinnedStore, limits: ReadLimits) -> Loader:
        report = functools.partial(self._report_read, store, pinned)
        return Loader(limits, self._read_threads(pinned), report)

    @contextlib.contextmanager
    def scanning(self, pinned: PinnedStore, spec: FeedSpec, nbytes: int) -> Iterator[ScanOptions]:
        """For a pass over about `nbytes` of the store, such as a filter's."""
        depth, memory = full_speed(pinned.store.files, nbytes)
        usage = self.budget.usage()
        memory = min(memory, max(0, usage.limit - usage.reserved) // _SCAN_SHARE)
        spec = replace(spec, store_rows=pinned.rows, identity=pinned.store.identity(pinned.rows))
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(self.budget.reserve(memory, "reading ahead").release)
            except LimitError:  # Others have just taken it, and a scan works without.
                memory = 0
            yield ScanOptions(
                self._read_threads(pinned),
                depth,
                memory,
                on_read=functools.partial(self._report_read, spec.store, pinned),
                confirm=functools.partial(self.check_store, pinned, spec),
            )

    def open_cursor(self, feed: ResolvedFeed, stream: StreamSpec, caller: StreamCaller) -> Cursor:
        """A stream's place in the job of its feed, until the caller's stack closes."""
        entry = caller.stack.enter_context(self._open_job(feed))
        with entry.opening:
            fair = self._fair_share(entry)
            shared = None if entry.job else JobBuffers.of(feed, fair)
            copies = sum(fraction(c.share) for c in entry.cursors.copy()) + fraction(stream.share)
            own = StreamBuffers.of(feed, stream, fair, self.budget.limit, copies)
            # In one piece, so that a refusal names all that the stream needs.
            nbytes = own.nbytes + (shared.nbytes if shared else 0)
            reservation = self.reserve(nbytes, "a stream's batch and decoded chunk")
            caller.stack.callback(reservation.release)
            if shared:
                entry.job = self._new_job(feed, shared)
                entry.reservation = reservation.split(shared.nbytes)
            job = entry.job
            assert job is not None
            cursor = Cursor(
                job,
                job.join(stream.share, stream.start),
                own,
                self.budget,
                caller,
                functools.partial(self._check_commits, job.feed),
                functools.partial(self.observer.hit, feed.spec.store),
            )
            entry.cursors.add(cursor)
        caller.stack.callback(entry.cursors.remove, cursor)
        caller.stack.callback(cursor.close)
        return cursor

    def _read_threads(self, pinned: PinnedStore) -> ElasticPool:
        files = pinned.store.files
        with self._lock:
            threads = ElasticPool(files.threads, "actfeed-read")
            return self._readers.setdefault(files.location, threads)

    def _report_read(
        self, store: str, pinned: PinnedStore, chunks: int, nbytes: int, seconds: float
    ) -> None:
        pinned.lineage.note_read()
        self.observer.read(store, chunks, nbytes, seconds)

    def _check_commits(self, feed: ResolvedFeed) -> None:
        """Another program's store is known only by sampling it, too costly for every segment."""
        if feed.pinned.store.has_commits:
            self.check_store(feed.pinned, feed.spec)

    def _new_job(self, feed: ResolvedFeed, buffers: JobBuffers) -> Job:
        loader = self.loader(feed.spec.store, feed.pinned, buffers.reads)
        planner = Planner(feed, self.budget, loader, buffers.plan_rows)
        return Job(feed, self.budget, loader, planner, self._planners)

    @contextlib.contextmanager
    def _open_job(self, feed: ResolvedFeed) -> Iterator[_OpenJob]:
        key: Hashable = feed.spec.store, feed.spec.fingerprint, *feed.pinned.cache_keys.values()
        with self._lock:
            if isinstance(feed, FollowedFeed):
                key = self._followers_key(key, feed.chain.origin)
            entry = self._jobs.setdefault(key, _OpenJob())
            entry.users += 1
        try:
            yield entry
        finally:
            with self._lock:
                entry.users -= 1
                if last := not entry.users:
                    del self._jobs[key]
            if last and entry.job and entry.reservation:
                entry.job.close()
                entry.reservation.release()
                if (manifest := feed.pinned.store.manifest) and manifest.keep:
                    close_idle_files()  # An open file would keep a dropped shard's space.

    def _followers_key(self, key: Hashable, mark: Mark) -> Hashable:
        """A mark is only a client's word, so it joins a job that has found the same, or none."""
        for other, entry in self._jobs.items():
            feed = entry.job and entry.job.feed
            chain = feed.chain if isinstance(feed, FollowedFeed) else None
            if chain and other == (key, chain.origin) and chain.has(mark):
                return other
        return key, mark

    def _fair_share(self, own: _OpenJob) -> int:
        """The job's share as if it had reserved nothing, so that all its ranks are sized alike."""
        with self._lock:
            others = sum(t is not own and not (t.job and t.job.idle) for t in self._jobs.values())
        reserved = sum(cursor.buffers.nbytes for cursor in own.cursors.copy())
        reserved += own.reservation.nbytes if own.reservation else 0
        usage = self.budget.usage()
        return max(0, usage.limit - usage.reserved + reserved) // (others + 1)

    def _end_resting_streams(self, nbytes: int) -> None:
        """Those that have rested longest. Each opens again when its trainer next wants a batch."""
        with self._lock:
            cursors = [cursor for t in self._jobs.values() for cursor in t.cursors.copy()]
        for cursor in sorted(cursors, key=lambda cursor: cursor.caller.resting_since):
            if nbytes > 0 and cursor.caller.resting_since < time.monotonic() - _REST_SECONDS:
                cursor.caller.give_way()
                nbytes -= cursor.buffers.nbytes
