"""The files of a store in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from actfeed_proto.errors import Error, StorageUnavailableError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.io.buckets import PastTheEnd, shared_bucket
from actfeed_storage.io.files import File, FileReplacedError, Files, Stat, copy_into
from actfeed_storage.io.locations import bucket_parts

_PIECE_BYTES = 256 << 10

_Request = Callable[[Callable[[Any], Any]], Any]


class ObjectFiles(Files):
    """The objects under a URL. Credentials and endpoints come from the environment."""

    threads = 256
    concurrency = 64
    gap_bytes = 64 << 10
    scratch_bytes = 4 * _PIECE_BYTES

    def __init__(self, url: str, retry_seconds: float) -> None:
        scheme, bucket, names = bucket_parts(url)
        self._prefix = "".join(f"{name}/" for name in names)
        self.location = f"{scheme}://{bucket}/{self._prefix}".rstrip("/")
        self._bucket = shared_bucket(scheme, bucket)
        self._retry_seconds = retry_seconds

    def folders(self, key: str) -> list[str]:
        prefix = (self._prefix + key).rstrip("/") or None
        found = self._request(key, lambda client: client.list_with_delimiter(prefix))
        return sorted(path.rpartition("/")[2] for path in found["common_prefixes"])

    def stamps(self, key: str) -> Iterator[tuple[str, str | None]]:
        from obstore.exceptions import BaseError

        prefix = (self._prefix + key).rstrip("/") or None
        try:
            for page in self._request(key, lambda client: client.list(prefix, chunk_size=1000)):
                for meta in page:
                    stamp = repr(_stat(meta)) if meta["e_tag"] else None
                    yield meta["path"].removeprefix(self._prefix), stamp
        except (BaseError, Error, OSError, ValueError):
            yield key, None

    def open_anew(self, key: str) -> File:
        return _Object(functools.partial(self._request, key), self._prefix + key, self.name(key))

    def _request(self, key: str, ask: Callable[[Any], Any]) -> Any:
        return self._bucket.request(ask, self.name(key), self._retry_seconds)


def _stat(meta: Any) -> Stat:
    # The time counts too: a repaired object may have the tag that its damaged self had.
    return Stat(meta["size"], f"{meta['e_tag']} {meta['last_modified']}".replace('"', ""))


class _Object(File):
    def __init__(self, request: _Request, path: str, name: str) -> None:
        self._request = request
        self._path = path
        self._name = name
        self._stat: Stat | None = None

    def stat(self) -> Stat:
        return self._stat or self._head()

    def read_into(self, offset: int, buffers: Sequence[Bytes], *, aligned: bool = False) -> int:
        return self._read(None, offset, buffers)

    def read_version(self, stat: Stat, offset: int, buffers: Sequence[Bytes]) -> int:
        return self._read(stat, offset, buffers)

    def read_all(self, limit: int) -> Bytes | None:
        def get(client: Any) -> Bytes | None:
            response = client.get(self._path)
            size = self._saw(response.meta).size
            if size > limit:
                return None
            data = np.empty(size, np.uint8)
            self._receive(response, [data])
            return data

        found: Bytes | None = self._request(get)
        return found

    def _head(self) -> Stat:
        return self._saw(self._request(lambda client: client.head(self._path)))

    def _saw(self, meta: Any) -> Stat:
        stat = self._stat = _stat(meta)
        return stat

    def _read(self, expected: Stat | None, offset: int, buffers: Sequence[Bytes]) -> int:
        size = sum(map(len, buffers))
        if not size:
            return 0

        def get(client: Any) -> Stat:
            response = client.get(self._path, options={"range": (offset, offset + size)})
            stat = self._saw(response.meta)
            if expected in (None, stat):
                self._receive(response, buffers)
            return stat

        try:
            stat: Stat = self._request(get)
        except PastTheEnd:
            stat, size = self._head(), 0
        if expected not in (None, stat):
            raise FileReplacedError(f"{self._name} was replaced while it was read; try again")
        return max(0, min(size, stat.size - offset))

    def _receive(self, response: Any, buffers: Sequence[Bytes]) -> None:
        """Copy a response's body, a piece at a time."""
        from obstore.exceptions import BaseError

        start, stop = response.range
        rest, missing = list(buffers), stop - start
        with contextlib.suppress(BaseError, OSError):
            small = missing <= _PIECE_BYTES
            for piece in [response.bytes()] if small else response.stream(_PIECE_BYTES):
                data = np.frombuffer(piece, np.uint8)
                rest = copy_into(rest, data)
                missing -= len(data)
        if missing:
            raise StorageUnavailableError(
                f"cannot read {self._name}: the download broke off or stalled; "
                "check the network and the object store"
            )
