"""How a client proves who it is, and checks the daemon."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from actfeed_proto.credentials import checked_token, read_certificates, read_key_pair
from actfeed_proto.errors import InvalidArgumentError

_TOKEN_VARIABLE = "ACTFEED_TOKEN"


@dataclass(frozen=True, kw_only=True)
class TLS:
    """How a feed connects over TLS. Files are PEM, and are read again for each connection.

    Args:
        ca: The certificates that may sign the daemon's. By default, the public authorities.
        cert: This client's certificate, for a daemon started with `--tls-client-ca`.
        key: That certificate's private key.
        server_name: The name in the daemon's certificate, if not the host in `server`.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("ca", "cert", "key"):
            if (path := getattr(self, name)) is None:
                continue
            if not isinstance(path, str | os.PathLike):
                raise InvalidArgumentError(
                    f"TLS {name} must be the path of a PEM file, not {type(path).__name__}"
                )
            # A reconnection may come after a change of working directory.
            object.__setattr__(self, name, os.path.abspath(os.path.expanduser(path)))
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS cert and key go together; give both or neither")
        if not isinstance(self.server_name, str | None):
            raise InvalidArgumentError(f"TLS server_name ({self.server_name!r}) must be text")
        _channel_credentials(self)


class Credentials:
    """A feed's `token` and `tls` arguments, checked."""

    def __init__(self, token: str | None = None, tls: bool | TLS | None = None) -> None:
        if not isinstance(tls, bool | TLS | None):
            raise InvalidArgumentError(
                f"tls must be True or an actfeed.TLS, not {type(tls).__name__}; "
                "for a private authority use tls=actfeed.TLS(ca=PATH)"
            )
        self._tls = TLS() if tls is True else tls or None
        self._token: str | None = None
        if token is not None:
            self._token = checked_token(token, "token")
        elif inherited := os.environ.get(_TOKEN_VARIABLE):
            self._token = checked_token(inherited, _TOKEN_VARIABLE)

    @property
    def encrypted(self) -> bool:
        return self._tls is not None

    def channel(self, address: str, options: Sequence[tuple[str, object]]) -> grpc.Channel:
        if not self._tls:
            return grpc.insecure_channel(address, options)
        if self._tls.server_name:
            options = [*options, ("grpc.ssl_target_name_override", self._tls.server_name)]
        return grpc.secure_channel(address, _channel_credentials(self._tls), options)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()


def _channel_credentials(tls: TLS) -> grpc.ChannelCredentials:
    authorities = read_certificates(Path(tls.ca), "TLS ca") if tls.ca else None
    if not (tls.cert and tls.key):
        return grpc.ssl_channel_credentials(authorities)
    pair = read_key_pair(Path(tls.cert), Path(tls.key), "TLS cert", "TLS key")
    return grpc.ssl_channel_credentials(authorities, *pair)
