"""One call: its work runs on a thread of its own, while gRPC's thread sends replies."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack

import grpc

from actfeed_proto.errors import Error, UnavailableError
from actfeed_proto.status import IdleError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import HEARTBEAT_SECONDS
from actfeed_server.rpc.inbox import Inbox

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0  # For a client to read why its call was ended, before it is cut off.
_BACK_OFF, _MOST_HEARTBEAT_SECONDS = 30, 4.0

_Item = tuple[Future[None] | None, Iterable[bytes]]


class CallEndedError(Exception):
    """The client has gone, so the work should stop."""


class Call:
    """`stack` holds what the work takes, and closes once its last reply is sent."""

    def __init__(
        self, context: grpc.ServicerContext, raw: Iterator[bytes], *, heartbeats: bool = True
    ) -> None:
        self.context = context
        self.inbox = Inbox(raw)
        self.stack = ExitStack()
        self.resting_since = math.inf
        """When a stream spent its last credit. It is infinity while the client is owed anything."""
        self._heartbeats = heartbeats
        self._heartbeat_seconds = HEARTBEAT_SECONDS
        self._outbox: queue.SimpleQueue[_Item | Error | None] = queue.SimpleQueue()
        self._sent = threading.Condition(threading.Lock())
        self._unsent = 0
        self._ended = False
        self._progressed = False
        self._writer_gone = ""
        self._request_due: tuple[float, Error] | None = None
        self._sending_since = math.inf
        self._cut_at = math.inf

    def run(self, work: Callable[["Call"], None]) -> Iterator[bytes]:
        """Start `work`, and yield its replies with heartbeats between them, or raise its error."""
        if not self.context.add_callback(self._end):
            self.stack.close()
            return
        try:
            threading.Thread(
                target=self._work, args=(work,), name="actfeed-call", daemon=True
            ).start()
        except RuntimeError:
            self.stack.close()
            raise UnavailableError("the daemon cannot start another thread just now") from None
        for message in self._messages():
            self._sending_since = time.monotonic()
            yield message
            self._sending_since = math.inf
            del message

    def receive(self, seconds: float, late: Error) -> bytes | None:
        """The client's next request, if any. After `seconds` the call fails with `late`."""
        self._request_due = time.monotonic() + seconds, late
        try:
            return next(self.inbox, None)
        finally:
            self._request_due = None

    def fail(self, error: Error) -> None:
        """End the call, from any thread, once the replies already queued are sent."""
        self._cut_at = min(self._cut_at, time.monotonic() + _GRACE_SECONDS)
        self._outbox.put(error)

    def cut_if_stalled(self, stall_seconds: float) -> bool:
        """End the call if its client is overdue. True if the client could not be told why."""
        now, due = time.monotonic(), self._request_due
        if self._ended:
            return False
        if now > min(self._cut_at, self._sending_since + stall_seconds):
            self.context.cancel()
            return True
        if due and now > due[0]:
            self.fail(due[1])
        return False

    def reply(self, reply: pb.Reply) -> None:
        self.send([reply.SerializeToString()])

    def send(self, messages: Iterable[bytes], after: Future[None] | None = None) -> None:
        """Queue serialised replies, to be produced once `after` is done."""
        with self._sent:
            self._unsent += 1
            if not self._ended:
                self._outbox.put((after, messages))

    def wait_sent(self, unsent: int = 0) -> None:
        """Wait until at most `unsent` calls of `send` are outstanding."""
        if self._unsent > unsent:  # Only this thread raises the count, so a low one needs no lock.
            with self._sent:
                self._sent.wait_for(lambda: self._unsent <= unsent or self._ended)
        self.progress()

    def progress(self, *_: object) -> None:
        """Note that the work is moving, or raise if nobody waits for it any more."""
        self.check_open()
        self._progressed, self._writer_gone = True, ""

    def miss_writer(self, who: str) -> None:
        self.check_open()
        self._writer_gone = who

    def check_open(self) -> None:
        if self._ended:
            raise CallEndedError

    def give_way(self) -> None:
        self.fail(IdleError("the stream was at rest, and memory ran short"))

    def _messages(self) -> Iterator[bytes]:
        while True:
            try:
                item = self._outbox.get(timeout=self._heartbeat_seconds)
            except queue.Empty:
                yield from self._heartbeat()
                continue
            if item is None:
                return
            if isinstance(item, Error):
                raise item
            ready, messages = item
            while ready:
                try:
                    failure = ready.exception(self._heartbeat_seconds)
                except TimeoutError:
                    yield from self._heartbeat()
                    continue
                if failure:
                    raise typed(failure)
                break
            try:
                yield from messages
            except CallEndedError:
                return
            except Exception as error:
                raise typed(error) from None
            del item, messages
            with self._sent:
                self._unsent -= 1
                self._sent.notify()

    def _heartbeat(self) -> Iterator[bytes]:
        stalled, self._progressed = not self._progressed and self.resting_since == math.inf, False
        if self._heartbeats:
            began = time.monotonic()
            beat = pb.Heartbeat(stalled=stalled, writer_gone=self._writer_gone)
            yield pb.Reply(heartbeat=beat).SerializeToString()
            # gRPC has one queue of events, and accepts one new call for each trip through it. So
            # when sending shows that the queue is long, heartbeats must not keep it so.
            paced = _BACK_OFF * (time.monotonic() - began)
            self._heartbeat_seconds = min(max(HEARTBEAT_SECONDS, paced), _MOST_HEARTBEAT_SECONDS)

    def _work(self, work: Callable[["Call"], None]) -> None:
        """The call ends after `stack` has closed, so the client's next one finds its room free."""
        failure = None
        try:
            with self.stack, contextlib.suppress(CallEndedError):
                try:
                    work(self)
                except (CallEndedError, grpc.RpcError):
                    return
                except Exception as error:
                    failure = typed(error)
                self.wait_sent()  # Even the replies ahead of an error still need `stack`.
        finally:
            self._outbox.put(failure)

    def _end(self) -> None:
        with self._sent:
            self._ended = True
            self._sent.notify()
        with contextlib.suppress(queue.Empty):  # Unsent replies hold their buffers.
            while True:
                self._outbox.get_nowait()
        self._outbox.put(None)


def typed(error: BaseException) -> Error:
    """`error`, or for a fault of the daemon's own, what the client may know of it."""
    if isinstance(error, Error):
        # A traceback would keep the work's buffers until the next garbage collection.
        return error.with_traceback(None)
    logger.error("internal error", exc_info=error)
    return Error(f"the daemon failed with {type(error).__name__}; its log has the details")
