"""The files of a store on a web server, or in a dataset on the Hugging Face Hub."""

import os
import re
import urllib.parse
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from urllib3 import BaseHTTPResponse

from actfeed_proto.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    StorageError,
    StorageUnavailableError,
)
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.base.extras import import_extra
from actfeed_storage.io.files import File, FileReplacedError, Files, Stat, copy_into
from actfeed_storage.io.locations import url_scheme
from actfeed_storage.io.retries import retrying
from actfeed_storage.io.sites import CONNECTIONS, PAST_THE_END, Site, shared_site

T = TypeVar("T")

_PIECE_BYTES = 256 << 10
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_PLAIN_URL = re.compile(r"[^/@?#\s]+(/[^?#]*)?")
_DATASET = re.compile(r"datasets/([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/?]+))?(/[^?]*)?", re.A)


class WebFiles(Files):
    """The files under an http://, https:// or hf:// URL."""

    threads = 256
    concurrency = CONNECTIONS
    gap_bytes = 64 << 10
    scratch_bytes = 2 * _PIECE_BYTES
    is_writable = can_list = False

    def __init__(self, url: str, retry_seconds: float) -> None:
        scheme, rest = url_scheme(url), url.partition("://")[2].rstrip("/")
        self.location = f"{scheme}://{rest}"
        self._site = _hub_site(rest) if scheme == "hf" else _plain_site(scheme, rest)
        self._retry_seconds = retry_seconds
        self._has_read = False
        self._opening = uuid.uuid4().hex

    def read(self, key: str, limit: int = 1 << 62) -> bytes | None:
        try:
            data = super().read(key, limit)
        except AccessDeniedError:
            # A bucket or a CDN that may not be listed says 403 of a file that it does not have.
            if self._has_read:
                return None
            raise
        if data is not None:
            self._site.saw(key, data)
            self._has_read = True
        return data

    def folders(self, key: str) -> list[str]:
        return []

    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        yield key, None

    def open_anew(self, key: str) -> File:
        return _WebFile(self._site, key, self.name(key), self._retry_seconds, self._opening)


def _plain_site(scheme: str, rest: str) -> Site:
    if not _PLAIN_URL.fullmatch(rest):
        raise InvalidArgumentError(  # The URL is left out, since it may hold a secret.
            f"the store's URL must be {scheme}://HOST/PATH, with no credentials, query or fragment"
        )
    return shared_site(f"{scheme}://{rest}")


def _hub_site(rest: str) -> Site:
    if not (found := _DATASET.fullmatch(rest)):
        raise InvalidArgumentError(
            "the store's URL must be hf://datasets/OWNER/NAME, perhaps followed by @REVISION and "
            "by /PATH"
        )
    hub = import_extra("huggingface_hub", "cloud")
    endpoint = (os.environ.get("HF_ENDPOINT") or hub.constants.ENDPOINT).rstrip("/")
    revision = urllib.parse.quote(found[2] or "main", safe="%")
    root = f"{endpoint}/datasets/{found[1]}/resolve/{revision}{urllib.parse.quote(found[3] or '')}"
    return shared_site(root, hub.get_token(), is_hub=True)


class _WebFile(File):
    """`opening` stands in for the version of a file whose server states none."""

    def __init__(self, site: Site, key: str, name: str, retry_seconds: float, opening: str) -> None:
        self._site = site
        self._key = key
        self._name = name
        self._retry_seconds = retry_seconds
        self._opening = opening
        self._stat: Stat | None = None

    def stat(self) -> Stat:
        return self._stat or self._look()

    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        return self._read(None, offset, buffers)

    def read_version(self, stat: Stat, offset: int, buffers: Sequence[Bytes]) -> int:
        return self._read(stat, offset, buffers)

    def read_all(self, limit: int) -> Bytes | None:
        def receive(response: BaseHTTPResponse) -> Bytes | None:
            data = bytearray()
            for piece in response.stream(_PIECE_BYTES):
                data += piece
                if len(data) > limit:
                    return None
            self._saw(response, len(data))
            return np.frombuffer(data, np.uint8)

        return self._request(None, receive)

    def _look(self) -> Stat:
        """Not with a HEAD, which a signed address may refuse."""
        self._read(None, 0, [np.empty(1, np.uint8)])
        assert self._stat
        return self._stat

    def _read(self, expected: Stat | None, offset: int, buffers: Sequence[Bytes]) -> int:
        if not (part := range(offset, offset + sum(map(len, buffers)))):
            return 0

        def receive(response: BaseHTTPResponse) -> Stat | None:
            if response.status == PAST_THE_END:
                return None if offset else self._saw(response, 0)
            stat = self._saw(response, self._checked_size(response, part))
            if expected in (None, stat):
                self._receive(response, buffers, min(part.stop, stat.size) - offset)
            return stat

        stat, stop = self._request(part, receive), part.stop
        if stat is None:
            stat, stop = self._look(), offset
        if expected not in (None, stat):
            raise FileReplacedError(f"{self._name} was replaced while it was read; try again")
        return max(0, min(stop, stat.size) - offset)

    def _checked_size(self, response: BaseHTTPResponse, part: range) -> int:
        """The file's size, if the response holds just what the file has of `part`."""
        size, held = response.length_remaining or 0, None
        if found := _RANGE.fullmatch(response.headers.get("Content-Range", "")):
            size, held = int(found[3]), (int(found[1]), int(found[2]) + 1)
        elif response.status == 200 and response.length_remaining is not None:
            held = (0, size)
        is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
        if not is_plain or held != (part.start, min(part.stop, size)):
            raise StorageError(
                f"cannot read {self._name}: the server does not answer ranged reads, and nor does "
                "`python -m http.server`; use one that does, such as nginx, or download the store"
            )
        return size

    def _receive(self, response: BaseHTTPResponse, buffers: Sequence[Bytes], count: int) -> None:
        rest = list(buffers)
        while count and (piece := response.read(min(count, _PIECE_BYTES))):
            rest = copy_into(rest, np.frombuffer(piece, np.uint8))
            count -= len(piece)
        if count:
            raise StorageUnavailableError(
                f"cannot read {self._name}: the download broke off; check the network"
            )

    def _saw(self, response: BaseHTTPResponse, size: int) -> Stat:
        marks = (response.headers.get(name) for name in ("ETag", "Last-Modified"))
        stat = self._stat = Stat(size, " ".join(filter(None, marks)) or self._opening)
        return stat

    def _request(self, part: range | None, receive: Callable[[BaseHTTPResponse], T]) -> T:
        def attempt() -> T:
            with self._site.get(self._key, part, self._name) as response:
                return receive(response)

        return retrying(attempt, self._retry_seconds)
