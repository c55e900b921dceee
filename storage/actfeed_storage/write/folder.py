"""The sink of a store on a local or shared file system."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from actfeed_proto.errors import StorageError
from actfeed_storage.base.dtypes import Bytes
from actfeed_storage.format.manifest import ITEM_ENDS
from actfeed_storage.format.places import LOCK_FILE, PLACES
from actfeed_storage.io.durable import PARTIAL, make_folder, partial_path, sync_folder, writing
from actfeed_storage.io.files import skip_bytes
from actfeed_storage.io.local_files import LocalFiles
from actfeed_storage.write.lock import Fence, WriterLock
from actfeed_storage.write.sink import Sink, Upload

_PARTIALS = f".*{PARTIAL}"
_WRITE_BACK_BYTES = 8 << 20


class FolderSink(Sink):
    def __init__(self, root: Path) -> None:
        self._root = root
        self.files = LocalFiles(self._root)

    def claim(self) -> str:
        with writing(self._root):
            self._made_root = not self._root.exists()
            make_folder(self._root)
            self._lock = WriterLock(self._root)
            self._fence = self._lock.fence
            try:
                # A stalled writer whose lock was taken then has nothing left to rename.
                self._remove_partials()
            except BaseException:
                self.release()
                raise
        return self._fence.token

    def join(self, token: str) -> None:
        self._fence = Fence(self._root, token)
        if not self.is_claimed():
            raise StorageError(
                f"{self._root} is not the folder that rank 0 writes to; "
                "give every rank one path on a file system that they all share"
            )

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_empty() and self.is_claimed():
                self._remove_partials()
                self.remove(PLACES)
        self._lock.release()
        if self._made_root:
            with contextlib.suppress(OSError):  # It stays if a store was written in it.
                self._root.rmdir()

    def is_claimed(self) -> bool:
        with writing(self._root):
            return self._fence.holds()

    def check_claim(self) -> None:
        with writing(self._root):
            self._fence.check()

    def upload(self, key: str, *, durable: bool = True) -> Upload:
        return _FolderUpload(self._fence, key, durable)

    def scratch_key(self, label: str) -> str:
        return f".{self._fence.token}-{label}{PARTIAL}"

    def names(self, key: str) -> list[str]:
        with writing(self._root):
            folder = self._root / key
            names = os.listdir(folder) if folder.is_dir() else []
        return [n for n in names if n not in (LOCK_FILE, PLACES) and not fnmatch(n, _PARTIALS)]

    def own_folders(self) -> list[str]:
        paths = (self._root / name for name in self.names(""))
        return [p.name for p in paths if os.access(p, os.R_OK) and _is_real_folder(p)]

    def is_empty(self, apart_from: Sequence[str] = ()) -> bool:
        with writing(self._root):
            is_file = self._root.exists() and not self._root.is_dir()
        return not is_file and set(self.names("")) <= {"lost+found", *apart_from}

    def make_folder(self, key: str) -> None:
        with writing(self._root):
            make_folder(self._root / key)

    def remove(self, *keys: str) -> None:
        with writing(self._root):
            for path in (self._root / key for key in keys):
                if _is_real_folder(path):
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def _remove_partials(self) -> None:
        for folder in ("", "*/", f"{ITEM_ENDS.name}/"):
            for partial in self._root.glob(folder + _PARTIALS):
                if partial.parent.name != PLACES:  # Those are the followers' own.
                    partial.unlink(missing_ok=True)


class _FolderUpload(Upload):
    def __init__(self, fence: Fence, key: str, durable: bool) -> None:
        self._fence = fence
        self._path = fence.root / key
        self._durable = durable
        self._size = self._written_back = 0
        # It lies in its array's top folder, so that `claim` finds it without listing the shards.
        self._partial = partial_path(fence.root.joinpath(*key.split("/")[:2]))
        with writing(fence.root):
            make_folder(self._partial.parent)
            self._file = self._partial.open("xb", buffering=0)

    def write(self, buffers: list[Bytes]) -> None:
        descriptor = self._file.fileno()
        with writing(self._fence.root):
            while buffers:
                count = os.writev(descriptor, buffers)  # type: ignore[arg-type]
                self._size += count
                buffers = skip_bytes(buffers, count)
            fresh = self._size - self._written_back
            if self._durable and fresh >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                # Linux starts writing dirty pages at this advice, so fsync has less to wait for.
                os.posix_fadvise(descriptor, self._written_back, fresh, os.POSIX_FADV_DONTNEED)
                self._written_back = self._size

    def publish(self) -> None:
        with writing(self._fence.root):
            if self._durable:
                os.fsync(self._file.fileno())
            self._file.close()
            self._fence.check()
            make_folder(self._path.parent)
            self._partial.replace(self._path)
            if self._durable:
                sync_folder(self._path.parent)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The next claim removes a file that is left.
            self._file.close()
            self._partial.unlink(missing_ok=True)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
