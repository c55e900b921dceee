"""One connection to one daemon, cut off when the daemon goes silent or stalls."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message

from actfeed._remote.credentials import Credentials
from actfeed_proto import status
from actfeed_proto.errors import UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE, decode_reply

Replies = Generator[tuple[pb.Reply, memoryview], None, None]

_TICK_SECONDS = 0.2
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture loopback and cluster addresses too.
    # In gRPC's shared pool, a new connection would inherit the last attempt's backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    # Credits bound what is in flight, so HTTP/2's own window need not start small and probe.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 32 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
)


class WriterGoneError(UnavailableError):
    """The daemon answers, but waits for a followed store's writer that shows no sign of life."""


@dataclass(frozen=True)
class Patience:
    silent_seconds: float
    """With no reply at all, not even a heartbeat."""
    stalled_seconds: float
    """With heartbeats, but no progress."""


class Link:
    """Lasts for one attempt, so it never crosses a fork.

    `on_progress(answered)` hears of each advance: an answer, or a heartbeat from a busy daemon.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        patience: Patience,
        on_progress: Callable[[bool], None],
    ) -> None:
        self.address = address
        self.encrypted = credentials.encrypted
        self._channel = credentials.channel(address, CHANNEL_OPTIONS)
        self._metadata = credentials.metadata()
        self.patience = patience
        self._on_progress = on_progress
        self._silent = self._stalled = 0.0
        self._expects_heartbeats = False
        self._writer_gone = ""
        self._cut_because: str | None = None
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._watchdog = threading.Thread(target=self._watch, name="actfeed-watchdog", daemon=True)
        self._watchdog.start()

    def cut(self) -> None:
        """End any call under way. Takes no lock, so any thread may call it at any time."""
        self._orders.put("the feed was closed")

    def close(self) -> None:
        self.cut()
        self._watchdog.join()

    def replies(
        self, method: str, request: Message | Iterator[Any], *, heartbeats: bool = False
    ) -> Replies:
        """The replies to one call, with its heartbeats only if they are asked for."""
        opener = self._channel.unary_stream
        if not isinstance(request, Message):
            opener = self._channel.stream_stream  # type: ignore[assignment]
        self._silent = 0.0
        self._expects_heartbeats = True
        call, owed = self._invoke(opener, method, request), 0
        try:
            for message in call:
                reply, data = decode_reply(message)
                self._silent = 0.0
                self._writer_gone = reply.heartbeat.writer_gone or self._writer_gone
                if reply.HasField("parcel") and not (reply.parcel.in_ring or reply.parcel.in_bulk):
                    owed = reply.parcel.size
                owed -= len(data)  # Half a parcel is no answer: it is sent again after a failure.
                if not _is_no_progress(reply):
                    self._progress(answered=owed <= 0 and not reply.HasField("heartbeat"))
                if heartbeats or not reply.HasField("heartbeat"):
                    # The time that the caller takes over a reply is not the daemon's silence.
                    self._expects_heartbeats = False
                    yield reply, data
                    self._expects_heartbeats = True
        except grpc.RpcError as failure:
            raise self._error(failure) from None
        finally:
            self._expects_heartbeats = False
            call.cancel()

    def excuse(self) -> None:
        """The time since the last progress was this client's doing, not the daemon's.

        Raises if the link is cut off.
        """
        if self._cut_because:
            raise UnavailableError(self._cut_because)
        self._stalled = 0.0

    @property
    def is_cut(self) -> bool:
        return self._cut_because is not None

    @contextlib.contextmanager
    def awaiting_bytes(self) -> Iterator[Callable[[bool], None]]:
        """For the rest of an answer that comes by another way, where silence counts the same.

        The waiter often calls the result, with whether bytes have come. It raises if cut off.
        """

        def on_tick(moved: bool) -> None:
            if self._cut_because:
                raise UnavailableError(self._cut_because)
            if moved:
                self._silent = 0.0
                self._progress(answered=False)

        self._expects_heartbeats = True
        yield on_tick
        self._expects_heartbeats = False
        self._progress(answered=True)

    def reply(self, method: str, request: Message) -> pb.Reply:
        """The one reply to a call, which is empty if there was none."""
        replies = [reply for reply, _ in self.replies(method, request)]
        return replies[-1] if replies else pb.Reply()

    def stores(self) -> list[str]:
        try:
            reply = self._invoke(self._channel.unary_unary, "ListStores", pb.ListStoresRequest())
        except grpc.RpcError as failure:
            raise self._error(failure) from None
        return list(pb.ListStoresResponse.FromString(reply).stores)

    def upload(self, pieces: Iterator[pb.SubsetPiece]) -> None:
        def counted() -> Iterator[pb.SubsetPiece]:
            for piece in pieces:
                yield piece
                self._progress(answered=False)

        try:
            self._invoke(self._channel.stream_unary, "PutSubset", counted())
        except grpc.RpcError as failure:
            raise self._error(failure) from None

    def _invoke(self, opener: Any, method: str, request: object) -> Any:
        try:
            stub = opener(f"/{SERVICE}/{method}", lambda message: message.SerializeToString())
            return stub(request, metadata=self._metadata)
        except ValueError:
            if self._cut_because:
                raise UnavailableError(self._cut_because) from None
            raise

    def _error(self, failure: grpc.RpcError) -> Exception:
        if self._cut_because and self._writer_gone and self._silent <= self.patience.silent_seconds:
            return WriterGoneError(self._writer_gone)
        if self._cut_because:
            return UnavailableError(self._cut_because)
        return status.from_rpc_error(failure)

    def _progress(self, *, answered: bool) -> None:
        self._stalled, self._writer_gone = 0.0, ""
        self._on_progress(answered)

    def _watch(self) -> None:
        """Counts ticks, not the clock, so a pause of this process is not blamed on the daemon."""
        while not self._cut_because:
            try:
                self._cut_because = self._orders.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                self._stalled += _TICK_SECONDS
                self._silent += _TICK_SECONDS * self._expects_heartbeats
                if self._silent > self.patience.silent_seconds:
                    self._cut_because = f"no answer for {self.patience.silent_seconds:g} s"
                elif self._stalled > self.patience.stalled_seconds:
                    self._cut_because = f"no progress for {self.patience.stalled_seconds:g} s"
        self._channel.close()


def _is_no_progress(reply: pb.Reply) -> bool:
    """A parcel that went in bulk is progress only once its bytes have come."""
    offer = reply.WhichOneof("kind") in ("ring", "bulk")
    return offer or reply.heartbeat.stalled or bool(reply.warning) or reply.parcel.in_bulk
