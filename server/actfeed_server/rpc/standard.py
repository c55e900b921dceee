"""gRPC's standard services, health and reflection. They touch no store and need no token."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from actfeed_proto import status
from actfeed_proto.errors import Error
from actfeed_proto.wire import SERVICE
from actfeed_server.rpc.requests import parsed

_SEATS = 32
THREADS = 2 * _SEATS
"""How many of gRPC's threads these services may hold."""

_Answer = Callable[[Iterator[bytes], grpc.ServicerContext], Iterator[Any]]


class _Seats:
    """A newcomer unseats the oldest call, so stalled calls can never keep a health check out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seated: list[grpc.ServicerContext] = []

    @contextlib.contextmanager
    def taken(self, context: grpc.ServicerContext) -> Iterator[None]:
        with self._lock:
            self._seated.append(context)
            oldest = self._seated.pop(0) if len(self._seated) > _SEATS else None
        if oldest:
            oldest.cancel()
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._seated.remove(context)


class StandardServices:
    def __init__(self) -> None:
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        self._reflection = reflection.ReflectionServicer(names)
        self._checks, self._streams = _Seats(), _Seats()

    def stop_serving(self) -> None:
        self._health.enter_graceful_shutdown()

    def health_handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "Check": _method(self._check, self._checks),
            "Watch": _method(self._watch, self._streams),
        }
        return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)

    def reflection_handler(self) -> grpc.GenericRpcHandler:
        methods = {"ServerReflectionInfo": _method(self._reflect, self._streams)}
        return grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, methods)

    def _check(self, raw: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
        yield self._health.Check(parsed(health_pb2.HealthCheckRequest, next(raw, None)), context)

    def _watch(self, raw: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
        request = parsed(health_pb2.HealthCheckRequest, next(raw, None))
        if request.service not in ("", SERVICE):
            request.service = "unknown"  # The servicer keeps every name that was ever watched.
        changes = self._health.Watch(request, context)
        if not context.add_callback(changes.close):  # It has ended, so nothing would wake this.
            changes.close()
        yield from changes

    def _reflect(self, raw: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
        requests = (parsed(reflection_pb2.ServerReflectionRequest, data) for data in raw)
        yield from self._reflection.ServerReflectionInfo(requests, context)


def _method(answer: _Answer, seats: _Seats) -> "grpc.RpcMethodHandler[Any, Any]":
    """Streams both ways, so that the wait for a first request takes a seat too."""

    def handle(raw: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        with seats.taken(context):
            try:
                for reply in answer(raw, context):
                    yield reply.SerializeToString()
            except Error as error:
                status.abort(context, error)

    return grpc.stream_stream_rpc_method_handler(handle)
