"""Requests to one web site: its connections, its redirects, and what its failures mean."""

import contextlib
import functools
import os
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, MutableMapping

import cachetools
import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from actfeed_proto.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    StorageError,
    StorageUnavailableError,
)

CONNECTIONS = 64

_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_MOST_REDIRECTS = 10
_TARGETS, _TARGET_SECONDS = 1 << 14, 600
_DRAINED_BYTES = 64 << 10
PAST_THE_END = 416


class Site:
    """Safe to share by threads. `token` is sent to the host of `root`, and to no other.

    Where a file's redirects led is remembered, since a host that redirects to a CDN, as the Hub
    does, allows far fewer requests than a feed makes.
    """

    def __init__(self, root: str, token: str | None, is_hub: bool) -> None:
        self._root, self._token, self._is_hub = root, token, is_hub
        self._lock = threading.Lock()
        self._targets: MutableMapping[str, str] = cachetools.TTLCache(_TARGETS, _TARGET_SECONDS)
        self._digests = cachetools.LRUCache[str, int](_TARGETS)
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}

    @contextlib.contextmanager
    def get(self, key: str, part: range | None, name: str) -> Iterator[BaseHTTPResponse]:
        """A success or a 416, with its body yet to be read. `name` is for messages."""
        url = f"{self._root}/{urllib.parse.quote(key)}"
        with _typed_errors(name):
            if part:
                response = self._get_part(url, part, name)
            else:
                _, response = self._follow("GET", url, {"Cache-Control": "no-cache"}, name)
            with _released(response):
                if not _is_answer(response):
                    raise self._meaning(response, name)
                yield response

    def saw(self, key: str, data: bytes) -> None:
        """If a file has changed, the store was published anew, and its files may have moved."""
        with self._lock:
            if self._digests.get(key, hash(data)) != hash(data):
                self._targets.clear()
            self._digests[key] = hash(data)

    def _get_part(self, url: str, part: range, name: str) -> BaseHTTPResponse:
        headers = {"Range": f"bytes={part.start}-{part.stop - 1}"}
        with self._lock:
            target = self._targets.get(url)
        if target:
            response = self._send("GET", target, headers)
            if _is_answer(response) or _can_pass(response.status):
                return response
            _release(response)  # A signed address expires.
        target = self._located(url) if self._is_hub else url
        target, response = self._follow("GET", target, headers, name)
        if target != url and _is_answer(response):
            with self._lock:
                self._targets[url] = target
        return response

    def _located(self, url: str) -> str:
        """Asked with no range, as the Hub's own client asks, so that it holds for every range."""
        with _released(self._send("HEAD", url, {})) as response:
            return _next_url(url, response) or url

    def _follow(
        self, method: str, url: str, headers: Mapping[str, str], name: str
    ) -> tuple[str, BaseHTTPResponse]:
        for _ in range(_MOST_REDIRECTS):
            if _origin(url)[0] not in ("https", _origin(self._root)[0]):
                raise StorageError(
                    f"cannot read {name}: the server redirects to an address that is not "
                    "https://; correct the server, or give the address that it means"
                )
            response = self._send(method, url, headers)
            if not (following := _next_url(url, response)):
                return url, response
            _release(response)
            url = following
        raise StorageError(f"cannot read {name}: the server redirects without end; check the URL")

    def _send(self, method: str, url: str, headers: Mapping[str, str]) -> BaseHTTPResponse:
        origin, headers = _origin(url), {"User-Agent": "actfeed", **headers}
        if self._token and origin == _origin(self._root):
            headers["Authorization"] = f"Bearer {self._token}"
        with self._lock:
            if origin not in self._pools:
                self._pools[origin] = _connect(*origin)
        return self._pools[origin].urlopen(
            method, url, headers=headers, redirect=False, preload_content=False
        )

    def _meaning(self, response: BaseHTTPResponse, name: str) -> OSError:
        status = response.status
        if status in (404, 410):
            return FileNotFoundError(name)
        if status in (401, 403):
            remedy = (
                "check the dataset's name; if it is private or gated, set HF_TOKEN or log in"
                if self._is_hub
                else "check the URL, and that anyone may read it"
            )
            return AccessDeniedError(f"the server refuses access to {name} ({status}); {remedy}")
        kind = StorageUnavailableError if _can_pass(status) else StorageError
        return kind(
            f"cannot read {name}: the server answers {status}; check its health and its limits"
        )


def shared_site(root: str, token: str | None = None, *, is_hub: bool = False) -> Site:
    """One for each address and settings, since a store is opened again for every window."""
    names = (name for name in os.environ if name.lower().endswith("_proxy") or "SSL_CERT" in name)
    return _site(root, token, is_hub, frozenset((n, os.environ[n]) for n in names), os.getpid())


@functools.lru_cache(256)
def _site(root: str, token: str | None, is_hub: bool, settings: object, process: int) -> Site:
    """The process is part of the key because connections do not survive a fork."""
    return Site(root, token, is_hub)


def _connect(scheme: str, host: str) -> urllib3.PoolManager:
    options = {"maxsize": CONNECTIONS, "block": True, "timeout": _TIMEOUT, "retries": False}
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(1, None, **options)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=urllib.parse.unquote(address.auth or "") or None)
    return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=login, **options)  # type: ignore[arg-type]


def _origin(url: str) -> tuple[str, str]:
    parts = urllib.parse.urlsplit(url)
    return parts.scheme, parts.netloc.lower()


def _next_url(url: str, response: BaseHTTPResponse) -> str | None:
    location = response.get_redirect_location()
    return urllib.parse.urljoin(url, location) if location else None


def _is_answer(response: BaseHTTPResponse) -> bool:
    return response.status in (200, 206, PAST_THE_END)


def _can_pass(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


@contextlib.contextmanager
def _released(response: BaseHTTPResponse) -> Iterator[BaseHTTPResponse]:
    try:
        yield response
    finally:
        _release(response)


def _release(response: BaseHTTPResponse) -> None:
    """Keep the connection if little of the body is left."""
    if response.length_remaining is not None and response.length_remaining <= _DRAINED_BYTES:
        response.drain_conn()
    response.close()
    response.release_conn()


@contextlib.contextmanager
def _typed_errors(name: str) -> Iterator[None]:
    """urllib3's errors quote signed addresses, so none is chained."""
    try:
        yield
    except exceptions.LocationValueError:
        raise InvalidArgumentError(
            f"cannot read {name}: its address, or its proxy's, is not valid; check both"
        ) from None
    except exceptions.HTTPError as error:
        if why := getattr(error.args and error.args[0], "verify_message", None):
            raise StorageError(
                f"cannot read {name}: the server's certificate is not trusted ({why}); check the "
                "URL, or set SSL_CERT_FILE to the certificate of its authority"
            ) from None
        raise StorageUnavailableError(
            f"cannot read {name}: the connection failed, broke off or stalled "
            f"({type(error).__name__}); check the URL and the network"
        ) from None
