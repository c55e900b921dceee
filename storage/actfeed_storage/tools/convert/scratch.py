"""The folder of a shuffle's runs, which rank 0 holds and a rerun takes up again."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from actfeed_proto.errors import Error, StorageError, StoreExistsError
from actfeed_proto.spelling import option
from actfeed_storage.format.places import LOCK_FILE
from actfeed_storage.io.durable import PARTIAL, make_folder, replace_json
from actfeed_storage.write.lock import WriterLock

RUN = ".run"
_PLAN = "actfeed-shuffle.json"


class Plan(NamedTuple):
    """Fixes which rows each run holds. It has no bearing on the new store."""

    run_rows: int
    fan_in: int
    id: str = ""


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock: WriterLock | None = None

    def take(self, key: Mapping[str, Any], plan: Plan, most_run_rows: int) -> Plan:
        """Lock the folder. An earlier attempt's plan and runs stay if they can be carried on."""
        with self.reporting():
            make_folder(self.folder)
            strangers = [entry for entry in self.folder.iterdir() if not _is_transient(entry)]
            if strangers and not (self.folder / _PLAN).exists():
                raise StoreExistsError(
                    f"{self.folder} is in the way of the shuffle's temporary files; "
                    f"move it, or choose another place with {option('scratch=')}"
                )
            self._lock = WriterLock(self.folder)
            self._remove(f".*{PARTIAL}")
            earlier_key, earlier = self._read_plan()
            if earlier and earlier_key == key and earlier.run_rows <= most_run_rows:
                return earlier
            self._remove(f"*{RUN}")
            plan = plan._replace(id=uuid.uuid4().hex)
            replace_json(self.folder / _PLAN, {"key": key, "plan": plan._asdict()})
            return plan

    def check_shared(self, plan: Plan) -> None:
        if self._read_plan()[1] != plan:
            raise StorageError(
                f"{self.folder} is not the folder that rank 0 uses; "
                f"give {option('scratch=')} a folder on a file system that all ranks share"
            )

    def release(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def remove(self, key: Mapping[str, Any]) -> None:
        """Remove this shuffle's files, and the folder unless something else is in it."""
        if self._read_plan()[0] == key:
            with self.reporting():
                for pattern in (f"*{RUN}", f".*{PARTIAL}", _PLAN):
                    self._remove(pattern)
            self.release()
            with suppress(OSError):
                self.folder.rmdir()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise StorageError(
                f"cannot use {self.folder} for the shuffle's temporary files: {error.strerror}; "
                f"make room there or choose another place with {option('scratch=')}, "
                "and run the command again"
            ) from error

    def _read_plan(self) -> tuple[object, Plan | None]:
        try:
            saved = json.loads((self.folder / _PLAN).read_bytes())
            plan = Plan(**saved["plan"])
            return saved["key"], plan if plan.run_rows >= 1 and plan.fan_in >= 2 else None
        except (OSError, ValueError, TypeError, KeyError):
            return None, None

    def _remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()


def _is_transient(entry: Path) -> bool:
    return entry.name.startswith(LOCK_FILE) or entry.suffix == PARTIAL
