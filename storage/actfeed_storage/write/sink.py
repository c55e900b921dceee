"""Where a writer's bytes go. The rest of the writer knows only keys, like `resid/c/3/0`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.io.files import Files


class Upload(ABC):
    """A file being written. Readers see none of it until `publish`, and then all of it."""

    @abstractmethod
    def write(self, buffers: list[Bytes]) -> None:
        """Add these flat buffers, which are not needed afterwards."""

    @abstractmethod
    def publish(self) -> None:
        """Replace whatever is at the key, unless another writer has claimed the store since."""

    @abstractmethod
    def close(self) -> None:
        """Drop the bytes if they were not published."""


class Sink(ABC):
    """One store, as its writer sees it. Rank 0 claims it, and the other ranks join that claim."""

    files: Files
    """Reads back what was published."""
    publishers = 1
    """How many shards are worth publishing at once."""
    most_file_bytes = 1 << 62
    look_seconds = 0.0
    """The followers' places are read at most this often."""

    @abstractmethod
    def claim(self) -> str:
        """Become the only writer, and drop earlier writers' uploads. Returns a token for `join`."""

    @abstractmethod
    def join(self, token: str) -> None:
        """Write under another rank's claim."""

    @abstractmethod
    def release(self) -> None:
        """Give up the claim."""

    @abstractmethod
    def is_claimed(self) -> bool:
        """False once another writer has taken the store over, or a commit's fate is unknown."""

    @abstractmethod
    def check_claim(self) -> None:
        """Raise `StoreLockedError` if another writer has taken the store over."""

    @abstractmethod
    def upload(self, key: str, *, durable: bool = True) -> Upload:
        """Begin a file. One that is not `durable` need not survive a crash."""

    @abstractmethod
    def scratch_key(self, label: str) -> str:
        """A key for a temporary file, the same on all ranks. The next claim removes that file."""

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """What is in a folder, where "" is the root, without the sink's own files."""

    @abstractmethod
    def own_folders(self) -> list[str]:
        """The folders in the root that a writer may remove: no links, and none it cannot read."""

    @abstractmethod
    def is_empty(self, apart_from: Sequence[str] = ()) -> bool:
        """Whether nothing else lies where the store is to be."""

    @abstractmethod
    def make_folder(self, key: str) -> None:
        """For the files of other programs."""

    @abstractmethod
    def remove(self, *keys: str) -> None:
        """Remove those files, and those folders with all that is in them, that are there."""

    def shard_mark(self) -> bytes:
        """Bytes for a shard to hold before its index, which no reader looks at."""
        return b""

    def put(self, key: str, data: bytes) -> None:
        with closing(self.upload(key)) as upload:
            upload.write([np.frombuffer(data, np.uint8)])
            upload.publish()
