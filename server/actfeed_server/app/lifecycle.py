"""`actfeed serve` from start to exit: the first look at the stores, reloads and the drain."""

import contextlib
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from actfeed_proto.errors import Error, InvalidArgumentError
from actfeed_server.app.config import load_options, settings_from
from actfeed_server.app.daemon import Daemon
from actfeed_server.app.listening import reachable
from actfeed_server.app.logs import log_to_stderr
from actfeed_server.app.process import tune_process
from actfeed_server.app.settings import Settings
from actfeed_server.rpc.call import typed
from actfeed_storage.io.durable import replace_file
from actfeed_storage.kernels import loops

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 5.0
_FINISHED = 0  # Not the number of any signal.


def serve(flags: Mapping[str, object]) -> None:
    """Serve until SIGTERM or SIGINT. Call it on the main thread."""
    options = load_options(flags, os.environ)
    settings = settings_from(options)
    with contextlib.ExitStack() as stack:
        stack.callback(logging.getLogger().removeHandler, log_to_stderr(settings.log_format))
        signals, wake = stack.enter_context(_signals())
        tune_process()
        daemon = Daemon(settings)
        stack.callback(daemon.close)
        looked: Future[None] = Future()
        looked.add_done_callback(lambda _: wake())
        _in_background(_require_a_store, daemon, settings, looked)
        reloading = threading.Lock()

        def reload() -> None:
            with reloading:
                _reload(daemon, flags, options)

        # Calls are answered from here on, so a revocation cannot wait for a slow store to open.
        events = _reloading_on_hangup(signals, reload)
        if next(events) != _FINISHED:
            return
        looked.result()
        if settings.address_file:
            stack.enter_context(_address_file(settings.address_file, reachable(daemon.address)))
        _announce(daemon, settings)
        next(events)
        _stop(daemon, settings, events, wake)


def _reloading_on_hangup(signals: Iterator[int], reload: Callable[[], None]) -> Iterator[int]:
    """The other signals, and `_FINISHED`."""
    for number in signals:
        if number == signal.SIGHUP:
            _in_background(reload)  # It touches storage, and a hung disk must not block a stop.
        else:
            yield number


def _stop(
    daemon: Daemon, settings: Settings, events: Iterator[int], wake: Callable[[], None]
) -> None:
    logger.info("draining", extra={"seconds": settings.drain_seconds})

    def drain() -> None:
        left = daemon.drain(settings.drain_seconds)
        logger.info("stopped", extra={"calls_cut_short": left})
        wake()

    _in_background(drain)
    # Threads that are stuck in a read would keep the interpreter from exiting.
    last_resort = threading.Timer(_CLOSE_SECONDS if next(events) == _FINISHED else 0, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


def _announce(daemon: Daemon, settings: Settings) -> None:
    if not loops.COMPILED:
        logger.warning(loops.UNCOMPILED_NOTE)
    facts = {
        "address": daemon.address,
        "metrics": daemon.metrics_address,
        "health": daemon.health_address,
        "bulk_port": daemon.bulk and daemon.bulk.port,
        "memory": settings.memory,
        "threads": settings.threads,
        "tls": bool(settings.tls_cert),
        "authenticated": bool(settings.tokens or settings.tls_client_ca),
    }
    logger.info("serving", extra=facts)
    if settings.bulk_port and not daemon.bulk:
        logger.warning("--bulk-port has no effect with TLS or a Unix socket")
    metrics = daemon.metrics_address or "off"
    print(f"listening on {daemon.address}, metrics on {metrics}", flush=True)


def _require_a_store(daemon: Daemon, settings: Settings, looked: Future[None]) -> None:
    """One broken store does not stop the rest, but with nothing to serve a typo is likelier."""
    outcomes = _look_at_stores(daemon, settings)
    error = None
    for error in () if settings.folders else outcomes:
        if error is None:
            break
    if error:
        looked.set_exception(error)
    else:
        looked.set_result(None)


def _look_at_stores(daemon: Daemon, settings: Settings) -> Iterator[Error | None]:
    """Open the named stores, all at once. Yields each one's error, or None, as it comes."""
    outcomes: queue.SimpleQueue[Error | None] = queue.SimpleQueue()

    def look(name: str) -> None:
        try:
            daemon.engine.catalog.latest(name)
            outcomes.put(None)
        except Exception as failure:
            error = typed(failure)
            daemon.metrics.failed(name, error)
            logger.error("cannot open a store", extra={"store": name, "error": error})
            outcomes.put(error)

    names = list(settings.stores or ())
    for name in names:
        _in_background(look, name)
    return (outcomes.get() for _ in names)


def _reload(daemon: Daemon, flags: Mapping[str, object], running: Mapping[str, Any]) -> None:
    """Each part stands alone, so that a faulty config file cannot hold up a revocation."""

    def stores() -> None:
        options = load_options(flags, os.environ)
        settings = settings_from(options)
        daemon.engine.catalog.served = settings.served
        _look_at_stores(daemon, settings)
        keys = sorted({*options, *running} - {"stores"})
        if changed := [key for key in keys if options.get(key) != running.get(key)]:
            logger.warning("settings need a restart", extra={"keys": " ".join(changed)})

    parts = {"tokens": daemon.tokens.reload, "tls": daemon.certificates.reload, "stores": stores}
    for part, reload in parts.items():
        try:
            reload()
        except Error as error:
            logger.error("kept the old settings", extra={"part": part, "error": error})
        daemon.service.end_revoked()
    logger.info("reloaded")


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="actfeed-lifecycle", daemon=True).start()


@contextlib.contextmanager
def _signals() -> Iterator[tuple[Iterator[int], Callable[[], None]]]:
    """The numbers of signals as they come, and a function that adds `_FINISHED` to them.

    A signal may land on any thread, even one that a library started before this, where it would
    not interrupt a wait of the main thread. The wake-up pipe hears of it wherever it lands.
    """
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as heard, open(writer, "wb", 0) as told:
        os.set_blocking(writer, False)
        numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        wakeup = signal.set_wakeup_fd(writer)
        handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}

        def wake() -> None:
            with contextlib.suppress(ValueError):  # Closed, since a signal came first.
                told.write(bytes([_FINISHED]))

        try:
            yield iter(lambda: heard.read(1)[0], None), wake
        finally:
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextlib.contextmanager
def _address_file(path: Path, address: str) -> Iterator[None]:
    line = f"{address}\n".encode()
    try:
        replace_file(path, line)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write --address-file ({str(path)!r}): {error.strerror}; choose another path"
        ) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if path.read_bytes() == line:  # A successor may have replaced it.
                path.unlink()
