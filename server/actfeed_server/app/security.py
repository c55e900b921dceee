"""The daemon's TLS files, and the check that it is not exposed by mistake."""

from typing import Any

import grpc

from actfeed_proto.credentials import read_certificates, read_key_pair
from actfeed_proto.errors import InvalidArgumentError
from actfeed_server.app.listening import is_local
from actfeed_server.app.settings import Settings


class Certificates:
    """The daemon's TLS files. After `reload`, new connections get the new ones."""

    def __init__(self, settings: Settings) -> None:
        if bool(settings.tls_cert) != bool(settings.tls_key):
            raise InvalidArgumentError("--tls-cert and --tls-key go together; give both")
        if settings.tls_client_ca and not settings.tls_cert:
            raise InvalidArgumentError("--tls-client-ca needs TLS; give --tls-cert and --tls-key")
        self._settings = settings
        self._unused: list[grpc.ServerCertificateConfiguration] = []
        self.credentials: grpc.ServerCredentials | None = None
        self.reload()
        if self._unused:
            self.credentials = grpc.dynamic_ssl_server_credentials(
                self._unused.pop(), self._fetch, bool(settings.tls_client_ca)
            )

    def reload(self) -> None:
        cert, key, ca = (
            self._settings.tls_cert,
            self._settings.tls_key,
            self._settings.tls_client_ca,
        )
        if cert and key:
            pair = read_key_pair(cert, key, "--tls-cert", "--tls-key")
            authorities = read_certificates(ca, "--tls-client-ca") if ca else None
            self._unused = [grpc.ssl_server_certificate_configuration([pair], authorities)]

    def _fetch(self) -> Any:
        """gRPC asks before each handshake, one at a time. None keeps what it has."""
        unused = self._unused
        return unused.pop() if unused else None


def check_exposure(settings: Settings) -> None:
    """Refuse to let other hosts read stores or tokens, unless the operator insists."""
    if settings.insecure or is_local(settings.listen):
        return
    if not (settings.tokens or settings.tls_client_ca):
        risk = "anyone who reaches it could read every store"
        remedy = "--tokens or --tls-client-ca, with --tls-cert and --tls-key"
    elif not settings.tls_cert:
        risk, remedy = "tokens would cross the network in plain text", "--tls-cert and --tls-key"
    else:
        return
    raise InvalidArgumentError(
        f"refusing to listen on {settings.listen}, since {risk}; add {remedy}, "
        "or --insecure if you trust the network"
    )
