"""Tokens, and which stores each may read."""

import hashlib
import hmac
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actfeed_proto.credentials import checked_token
from actfeed_proto.errors import AccessDeniedError, InvalidArgumentError
from actfeed_proto.status import UnauthenticatedError
from actfeed_server.toml_files import read_toml, refuse_unknown
from actfeed_storage.base.arguments import listing

_MIN_TOKEN_LENGTH = 16
_ENTRY = 'a line [[tokens]], then name = "..." and token = "..."'


@dataclass(frozen=True)
class Grant:
    """What a token allows. Only the token's hash is kept."""

    name: str
    stores: frozenset[str] | None = None
    digest: bytes = field(default=b"", repr=False)

    def covers(self, store: str) -> bool:
        return self.stores is None or store in self.stores

    def require(self, store: str) -> None:
        """The error is the same whether or not the store exists."""
        if not self.covers(store):
            raise AccessDeniedError(
                f"the token named {self.name!r} does not cover {store[:200]!r}; it covers "
                f"{listing(self.stores or ())}. Ask the daemon's operator to add the store"
            )


class Tokens:
    """With no file, everyone may read every store."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._grants: list[Grant] = []
        self.reload()
        if path and not self._grants:
            raise InvalidArgumentError(f"the tokens file {str(path)!r} has no token; add {_ENTRY}")

    def reload(self) -> None:
        """A faulty file changes nothing. An empty one revokes every token."""
        if self._path:
            self._grants = _read_grants(self._path)

    def identify(self, authorization: str) -> Grant:
        if not self._path:
            return Grant("")
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "the daemon needs a bearer token; pass token=, or set ACTFEED_TOKEN"
            )
        # Hashes have one length, and every one is compared, so the time taken reveals nothing.
        digest = _digest(token.strip())
        matches = [grant for grant in self._grants if hmac.compare_digest(grant.digest, digest)]
        if not matches:
            raise UnauthenticatedError(
                "the daemon does not know this token; check token= or ACTFEED_TOKEN, or ask the "
                "daemon's operator whether it was revoked"
            )
        return matches[0]


def _read_grants(path: Path) -> list[Grant]:
    document = read_toml(path, "the tokens file")
    refuse_unknown(document, ["tokens"], "key", str(path))
    entries = document.get("tokens", [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InvalidArgumentError(f"each token in {path} must be {_ENTRY}")
    grants: dict[bytes, Grant] = {}
    for number, entry in enumerate(entries, 1):
        grant = _grant(entry, f"entry {number} of {path}")
        if twin := grants.get(grant.digest):
            raise InvalidArgumentError(
                f"{twin.name!r} and {grant.name!r} in {path} have one token; give each its own"
            )
        grants[grant.digest] = grant
    return list(grants.values())


def _grant(entry: dict[str, Any], where: str) -> Grant:
    refuse_unknown(entry, ["name", "token", "stores"], "key", where)
    name, stores = entry.get("name"), entry.get("stores")
    if not (isinstance(name, str) and name):
        raise InvalidArgumentError(f'{where} needs a name for the logs, such as name = "sweep"')
    token = checked_token(entry.get("token"), f"the token in {where}")
    if len(token) < _MIN_TOKEN_LENGTH:
        raise InvalidArgumentError(
            f"the token in {where} has fewer than {_MIN_TOKEN_LENGTH} characters, so it could be "
            "guessed; make one with `openssl rand -hex 32`"
        )
    if stores is None:
        return Grant(name, None, _digest(token))
    names = stores if isinstance(stores, list) else [stores]
    if not all(isinstance(store, str) for store in names):
        raise InvalidArgumentError(f'stores in {where} must be a list of names, such as ["acts"]')
    return Grant(name, frozenset(names), _digest(token))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
