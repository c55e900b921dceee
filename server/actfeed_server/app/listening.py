"""Binds the daemon's addresses, and refuses to share one."""

import fcntl
import ipaddress
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, start_http_server

from actfeed_proto.errors import InvalidArgumentError

_HTTP_SECONDS = 10


def split_address(address: str, flag: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 1 << 16):
        raise InvalidArgumentError(
            f"{flag} ({address!r}) must be HOST:PORT, such as 127.0.0.1:7440"
        )
    return host, int(port)


def is_local(address: str) -> bool:
    """Whether only this host can reach `address`."""
    if address.startswith("unix:"):
        return True
    try:
        found = _resolved(*split_address(address, "--listen"))
    except OSError as error:
        raise _cannot_listen(address, "--listen", error) from error
    return all(ipaddress.ip_address(target[0]).is_loopback for _, target in found)


def reachable(address: str) -> str:
    """`address` as other hosts must give it: a wildcard becomes this host's name."""
    host, _, port = address.rpartition(":")
    return f"{socket.gethostname()}:{port}" if host in ("0.0.0.0", "[::]") else address


def bind_grpc(
    server: grpc.Server,
    address: str,
    flag: str,
    stack: ExitStack,
    tls: grpc.ServerCredentials | None = None,
) -> str:
    """Returns the address with its real port."""

    def bind() -> int:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)

    try:
        if address.startswith("unix:"):
            _lock_socket_path(Path(address.removeprefix("unix:").removeprefix("//")), stack)
            bind()
            return address
        host, port = split_address(address, flag)
        # gRPC would settle for one of a name's addresses, and does not say why a bind failed.
        for family, target in _resolved(host, port):
            if family == socket.AF_INET or host.startswith("["):
                socket.create_server(target, family=family).close()
        return f"{host}:{bind()}"
    except (OSError, RuntimeError) as error:
        raise _cannot_listen(address, flag, error) from error


def bind_bulk(listen: str, port: int, stack: ExitStack) -> list[socket.socket]:
    """A listener at each address of the host in `listen`, all on one port."""
    host, listeners = split_address(listen, "--listen")[0], list[socket.socket]()
    try:
        # gRPC takes this wildcard to mean both families, and a feed may call by either.
        both = host == "0.0.0.0" and socket.has_dualstack_ipv6()
        for family, target in sorted(set(_resolved("::" if both else host, 0))):
            try:
                listener = socket.create_server(
                    (target[0], port, *target[2:]),
                    family=family,
                    backlog=socket.SOMAXCONN,
                    dualstack_ipv6=target[0] == "::" and socket.has_dualstack_ipv6(),
                )
            except OSError:
                if listeners and family != socket.AF_INET:  # Such as localhost, with IPv6 off.
                    continue
                raise
            listeners.append(stack.enter_context(listener))
            port = listener.getsockname()[1]
    except OSError as error:
        raise _cannot_listen(f"{host}:{port}", "--bulk-port", error, "port") from error
    return listeners


def bind_metrics(registry: CollectorRegistry, address: str, stack: ExitStack) -> str:
    host, port = split_address(address, "--metrics")
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise _cannot_listen(address, "--metrics", error) from error
    # Each connection takes a thread, which a silent one would keep for ever.
    handler: Any = server.RequestHandlerClass
    server.RequestHandlerClass = type("Handler", (handler,), {"timeout": _HTTP_SECONDS})
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return f"{host}:{server.server_port}"


def _resolved(host: str, port: int) -> list[tuple[int, Any]]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except ValueError:
        raise OSError(0, "not a host name") from None
    return [(family, target) for family, *_, target in found]


def _lock_socket_path(path: Path, stack: ExitStack) -> None:
    """gRPC replaces whatever socket is at its path, even one that a live daemon listens on."""
    lock = stack.enter_context(path.with_name(f"{path.name}.lock").open("ab"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(0, "Address already in use") from None


def _cannot_listen(
    address: str, flag: str, error: Exception, what: str = "address"
) -> InvalidArgumentError:
    reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
    return InvalidArgumentError(
        f"cannot listen on {address}: {reason}; stop what uses it, or give {flag} another "
        f"{what} (port 0 picks a free one)"
    )
