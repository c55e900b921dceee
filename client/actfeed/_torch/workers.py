"""How a DataLoader's workers get a feed's batches: from the process that opened the feed.

gRPC does not survive a fork reliably, so a worker never talks to a daemon. It asks a relay thread
in its parent for every n-th batch, which travels in shared memory. The daemon therefore gathers
each batch once, and there is one position, the parent's, whichever workers come and go.
"""

import contextlib
import copy
import functools
import itertools
import multiprocessing
import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from actfeed._core.epochs import OpenEpoch
from actfeed._core.reader import Reader, elsewhere_error
from actfeed._core.steps import Cursor
from actfeed_proto.errors import Error, InvalidArgumentError, UnavailableError
from actfeed_storage.order.rows import Position

# gRPC's fork handlers restart its threads in the child, which now and then aborts a worker that
# never calls it. gRPC reads this when it makes its first channel.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_EARLY_PER_WORKER = 16  # A DataLoader asks for 2 a worker by default.


@dataclass
class Progress:
    """A worker's state: the feed's when the pass began, and the batches that it has passed on.

    torchdata's StatefulDataLoader saves one with each batch, and resumes each worker from its own.
    """

    feed: Mapping[str, Any] | Exception | None = None
    """An error if the worker could not join the pass."""
    taken: int = 0

    def to_dict(self) -> dict[str, Any]:
        if isinstance(self.feed, Exception):
            raise self.feed
        if self.feed is None:
            raise InvalidArgumentError(
                "a DataLoader's worker has no state until it has called iter(feed); give the "
                "loader the feed itself, return iter(feed) from your dataset's __iter__ instead "
                "of yielding from it, or use num_workers=0"
            )
        return {"feed": self.feed, "taken": self.taken}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Progress":
        if saved.keys() != {"feed", "taken"}:
            raise elsewhere_error("load a state that no worker saved")
        return cls(**saved)


class PassRequest(NamedTuple):
    """The rest of the epoch, or else what `iter_steps(n_steps, until=until)` gives."""

    epoch: bool
    n_steps: int | None = None
    until: int | None = None
    start: Position | None = None
    """Where the worker's own `seek` went."""
    resumed: Progress | None = None


@dataclass
class Pass:
    """`length` batches from `start`, or no end of them, dealt in turn to the workers."""

    state: Mapping[str, Any]
    start: Position
    length: int | None
    epoch_batches: int
    unfinished: int
    """The workers that have not yet asked for more than their last batch."""
    active: int = 0
    fetched: int = 0
    early: dict[int, Any] = field(default_factory=dict)
    """Batches fetched on the way to a later one, so that the daemon's stream stays in order."""


class _WorkerGroup(NamedTuple):
    """What tells the workers of one pass from those of any other. A DataLoader gives no id."""

    size: int
    base_seed: int
    passes_before: int
    first_process: int

    def matches(self, other: "_WorkerGroup") -> bool:
        """Whether two workers are of one pass.

        `first_process` is worked out from a worker's own process number. It comes out a little
        higher if another thread started a process between two workers, so it need only be close.
        """
        return self[:-1] == other[:-1] and abs(self.first_process - other.first_process) < self.size


@dataclass(eq=False)
class _StartingPass:
    """The pass, or the refusal, that a group's first worker got, kept until all have had it."""

    group: _WorkerGroup
    answer: Pass | Error
    joined: int = 0


@dataclass
class Address:
    """Leads from any copy of a feed back to the original."""

    pid: int = field(default_factory=os.getpid)
    key: int = field(default_factory=itertools.count().__next__)
    socket: str = ""
    passes_taken: int = 0


class Original:
    """A feed in the process that opened it, as the relay threads use it under the reader's lock."""

    def __init__(self, cursor: Cursor, reader: Reader[Any], device: torch.device | None) -> None:
        self.reader, self.address = reader, Address()
        self.starting: list[_StartingPass] = []
        self._cursor, self._device = cursor, device
        self._last_pass: Pass | None = None
        self._moves = 0
        _relay.originals[self.address.key] = self

    def require_between_passes(self) -> None:
        if self._pass and self._pass.unfinished:
            raise InvalidArgumentError(
                "a DataLoader's workers are part of the way through the feed, which cannot "
                "tell how many batches they have passed on; save between passes, save "
                "torchdata's StatefulDataLoader instead, or use num_workers=0"
            )

    def begin_pass(self, request: PassRequest, size: int) -> Pass:
        """Give `size` workers these batches, and move past them all at once.

        How far the workers have read depends on timing, so a position that followed them would
        differ from rank to rank.
        """
        self.reader.check_open()
        refuse_follower(self._cursor)
        if self._device is not None:
            raise InvalidArgumentError(
                f"a DataLoader's workers cannot pass on batches on {self._device}; "
                "use num_workers=0, or leave device out and give the DataLoader pin_memory=True"
            )
        cursor = self._cursor
        if request.resumed and isinstance(request.resumed.feed, Mapping):
            cursor.restore(self.reader, request.resumed.feed)
        if request.start is None and self._pass and self._pass.length is None:
            raise InvalidArgumentError(
                "earlier workers read an endless iter_steps(), so the feed cannot tell where "
                "they stopped; call seek(step) first"
            )
        epoch_batches = cursor.epoch_batches if request.epoch else cursor.epoch.steps
        position = request.start or cursor.position
        start = position.advanced(0, epoch_batches)
        length = request.n_steps
        if request.epoch:
            length = epoch_batches - position.batch
        elif request.until is not None:
            length = max(0, request.until - cursor.epoch.step_at(start))
        cursor.move_to(start.advanced(length or 0, epoch_batches))
        self._last_pass = Pass(
            self.reader.source.state(position), start, length, epoch_batches, size
        )
        self._moves = cursor.moves
        if request.resumed:  # The other workers carry on less than a turn away from this one.
            self._last_pass.fetched = max(0, request.resumed.taken - 1) * size
        return self._last_pass

    @property
    def _pass(self) -> Pass | None:
        """The last pass, unless the caller has moved the feed since it began."""
        return self._last_pass if self._moves == self._cursor.moves else None


def refuse_follower(cursor: Cursor) -> None:
    if isinstance(cursor.epoch, OpenEpoch):
        raise InvalidArgumentError(
            "a DataLoader's workers are dealt their batches beforehand, which a feed that follows "
            "its store cannot do; use num_workers=0, since the feed prefetches by itself"
        )


def listening(address: Address) -> Address:
    """Make ready for a copy of the feed that is about to be pickled."""
    if address.pid == os.getpid():
        address.socket = _relay.listen()
        _relay.start()
    return address


def join_pass(address: Address, request: PassRequest, progress: Progress) -> Iterator[Any]:
    """This worker's batches of the next pass, which it counts in `progress`.

    It joins at once, so that whether a pass began never depends on timing. An error waits for the
    first `next`, because a persistent worker does not survive one from `iter`.
    """
    worker = get_worker_info()
    if worker is None:
        raise elsewhere_error("iterate")
    # Two passes can have the same seed. But processes are numbered as they start, and a pass
    # starts its workers in turn, so the number of its first worker tells it from the others.
    number = re.search(r"\d+$", multiprocessing.current_process().name)
    first = int(number[0]) - worker.id if number else 0
    group = _WorkerGroup(worker.num_workers, worker.seed - worker.id, address.passes_taken, first)
    address.passes_taken += 1
    batches = _received(address.socket, (address.key, group, worker.id, request), progress)
    next(batches)
    return batches


def _received(socket: str, greeting: object, progress: Progress) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        try:
            authkey = multiprocessing.current_process().authkey
            connection = stack.enter_context(Client(socket, "AF_UNIX", authkey))
            answer = _ask(connection, greeting)
        except OSError as error:
            answer = _lost(error)
        progress.feed = answer
        yield None
        while not isinstance(answer, Exception):
            if (answer := _ask(connection, None)) is None:
                return
            if not isinstance(answer, Exception):
                progress.taken += 1
                yield answer
        raise answer


def _ask(connection: Connection, question: object) -> Any:
    try:
        connection.send(question)
        return connection.recv()
    except (OSError, EOFError) as error:
        return _lost(error)


def _lost(error: Exception) -> UnavailableError:
    return UnavailableError(
        f"the process that opened the feed does not answer ({error!r}); keep it running, "
        "or use num_workers=0"
    )


class _Relay:
    """Starts with the first fork or pickle of a feed, and lasts as long as the process."""

    def __init__(self) -> None:
        self.originals: weakref.WeakValueDictionary[int, Original] = weakref.WeakValueDictionary()
        self.listener: Listener | None = None
        self._lock = threading.Lock()
        self._started = False

    def listen(self) -> str:
        """The socket is in a folder that only this user can enter, and wants the family's key."""
        with self._lock:
            authkey = multiprocessing.current_process().authkey
            self.listener = self.listener or Listener(None, "AF_UNIX", 128, authkey)
            return str(self.listener.address)

    def start(self) -> None:
        with self._lock:
            if self.listener and not self._started:
                self._started = True
                threading.Thread(target=self._accept, name="actfeed-relay", daemon=True).start()

    def _accept(self) -> None:
        assert self.listener is not None
        try:
            while True:
                # A worker may be ended in the middle of its handshake.
                with contextlib.suppress(EOFError, ConnectionError, multiprocessing.ProcessError):
                    serve = functools.partial(self._serve, self.listener.accept())
                    threading.Thread(target=serve, name="actfeed-relay", daemon=True).start()
        finally:  # Out of descriptors or threads: waiting workers must fail, not hang.
            with self._lock:
                self.listener.close()
                self.listener, self._started = None, False

    def _serve(self, connection: Connection) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            key, group, worker, request = connection.recv()
            try:
                if (original := self.originals.get(key)) is None:
                    raise InvalidArgumentError("the feed is closed; open a new one")
                with self._joined(original, group, request) as current:
                    connection.send(current.state)
                    first = worker + (request.resumed.taken * group.size if request.resumed else 0)
                    _deal(original, current, first, group.size, connection)
            except Exception as error:
                connection.send(error)

    @contextlib.contextmanager
    def _joined(
        self, original: Original, group: _WorkerGroup, request: PassRequest
    ) -> Iterator[Pass]:
        with original.reader.lock:
            found = (f for f in original.starting if group.matches(f.group))
            if not (starting := next(found, None)):
                try:
                    starting = _StartingPass(group, original.begin_pass(request, group.size))
                except Error as refusal:
                    starting = _StartingPass(group, copy.copy(refusal))  # Without its traceback.
                original.starting.append(starting)
            starting.joined += 1
            if starting.joined == group.size:
                original.starting.remove(starting)
            if isinstance(current := starting.answer, Error):
                raise current
            current.active += 1
        try:
            yield current
        finally:
            with original.reader.lock:
                current.active -= 1
                if not current.active:
                    current.early.clear()


def _deal(original: Original, current: Pass, first: int, size: int, connection: Connection) -> None:
    def fetch(index: int) -> Any:
        return original.reader.batch_at(current.start.advanced(index, current.epoch_batches))

    for index in itertools.count(first, size):
        connection.recv()
        with original.reader.lock:
            if current.length is not None and index >= current.length:
                current.unfinished -= 1
                break
            for skipped in range(current.fetched, index):
                current.early[skipped] = fetch(skipped)
                if len(current.early) > _EARLY_PER_WORKER * size:
                    del current.early[min(current.early)]  # Its slow worker will fetch it again.
            current.fetched = max(current.fetched, index + 1)
            batch = current.early.pop(index) if index in current.early else fetch(index)
        connection.send(batch)
    connection.send(None)


def _before_fork() -> None:
    for original in list(_relay.originals.values()):
        original.address.socket = _relay.listen()


def _in_child() -> None:
    global _relay
    if _relay.listener:
        # If the child kept the socket open, it would wait on it for ever once the parent died.
        _relay.listener.close()
    _relay = _Relay()


_relay = _Relay()
os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _relay.start(), after_in_child=_in_child
)
