"""What a daemon is asked to do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from actfeed_server.engine.catalog import Served
from actfeed_server.limits import Limits
from actfeed_storage.base.host_memory import default_budget
from actfeed_storage.read.opening import ReadOptions

DEFAULT_LISTEN = "127.0.0.1:7440"
DEFAULT_METRICS = "127.0.0.1:7441"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Settings:
    stores: Mapping[str, str] | None
    listen: str = DEFAULT_LISTEN
    metrics: str | None = DEFAULT_METRICS
    memory: int = field(default_factory=default_budget)
    threads: int = field(default_factory=usable_cores)
    read: ReadOptions = field(default_factory=lambda: ReadOptions(direct_io=True))
    folders: tuple[tuple[str, Path], ...] = ()
    health: str | None = None
    """A second address, in plain text, that serves only health checks."""
    bulk_port: int | None = 0
    """For rows over plain TCP, at the host of `listen`. 0 takes a free port; None has none."""
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tokens: Path | None = None
    insecure: bool = False
    limits: Limits = field(default_factory=Limits)
    drain_seconds: float = 20
    log_format: str = "json"
    address_file: Path | None = None

    @property
    def has_bulk_port(self) -> bool:
        """Never with TLS, whose rows must not travel in clear, nor for a Unix socket."""
        return not (self.bulk_port is None or self.tls_cert or self.listen.startswith("unix:"))

    @property
    def served(self) -> Served:
        return Served(self.stores, self.folders)
