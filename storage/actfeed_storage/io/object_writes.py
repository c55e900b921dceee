"""Changes the objects under a URL, where need be only if nobody else has changed them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from actfeed_proto.errors import StorageUnavailableError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.io.buckets import Conflict, shared_bucket
from actfeed_storage.io.object_store import ObjectFiles
from actfeed_storage.io.retries import retrying

MOST_OBJECT_BYTES = 5_000_000_000
"""What every provider takes in one request. obstore cannot make a multipart upload conditional."""

_SMALL_BYTES = 1 << 20


class Found(NamedTuple):
    """One version of an object."""

    key: str
    size: int
    time: float
    """When it was written, by the object store's clock."""
    tags: dict[str, str]
    """What a conditional write names it by. A listing lacks those that GCS needs."""


class WritableObjects(ObjectFiles):
    """A write that fails may still take effect, then or at any later time."""

    def __init__(self, url: str, retry_seconds: float) -> None:
        super().__init__(url, retry_seconds)
        self._patient = shared_bucket(*self._bucket.address, patient=True)

    def find(self, key: str) -> Found | None:
        with contextlib.suppress(FileNotFoundError):
            return self._found(self._request(key, lambda client: client.head(self._prefix + key)))
        return None

    def below(self, key: str) -> Iterator[Found]:
        """The objects in a folder, at any depth, in the order of their keys."""
        prefix = (self._prefix + key).rstrip("/") or None
        after: str | None = None

        def page(client: Any) -> Any:  # A listing that has failed cannot go on, so each is new.
            return next(client.list(prefix, offset=after, chunk_size=1000), [])

        while found := self._request(key, page):
            yield from map(self._found, found)
            if len(found) < 1000:
                return
            after = found[-1]["path"]

    def put(self, key: str, data: bytes | IO[bytes]) -> None:
        """Whatever is there. A file goes in several parts, so it may have any size."""

        def send(client: Any) -> None:
            if not isinstance(data, bytes):
                data.seek(0)
            client.put(self._prefix + key, data)

        bucket = self._bucket if isinstance(data, bytes) and _is_small(data) else self._patient
        bucket.request(send, self.name(key), self._retry_seconds, "write")

    def put_if(self, key: str, data: bytes | Bytes, found: Found | None) -> None:
        """One attempt, which raises `Conflict` unless the object is still as it was `found`."""
        mode = found.tags if found else "create"
        bucket = self._bucket if _is_small(data) else self._patient
        path = self._prefix + key
        bucket.request(lambda client: client.put(path, data, mode=mode), self.name(key), 0, "write")

    def replace(self, key: str, data: bytes | Bytes, check: Callable[[], None]) -> None:
        """Take the place only of a version that was there before `check` last returned."""

        def attempt() -> None:
            found = self.find(key)
            check()
            self.put_if(key, data, found)

        self._until_done(key, attempt)

    def update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> None:
        """Write what `change` makes of the object's bytes, unless that is None.

        It is called again if another process writes first.
        """
        sent: list[bytes] = []

        def attempt() -> None:
            found, old = self.find(key), self.read(key)
            if old not in sent and (new := change(old)) is not None:
                sent.append(new)  # If it is found there later, only its answer was lost.
                self.put_if(key, new, found)

        self._until_done(key, attempt)

    def delete(self, key: str) -> None:
        path, name = self._prefix + key, self.name(key)
        with contextlib.suppress(FileNotFoundError):
            self._bucket.request(lambda c: c.delete(path), name, self._retry_seconds, "delete")

    def _until_done(self, key: str, attempt: Callable[[], None]) -> None:
        def once() -> None:
            try:
                attempt()
            except Conflict:
                raise StorageUnavailableError(
                    f"cannot write {self.name(key)}: it keeps changing; stop what is writing it"
                ) from None

        retrying(once, self._retry_seconds)

    def _found(self, meta: Any) -> Found:
        tags = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
        key = meta["path"].removeprefix(self._prefix)
        return Found(key, meta["size"], meta["last_modified"].timestamp(), tags)


def _is_small(data: bytes | Bytes) -> bool:
    return len(data) <= _SMALL_BYTES
