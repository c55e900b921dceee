"""Puts the entries of files that hold the same rows side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import is_float
from actfeed_storage.tools.importers.deferred import Deferred, whole
from actfeed_storage.tools.importers.files import Entries


def merged(files: Mapping[Path, Entries]) -> dict[str, object]:
    """A tensor that several of the files hold, such as the token ids, must be the same in each."""
    entries: dict[str, object] = {}
    holders: dict[str, Path] = {}
    for path, theirs in files.items():
        for name, value in theirs.items():
            holder = holders.setdefault(name, path)
            if not _alike(entries.setdefault(name, value), value):
                raise InvalidArgumentError(
                    f"{path} and {holder} differ in {name!r}, so they hold different tokens and "
                    "their rows do not line up; import them separately"
                )
    return entries


def _alike(ours: object, theirs: object) -> bool:
    tensor = np.ndarray | Deferred
    if not isinstance(ours, np.ndarray | Deferred) or not isinstance(theirs, np.ndarray | Deferred):
        return isinstance(ours, tensor) == isinstance(theirs, tensor)
    floats = is_float(ours.dtype.name) and is_float(theirs.dtype.name)
    return ours is theirs or np.array_equal(whole(ours), whole(theirs), equal_nan=floats)
