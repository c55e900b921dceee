"""The gRPC service: admits each call, checks its token, and routes it to what answers it."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from actfeed_proto import status
from actfeed_proto.errors import (
    Error,
    InvalidArgumentError,
    NotYetKnownError,
    StorageError,
    SubsetMissingError,
)
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE
from actfeed_server.engine.catalog import no_such_store
from actfeed_server.engine.engine import Engine
from actfeed_server.limits import OverLimitError
from actfeed_server.metrics import Metrics
from actfeed_server.rpc import following, lookups
from actfeed_server.rpc.access import Grant, Tokens
from actfeed_server.rpc.admission import OpenCall, OpenCalls
from actfeed_server.rpc.call import Call
from actfeed_server.rpc.requests import Requests
from actfeed_server.rpc.stream import Offers, serve_stream
from actfeed_storage.base.arguments import listing

logger = logging.getLogger(__name__)

_FEWEST_OTHER_CALLS = 64


class _Method(NamedTuple):
    """A call that touches a store. There is no way to route one past the token's check."""

    request: type[Message]
    store: Callable[[Any], str]
    answer: Callable[[Engine, Call, Any], None]
    requests: Callable[..., Iterator[Any]] | None = None
    """Reads the rest, for a call that takes many."""


def _own_store(request: Any) -> str:
    return str(request.store)


def _feeds_store(request: Any) -> str:
    return str(request.feed.store)


def _streams_store(request: pb.StreamRequest) -> str:
    if not request.HasField("start"):
        raise InvalidArgumentError("a stream's first request must be its start")
    return request.start.feed.store


_LOOKUPS = {
    "PutSubset": _Method(pb.SubsetPiece, _own_store, lookups.put_subset, Requests.subset_pieces),
    "DescribeStore": _Method(pb.DescribeStoreRequest, _own_store, lookups.describe_store),
    "OpenFeed": _Method(pb.FeedSpec, _own_store, lookups.open_feed),
    "GetRowIds": _Method(pb.RowIdsRequest, _feeds_store, lookups.get_row_ids),
    "Gather": _Method(pb.GatherRequest, _feeds_store, lookups.gather),
    "GetSpan": _Method(pb.SpanRequest, _feeds_store, following.get_span),
    "GetMoments": _Method(pb.MomentsRequest, _feeds_store, lookups.get_moments),
}
_ONE_REPLY = ("ListStores", "PutSubset")


class Service:
    def __init__(self, engine: Engine, metrics: Metrics, offers: Offers, tokens: Tokens) -> None:
        self._engine = engine
        self._metrics = metrics
        stream = functools.partial(serve_stream, metrics, offers)
        self._methods = {
            **_LOOKUPS,
            "SetPlace": _Method(
                pb.Place, _own_store, functools.partial(following.set_place, metrics)
            ),
            "Stream": _Method(pb.StreamRequest, _streams_store, stream, Requests.credits),
        }
        self._tokens = tokens
        streams = engine.limits.streams
        others = max(streams, _FEWEST_OTHER_CALLS)
        self.calls = OpenCalls(streams, others)
        self.threads = streams + others
        """How many of gRPC's threads the admitted calls may hold."""
        self.ended_calls = 0

    def handler(self) -> grpc.GenericRpcHandler:
        """To gRPC every method streams raw bytes both ways, which is the same on the wire.

        For a method of one request it would wait for that on a pool thread, with no time limit,
        before any of these checks.
        """
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_stream_rpc_method_handler(functools.partial(self._handle, name))
            for name in ("ListStores", *self._methods)
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def cut_stalled(self) -> None:
        for opened in self.calls.current():
            if opened.call.cut_if_stalled(self._engine.limits.stall_seconds):
                self._metrics.refused("stalled")
                logger.info("cut off a stalled call", extra=opened.facts())

    def end_revoked(self) -> None:
        """End the calls that the tokens and the catalog no longer allow."""
        for opened in self.calls.current():
            try:
                self._authorize(opened)
            except Error as error:
                opened.call.fail(error)

    def _handle(
        self, method: str, raw: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        call = Call(context, raw, heartbeats=method not in _ONE_REPLY)
        metadata = dict(context.invocation_metadata())
        opened = OpenCall(method, call, context.peer(), str(metadata.get("authorization", "")))
        try:
            # Before admission, so that strangers cannot fill the daemon.
            opened.client = self._authorize(opened).name or _certificate_name(context)
            leave = self.calls.admit(opened)
            call.stack.callback(self._count_ended)
            call.stack.callback(leave)
            try:
                yield from call.run(lambda _: self._work(opened))
            finally:
                leave()
        except Error as error:
            self._report(opened, error)
            status.abort(context, error)

    def _count_ended(self) -> None:
        self.ended_calls += 1

    def _work(self, opened: OpenCall) -> None:
        call = opened.call
        requests = Requests(call, self._engine)
        if opened.method == "ListStores":
            requests.first(pb.ListStoresRequest)
            stores = self._visible(self._authorize(opened))
            return call.send([pb.ListStoresResponse(stores=stores).SerializeToString()])
        method = self._methods[opened.method]
        request: Any = requests.first(method.request)
        opened.store = method.store(request)
        self._authorize(opened)
        if opened.is_stream:
            opened.run = request.start.run
            logger.info("stream opened", extra=opened.facts())
            call.stack.callback(logger.info, "stream closed", extra=opened.facts())
        if method.requests:
            request = method.requests(requests, request)
        return method.answer(self._engine, call, request)

    def _authorize(self, opened: OpenCall) -> Grant:
        grant = self._tokens.identify(opened.authorization)
        if (store := opened.store) is not None:
            grant.require(store)
            if self._engine.catalog.locate(store) is None:
                raise no_such_store(store, f"it serves {listing(self._visible(grant))}")
        return grant

    def _visible(self, grant: Grant) -> list[str]:
        return list(filter(grant.covers, self._engine.catalog.names()))

    def _report(self, opened: OpenCall, error: Error) -> None:
        if isinstance(error, SubsetMissingError | NotYetKnownError):  # Clients expect these.
            return
        kind = type(error).__name__
        facts = {**opened.facts(), "kind": kind, "error": str(error)}
        if opened.store and (isinstance(error, StorageError) or type(error) is Error):
            self._metrics.failed(opened.store, error)
            logger.warning("call failed", extra=facts)
        else:
            self._metrics.refused(_refusal_reason(error))
            logger.info("call refused", extra=facts)


def _refusal_reason(error: Error) -> str:
    """The name of the limit, or else the kind of error in the same style: `not_found`."""
    if isinstance(error, OverLimitError):
        return error.limit
    return "_".join(re.findall("[A-Z][a-z]+", type(error).__name__.removesuffix("Error"))).lower()


def _certificate_name(context: grpc.ServicerContext) -> str:
    names: Any = context.auth_context().get("x509_common_name", ())
    return b" ".join(names).decode(errors="replace")
