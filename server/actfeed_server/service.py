"""The gRPC service: admits each call, checks its token, and routes it to what answers it."""

import functools
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from actfeed_proto import status
from actfeed_proto.errors import (
    Error,
    InvalidArgumentError,
    StorageError,
    SubsetMissingError,
)
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_proto.wire import SERVICE
from actfeed_server import lookups
from actfeed_server.access import Grant, Tokens
from actfeed_server.call import Call
from actfeed_server.catalog import no_such_store
from actfeed_server.limits import OverLimitError
from actfeed_server.requests import first_request, stream_requests, subset_pieces
from actfeed_server.runtime import Runtime
from actfeed_server.stream import serve_stream
from actfeed_server.visits import Visit, Visits
from actfeed_storage.store import listing

logger = logging.getLogger(__name__)

_FEWEST_OTHER_CALLS = 64
_REST_SECONDS = 0.25  # Streams busier than this would only end one another, over and over.


class _Method(NamedTuple):
    """A call that touches a store. There is no way to route one past the token's check."""

    request: type[Message]
    store: Callable[[Any], str]
    answer: Callable[[Runtime, Call, Any], None]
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


_METHODS = {
    "PutSubset": _Method(pb.SubsetPiece, _own_store, lookups.put_subset, subset_pieces),
    "DescribeStore": _Method(pb.DescribeStoreRequest, _own_store, lookups.describe_store),
    "OpenFeed": _Method(pb.FeedSpec, _own_store, lookups.open_feed),
    "Stream": _Method(pb.StreamRequest, _streams_store, serve_stream, stream_requests),
    "GetRowIds": _Method(pb.RowIdsRequest, _feeds_store, lookups.get_row_ids),
    "Gather": _Method(pb.GatherRequest, _feeds_store, lookups.gather),
    "GetMoments": _Method(pb.MomentsRequest, _feeds_store, lookups.get_moments),
}
_ONE_REPLY = ("ListStores", "PutSubset")


class Service:
    def __init__(self, runtime: Runtime, tokens: Tokens) -> None:
        self._runtime = runtime
        self._tokens = tokens
        streams = runtime.limits.streams
        others = max(streams, _FEWEST_OTHER_CALLS)
        self.visits = Visits(streams, others)
        self.threads = streams + others
        """How many of gRPC's threads the admitted calls may hold."""
        self.ended_calls = 0
        runtime.budget.reclaimers.append(self._end_resting_streams)

    def handler(self) -> grpc.GenericRpcHandler:
        """To gRPC every method streams raw bytes both ways, which is the same on the wire.

        For a method of one request it would wait for that on a pool thread, with no time limit,
        before any of these checks.
        """
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_stream_rpc_method_handler(functools.partial(self._handle, name))
            for name in ("ListStores", *_METHODS)
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def cut_stalled(self) -> None:
        for visit in self.visits.current():
            if visit.call.cut_if_stalled(self._runtime.limits.stall_seconds):
                self._runtime.metrics.refused("stalled")
                logger.info("cut off a stalled call", extra=visit.facts())

    def end_revoked(self) -> None:
        """End the calls that the tokens and the catalog no longer allow."""
        for visit in self.visits.current():
            try:
                self._authorize(visit)
            except Error as error:
                visit.call.fail(error)

    def _handle(
        self, method: str, raw: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        call = Call(context, heartbeats=method not in _ONE_REPLY)
        metadata = dict(context.invocation_metadata())
        visit = Visit(method, call, context.peer(), str(metadata.get("authorization", "")))
        try:
            # Before admission, so that strangers cannot fill the daemon.
            visit.client = self._authorize(visit).name or _certificate_name(context)
            leave = self.visits.admit(visit)
            call.stack.callback(self._count_ended)
            call.stack.callback(leave)
            try:
                yield from call.run(lambda _: self._work(visit, raw))
            finally:
                leave()
        except Error as error:
            self._report(visit, error)
            status.abort(context, error)

    def _end_resting_streams(self, nbytes: int) -> None:
        """Free `nbytes` rather than refuse a newcomer, from the streams that have rested longest.

        Each opens again when its trainer next wants a batch.
        """
        calls = [visit.call for visit in self.visits.current()]
        for call in sorted(calls, key=lambda call: call.resting_since):
            if nbytes > 0 and call.resting_since < time.monotonic() - _REST_SECONDS:
                call.fail(status.IdleError("the stream was at rest, and memory ran short"))
                nbytes -= call.reserved_bytes

    def _count_ended(self) -> None:
        self.ended_calls += 1

    def _work(self, visit: Visit, raw: Iterator[bytes]) -> None:
        call, limits = visit.call, self._runtime.limits
        if visit.method == "ListStores":
            first_request(call, raw, pb.ListStoresRequest, limits)
            stores = self._visible(self._authorize(visit))
            return call.send([pb.ListStoresResponse(stores=stores).SerializeToString()])
        method = _METHODS[visit.method]
        request: Any = first_request(call, raw, method.request, limits)
        visit.store = method.store(request)
        self._authorize(visit)
        if visit.is_stream:
            visit.run = request.start.run
            logger.info("stream opened", extra=visit.facts())
            call.stack.callback(logger.info, "stream closed", extra=visit.facts())
        if method.requests:
            request = method.requests(call, request, raw, limits)
        return method.answer(self._runtime, call, request)

    def _authorize(self, visit: Visit) -> Grant:
        grant = self._tokens.identify(visit.authorization)
        if (store := visit.store) is not None:
            grant.require(store)
            if self._runtime.catalog.locate(store) is None:
                raise no_such_store(store, f"it serves {listing(self._visible(grant))}")
        return grant

    def _visible(self, grant: Grant) -> list[str]:
        return list(filter(grant.covers, self._runtime.catalog.names()))

    def _report(self, visit: Visit, error: Error) -> None:
        if isinstance(error, SubsetMissingError):  # The usual prelude to an upload.
            return
        kind = type(error).__name__
        facts = {**visit.facts(), "kind": kind, "error": str(error)}
        if visit.store and (isinstance(error, StorageError) or type(error) is Error):
            self._runtime.metrics.failed(visit.store, error)
            logger.warning("call failed", extra=facts)
        else:
            self._runtime.metrics.refused(_refusal_reason(error))
            logger.info("call refused", extra=facts)


def _refusal_reason(error: Error) -> str:
    """The name of the limit, or else the kind of error in the same style: `not_found`."""
    if isinstance(error, OverLimitError):
        return error.limit
    return "_".join(re.findall("[A-Z][a-z]+", type(error).__name__.removesuffix("Error"))).lower()


def _certificate_name(context: grpc.ServicerContext) -> str:
    names: Any = context.auth_context().get("x509_common_name", ())
    return b" ".join(names).decode(errors="replace")
