"""A running daemon: the service, health checks, reflection and metrics, on their addresses."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

import grpc

from actfeed_proto import local
from actfeed_server.app.listening import bind_bulk, bind_grpc, bind_metrics
from actfeed_server.app.process import release_memory
from actfeed_server.app.security import Certificates, check_exposure
from actfeed_server.app.settings import Settings
from actfeed_server.engine.catalog import Catalog
from actfeed_server.engine.engine import Engine
from actfeed_server.engine.threads import ElasticPool
from actfeed_server.memory.budget import Budget
from actfeed_server.metrics import Metrics
from actfeed_server.rpc import standard
from actfeed_server.rpc.access import Tokens
from actfeed_server.rpc.bulk import BulkServer
from actfeed_server.rpc.rings import RingServer
from actfeed_server.rpc.service import Service
from actfeed_server.rpc.stream import Offers
from actfeed_storage.io.files import close_idle_files
from actfeed_storage.order.permutation import forget_tables

logger = logging.getLogger(__name__)

_SPARE_THREADS = 16  # For refusals, when every admitted call holds a thread.
_RELEASE_GAP = 50  # A busy daemon spends a fiftieth of its time on giving memory back.
_FAREWELL_SECONDS = 0.5  # For the last statuses to reach their clients.
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),
    # A client whose host has vanished gives its memory back.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # And a connection with no call gives its descriptor back.
    ("grpc.max_connection_idle_ms", 300_000),
    ("grpc.server_handshake_timeout_ms", 30_000),
)


class Daemon:
    """Serves from creation until `close`."""

    def __init__(self, settings: Settings) -> None:
        check_exposure(settings)
        self.tokens, self.certificates = Tokens(settings.tokens), Certificates(settings)
        self._standard = standard.StandardServices()
        self._closing = threading.Event()
        with ExitStack() as stack:
            catalog, budget = Catalog(settings.served, settings.read), Budget(settings.memory)
            self.metrics = Metrics(budget, catalog.names)
            self.engine = Engine(catalog, budget, self.metrics, settings.limits, settings.threads)
            self.rings = stack.enter_context(closing(RingServer())) if local.SUPPORTED else None
            self.bulk = None
            if settings.has_bulk_port:
                self.bulk = BulkServer(settings.limits, lambda: self.metrics.refused("ticket"))
            offers = Offers(self.rings, self.bulk)
            self.service = Service(self.engine, self.metrics, offers, self.tokens)
            health = self._standard.health_handler()
            handlers = [self.service.handler(), health, self._standard.reflection_handler()]
            self._servers = [_server(handlers, self.service.threads)]
            self.address = bind_grpc(
                self._servers[0], settings.listen, "--listen", stack, self.certificates.credentials
            )
            self.health_address = None
            if settings.health:
                self._servers.append(probes := _server([health], 0))
                self.health_address = bind_grpc(probes, settings.health, "--health", stack)
            self.metrics_address = settings.metrics and bind_metrics(
                self.metrics.registry, settings.metrics, stack
            )
            if self.bulk:  # Last, so that a free port is none of those that were asked for.
                listeners = bind_bulk(settings.listen, settings.bulk_port or 0, stack)
                stack.enter_context(self.bulk.serving(listeners))
            for server in self._servers:
                server.start()
            stack.callback(self._stop_servers, None)
            housekeeper = threading.Thread(
                target=self._keep_house, name="actfeed-housekeeping", daemon=True
            )
            housekeeper.start()
            stack.callback(housekeeper.join)
            stack.callback(self._closing.set)
            self._stack = stack.pop_all()

    def drain(self, seconds: float) -> int:
        """Send feeds elsewhere, and give other calls `seconds`. Returns how many were cut short."""
        self._standard.stop_serving()
        left = self.service.calls.drain(seconds)
        self._stop_servers(_FAREWELL_SECONDS)
        return left

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop_servers(self, grace: float | None) -> None:
        for stopped in [server.stop(grace) for server in self._servers]:
            stopped.wait()

    def _keep_house(self) -> None:
        limits, ended, release_at = self.engine.limits, (0, 0), 0.0
        while not self._closing.wait(min(1.0, limits.stall_seconds / 4, limits.idle_seconds / 4)):
            try:
                self.service.cut_stalled()
                self.engine.results.expire()
                busy = bool(self.service.calls.current())
                if busy and time.monotonic() < release_at:
                    continue
                # Pool threads outlive the last call by a little, and leave memory of their own.
                threads = 0 if busy else threading.active_count()
                if ended != (ended := (self.service.ended_calls, threads)):
                    began = time.thread_time()
                    if not busy:
                        forget_tables()
                    release_memory()  # It stops every thread, for longer the more calls there are.
                    release_at = time.monotonic() + _RELEASE_GAP * (time.thread_time() - began)
                    if not busy:
                        close_idle_files()  # An open file keeps a deleted store on the disk.
            except Exception:
                logger.exception("housekeeping failed")


def _server(handlers: Sequence[grpc.GenericRpcHandler], threads: int) -> grpc.Server:
    pool: Any = ElasticPool(threads + standard.THREADS + _SPARE_THREADS, "actfeed-grpc")
    return grpc.server(pool, list(handlers), options=_GRPC_OPTIONS)
