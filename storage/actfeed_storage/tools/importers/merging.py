"""Puts the entries of files that hold the same rows side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import is_float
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
    if not isinstance(ours, np.ndarray) or not isinstance(theirs, np.ndarray):
        return isinstance(ours, np.ndarray) == isinstance(theirs, np.ndarray)
    floats = is_float(ours.dtype.name) and is_float(theirs.dtype.name)
    return ours is theirs or np.array_equal(ours, theirs, equal_nan=floats)
