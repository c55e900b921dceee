"""The sink of a store in S3, Google Cloud Storage or Azure Blob Storage.

A request may reach the bucket at any time after it was sent, even after another writer has taken
the store over and committed rows. Four rules keep such a request from changing them:

1. To claim a store, a writer puts its token in the manifest, and only then reads the rest.
2. Every write looks up the object's version, then checks that token, and then names that version
   as its condition. So it can only replace what was there before a later claim.
3. No shard or manifest is written twice with the same bytes, since on S3 the bytes are the version.
4. A delete can have no condition, so shards are emptied instead. The manifest is never removed, nor
   are the small files that are named by their contents, to which rule 3 cannot apply. A late delete
   can take an array's `zarr.json`, which only other programs read, and the next claim restores.
"""

import contextlib
import json
import mmap
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence

import numpy as np

from actfeed_proto.errors import StorageError, StoreLockedError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.format.manifest import COMMIT_PAGES, METADATA
from actfeed_storage.format.places import LOCK_FILE, PLACES
from actfeed_storage.io.object_writes import MOST_OBJECT_BYTES, Found, WritableObjects
from actfeed_storage.write.bucket_lock import BucketLock
from actfeed_storage.write.sink import Sink, Upload
from actfeed_storage.write.threads import Workers

_WRITER = "actfeed_writer"
"""The group's attribute that holds the token of the last claim."""
_SCRATCH = ".scratch"
_SHARD = re.compile(r".+/c[/.]\d+(/0)*")
_BY_CONTENTS = re.compile(rf"[^/]+/centre-\w+|{COMMIT_PAGES.name}/\w+-\d+")
_RETRY_SECONDS = 120.0
_REMOVERS = 16


class BucketSink(Sink):
    files: WritableObjects
    publishers = 8  # One connection to a cloud carries about 100 MB/s.
    most_file_bytes = MOST_OBJECT_BYTES
    look_seconds = 0.5

    def __init__(self, url: str) -> None:
        self.files = WritableObjects(url, _RETRY_SECONDS)
        self._token = ""
        self._has_manifest = self._in_doubt = False

    def claim(self) -> str:
        def claimed(found: bytes | None) -> bytes | None:
            self._has_manifest = found is not None
            return found and self._marked(found)

        self._lock = BucketLock(self.files)
        self._token = self._lock.token
        try:
            self.files.update(METADATA, claimed)
            self.remove(_SCRATCH)
        except BaseException:
            self.release()
            raise
        return self._token

    def join(self, token: str) -> None:
        self._token, self._has_manifest = token, True
        if not self.is_claimed():
            raise StorageError(
                f"{self.files.location} is not the store that rank 0 writes to; "
                "give every rank the same URL and the same endpoint"
            )

    def release(self) -> None:
        self._lock.release()

    def is_claimed(self) -> bool:
        return not self._in_doubt and self._is_own(self.files.read(METADATA))

    def upload(self, key: str, *, durable: bool = True) -> Upload:
        return _BucketUpload(self, key, durable)

    def shard_mark(self) -> bytes:
        return uuid.uuid4().bytes

    def put(self, key: str, data: bytes) -> None:
        if key != METADATA:
            self.files.replace(key, data, self.check_claim)
            return

        def checked(found: bytes | None) -> bytes:
            self._require_own(found)
            return self._marked(data)

        # A commit that fails may land later. Until a new claim rules that out, the shards that
        # it names must not be cleared away.
        self._in_doubt = True
        self.files.update(METADATA, checked)
        self._has_manifest, self._in_doubt = True, False

    def check_claim(self) -> None:
        self._require_own(self.files.read(METADATA))

    def scratch_key(self, label: str) -> str:
        return f"{_SCRATCH}/{self._token}-{label}"

    def names(self, key: str) -> list[str]:
        return list(dict.fromkeys(self._names(key)))

    def own_folders(self) -> list[str]:
        return self.files.folders("")

    def is_empty(self, apart_from: Sequence[str] = ()) -> bool:
        return all(name in apart_from for name in self._names(""))

    def make_folder(self, key: str) -> None:
        """A bucket has none."""

    def remove(self, *keys: str) -> None:
        with Workers("remove", _REMOVERS) as workers:
            found = [key for some in workers.map(self._objects, keys) for key in some]
            if found := [key for key in found if key != METADATA]:
                self.check_claim()
                list(workers.map(self._remove_object, found))

    def _objects(self, key: str) -> list[str]:
        """The keys of a folder's objects, or else the key itself, that are to go."""
        found = list(self.files.below(key)) or filter(None, [self.files.find(key)])
        return [each.key for each in found if not _is_residue(each)]

    def _remove_object(self, key: str) -> None:
        if _SHARD.fullmatch(key):
            self.files.replace(key, b"", self.check_claim)
        else:
            self.files.delete(key)

    def _names(self, key: str) -> Iterator[str]:
        for found in self.files.below(key):
            name = found.key[len(key) :].lstrip("/").partition("/")[0]
            if found.size and not _is_residue(found) and name not in (LOCK_FILE, PLACES, _SCRATCH):
                yield name

    def _marked(self, document: bytes) -> bytes:
        group = json.loads(document)
        group["attributes"][_WRITER] = [self._token, uuid.uuid4().hex]
        return json.dumps(group, indent=1).encode()

    def _is_own(self, document: bytes | None) -> bool:
        if document is None:
            return not self._has_manifest
        with contextlib.suppress(ValueError, TypeError, LookupError):
            return bool(json.loads(document)["attributes"][_WRITER][0] == self._token)
        return False

    def _require_own(self, document: bytes | None) -> None:
        if not self._is_own(document):
            raise StoreLockedError(
                f"this writer no longer holds {self.files.location}: the store was removed, or "
                "taken over while it stalled; let any other writer finish, then run it again, or "
                "append, to carry on"
            )


def _is_residue(found: Found) -> bool:
    """Whether the object stays when it is removed, and so must not count as being there."""
    is_emptied = not found.size and _SHARD.fullmatch(found.key)
    return bool(is_emptied or _BY_CONTENTS.fullmatch(found.key))


class _BucketUpload(Upload):
    """The bytes wait in a temporary file with no name, which a crash cannot leave behind."""

    def __init__(self, sink: BucketSink, key: str, durable: bool) -> None:
        self._sink = sink
        self._key = key
        self._durable = durable
        with self._spooling():
            self._file = tempfile.TemporaryFile(prefix="actfeed-")  # noqa: SIM115 - See `close`.

    def write(self, buffers: list[Bytes]) -> None:
        with self._spooling():
            self._file.writelines(buffer.data for buffer in buffers)
            self._file.flush()

    def publish(self) -> None:
        files = self._sink.files
        if not self._durable:  # Its key is this claim's own, so it needs no condition.
            files.put(self._key, self._file)
            return
        with self._spooling():
            # obstore sends straight from the mapping, which ends with its last reference.
            mapped = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        files.replace(self._key, np.frombuffer(mapped, np.uint8), self._sink.check_claim)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    @contextlib.contextmanager
    def _spooling(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot hold {self._sink.files.name(self._key)} in {tempfile.gettempdir()} until "
                f"it is uploaded: {error.strerror or error}. The committed rows are safe; set "
                "TMPDIR to a folder with more room, then run it again, or append, to carry on"
            ) from error
