"""A thread that receives one feed's batches and keeps them ready, across reconnections."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from actfeed._remote.buffers import Buffers
from actfeed._remote.credits import Credits, Demand
from actfeed._remote.feed import RemoteFeed
from actfeed._remote.link import Link, Replies
from actfeed._remote.parcels import item_lengths, output_arrays
from actfeed._remote.replicas import Stop
from actfeed._remote.transports import TRANSPORTS, InMessages, OutOfReachError, StreamOptions
from actfeed_proto.errors import Error, UnavailableError
from actfeed_proto.status import IdleError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SPARE_SLOTS
from actfeed_storage.base.dtypes import Array, Bytes, Ids
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.order.rows import WHOLE, Position

logger = logging.getLogger("actfeed")

_ENDING_SECONDS = 2.0


@dataclass(eq=False)
class Tally:
    """One store's statistics, over all of its streams."""

    batches: int = 0
    rows: int = 0
    bytes: int = 0
    load_seconds: float = 0.0
    wait_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    transport: str | None = None


@dataclass
class Caller:
    """The trainer as a stream sees it, even when another thread calls `get` on its behalf."""

    warn: Callable[[Tally, str], None]
    clock: Callable[[], float] = time.monotonic
    """Across a call of `get`, it advances by the time that the trainer waited."""
    step: int = 0
    ready_batches: int = 0
    """Those that have left the stream, and that the trainer has yet to take."""


class Batch(NamedTuple):
    position: Position
    value: Any
    """Or the `Error` that making it raised, which matters only if the caller wants this batch."""
    receipts: Sequence[tuple[Tally, int, int, float]]
    """The rows, bytes and load seconds to add to each store's tally, if the caller takes it."""


class Failure(NamedTuple):
    error: BaseException
    at: float

    def is_stale(self, wait_began: float) -> bool:
        """Whether the daemons were given up on while nobody waited, so they may be back by now."""
        return isinstance(self.error, UnavailableError) and self.at < wait_began


class Receiver:
    """Streams from `start` until closed. One thread calls `get`.

    `convert(arrays, item lengths)` makes a batch's value, on the receiving thread. For a follower,
    `mark_for(batch)` tells the daemon where a batch lies.
    """

    def __init__(
        self,
        feed: RemoteFeed,
        options: StreamOptions,
        start: Position,
        parcel_batches: int,
        convert: Callable[[list[Array], Ids | None], Any],
        tally: Tally,
        caller: Caller,
        mark_for: Callable[[int], pb.Mark | None] = lambda batch: None,
    ) -> None:
        self._mark_for = mark_for
        self._feed = feed
        self._options = options
        self._parcel_batches = parcel_batches
        self._convert = convert
        self._tally = tally
        self._caller = caller
        self._next = start
        # A parcel costs the daemon the same whatever it holds. So each of W ranks starts with W
        # of its slices in one, and together they cost about as much as one rank would.
        slices = round(options.share.parts / max(1, options.share.stop - options.share.start))
        self._demand = Demand(options.prefetch, min(slices, parcel_batches))
        self._received = self._taken = 0
        self._credits: Credits | None = None
        self._queue: queue.SimpleQueue[list[Batch] | str | Failure] = queue.SimpleQueue()
        self._unpacked: deque[Batch] = deque()
        self._quantized = False
        expanded = sum(map(bool, feed.quantized.codings))
        self._expanded = Buffers(expanded * (options.prefetch + SPARE_SLOTS))
        self._stop = Stop()
        self._thread = self._started()

    def get(self) -> Batch:
        if self._unpacked:
            return self._unpacked.popleft()
        demand, caller = self._demand, self._caller
        began, clock = time.monotonic(), caller.clock()
        while not self._unpacked:
            if not self._options.prefetch:
                self._ask_for(self._taken + 1)
            starved = self._queue.empty() and 0 < self._options.prefetch < self._taken
            item = self._queue.get()
            if isinstance(item, str):
                caller.warn(self._tally, item)
            elif isinstance(item, list):
                self._unpacked.extend(item)
                self._taken += 1
                waited = max(0.0, caller.clock() - clock)
                if starved and waited:  # The caller outruns these parcels: ask for larger ones.
                    demand.batches = min(max(demand.batches, 2 * len(item)), self._parcel_batches)
                self._tally.wait_seconds += waited
                demand.waited_seconds += waited
                demand.step = caller.step
                demand.ready_batches = caller.ready_batches + self._queue.qsize() * len(item)
                self._ask_for(self._taken + self._options.prefetch)
            elif isinstance(item.error, IdleError) or item.is_stale(began):
                # Reconnect only when a batch is wanted, so that an idle feed holds no memory.
                self._thread = self._started()
            else:
                raise item.error
        return self._unpacked.popleft()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        self._unpacked.clear()
        self._expanded = Buffers(0)
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        self._queue.put(Failure(Error("the feed was closed or moved"), 0))
        self._retire_ring()

    def _ask_for(self, parcels: int) -> None:
        self._demand.parcels = parcels
        if credits := self._credits:
            credits.wake(parcels)

    def _started(self) -> threading.Thread:
        thread = threading.Thread(target=self._run, name="actfeed-prefetch", daemon=True)
        thread.start()
        return thread

    def _run(self) -> None:
        share = self._options.share
        try:
            # Neighbouring ranks read the same lanes, so they go to the same replica.
            self._feed.run(self._attempt, (share.start + 0.25) / share.parts, self._stop)
        except BaseException as error:
            self._queue.put(Failure(error, time.monotonic()))

    def _attempt(self, link: Link) -> None:
        """A transport is given up once two streams in a row have failed to reach it.

        A daemon that has just died or paused looks like one behind a firewall, but only a live
        one answers the second stream.
        """
        wanted, second_try = self._options.transport, False
        out_of_reach = self._feed.replicas.out_of_reach.setdefault(link.address, set())
        while True:
            kind = TRANSPORTS.get(wanted) or next(
                kind
                for name, kind in TRANSPORTS.items()
                if name not in out_of_reach and kind.may_suit(link)
            )
            try:
                self._stream(link, kind(link, self._options, second_try=second_try))
            except OutOfReachError as error:
                if second_try and wanted in TRANSPORTS:
                    has_worked = (link.address, wanted) in self._feed.replicas.reached
                    raise kind.giving_up(str(error), has_worked=has_worked) from None
                if second_try:
                    logger.info("trying a slower transport: %s", error)
                    out_of_reach.add(kind.name)
                second_try = not second_try

    def _stream(self, link: Link, transport: InMessages) -> NoReturn:
        self._quantized = transport.carries_quantized or self._options.keep_quantized
        start = pb.Start(
            feed=self._feed.spec,
            epoch=self._next.epoch,
            batch=self._next.batch,
            share=pb.Share(**self._options.share._asdict()),
            parcel_batches=self._parcel_batches,
            run=self._options.name,
            mark=self._mark_for(self._next.batch),
            quantized=self._quantized,
        )
        transport.ask(start)
        self._retire_ring()
        credits = self._credits = Credits(start, self._demand, self._received)
        replies = link.replies("Stream", credits.requests(), heartbeats=True)
        try:
            self._receive(link, transport, credits, replies)
        except OutOfReachError:
            credits.end()
            _await_end(link, replies)
            raise
        finally:
            replies.close()
            credits.end()
            transport.close()

    def _receive(
        self, link: Link, transport: InMessages, credits: Credits, replies: Replies
    ) -> NoReturn:
        rest = (pair for pair in replies if not pair[0].HasField("heartbeat"))
        idle_since = time.perf_counter()
        try:
            for reply, first in replies:
                if reply.HasField("parcel"):
                    data = transport.data(reply.parcel, first, rest)
                    self._tally.transport = transport.name
                    self._feed.replicas.reached.add((link.address, transport.name))
                    self._deliver(reply.parcel, data, max(idle_since, credits.asked_at()))
                    del data
                    idle_since = time.perf_counter()
                elif reply.warning:
                    self._queue.put(reply.warning)
                elif reply.heartbeat.stalled and not reply.heartbeat.writer_gone:
                    transport.on_stall()
                elif reply.HasField("ring") or reply.HasField("bulk"):
                    transport.accept(reply, credits)
        except UnavailableError as error:
            raise transport.blame(error) from None
        finally:
            rest.close()
        raise UnavailableError("the daemon ended the stream")

    def _deliver(self, parcel: pb.Parcel, data: Bytes, began: float) -> None:
        if (parcel.epoch, parcel.batch) != self._next:
            raise Error(f"the daemon sent batch {parcel.epoch, parcel.batch}, not {self._next}")
        arrays, row_bytes = self._arrays(parcel, data), self._feed.row_bytes
        lengths = item_lengths(parcel, data) if parcel.items else None
        values, row, item = [], 0, 0
        for index, rows in enumerate(parcel.rows):
            own = [array[row : row + rows] for array in arrays]
            items = parcel.items[index] if parcel.items else 0
            own_lengths = None if lengths is None else lengths[item : item + items]
            try:
                value = self._convert(own, own_lengths)
            except Error as error:
                # A traceback would keep the parcel alive, and with it a slot of the ring.
                value = error.with_traceback(None)
            values.append((value, rows, rows * row_bytes))
            row, item = row + rows, item + items
        seconds = (time.perf_counter() - began) / len(values)
        epoch, first = self._next
        self._tally.cache_hits += parcel.cache_hits
        self._tally.cache_misses += parcel.cache_misses
        self._next = self._next.advanced(len(values), self._feed.batch_count)
        self._received += 1
        self._queue.put(
            [
                Batch(Position(epoch, first + i), value, [(self._tally, rows, nbytes, seconds)])
                for i, (value, rows, nbytes) in enumerate(values)
            ]
        )

    def _arrays(self, parcel: pb.Parcel, data: Bytes) -> list[Array]:
        if not self._quantized:
            return output_arrays(parcel, data, self._feed.info.outputs)
        outputs = self._feed.quantized
        arrays = output_arrays(parcel, data, outputs.sent)
        return arrays if self._options.keep_quantized else outputs.expanded(arrays, self._expanded)

    def _retire_ring(self) -> None:
        credits, self._credits = self._credits, None
        if credits and (ring := credits.ring):
            credits.ring = None  # gRPC may hold the requests until the next garbage collection.
            ring.retire()


def _await_end(link: Link, replies: Replies) -> None:
    """Until a stream has ended, it counts against the daemon's limits and the next one's buffers.

    A daemon that does not notice the end of the requests is not waited for long.
    """
    deadline = time.monotonic() + _ENDING_SECONDS
    with contextlib.suppress(Error):
        for _ in replies:
            link.excuse()
            if time.monotonic() > deadline:
                return


def item_lengths_at(feed: RemoteFeed, position: Position, mark: pb.Mark | None) -> Ids:
    """The rows in each item of a whole batch. Only a stream tells them, so this opens one."""
    spec = pb.FeedSpec()
    spec.CopyFrom(feed.spec)
    # Row ids need no read. A `[*]` view has its items only through an array that it folds.
    folded = [name for output in feed.spec.outputs for name in output.arrays if "[*]" in name]
    del spec.outputs[:]
    spec.outputs.add(arrays=folded[:1] or [ROW_ID])
    spec.identity = spec.fingerprint = ""
    bare, options = (
        RemoteFeed.open(feed.replicas, spec, feed.subset),
        StreamOptions(WHOLE, 0, "grpc", ""),
    )
    caller = Caller(warn=lambda *_: None)  # The feed's own stream gives any warning that applies.
    receiver = Receiver(
        bare, options, position, 1, lambda _, lengths: lengths, Tally(), caller, lambda _: mark
    )
    with contextlib.closing(receiver):
        lengths: Ids = receiver.get().value
    return lengths
