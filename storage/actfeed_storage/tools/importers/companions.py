"""Finds the files that hold the token ids, masks or labels of other files' rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import is_float
from actfeed_storage.tools.importers.deferred import Deferred, Tensor, whole
from actfeed_storage.tools.importers.files import UNNAMED, Entries
from actfeed_storage.tools.importers.inputs import MASK_NAMES, TOKEN_NAMES
from actfeed_storage.tools.importers.series import series_name

Open = Callable[[Path], Entries]

SHARED = TOKEN_NAMES + MASK_NAMES
_BY_NAME = re.compile(f"({'|'.join(SHARED)})[-_.0-9]*")


class Companion(NamedTuple):
    name: str
    path: Path
    part: slice | None = None
    """Of its first axis, if the one file goes with several."""

    def entries(self, open_file: Open) -> Entries:
        return {
            self.name if key == UNNAMED else key: whole(value)[self.part]
            if self.part and isinstance(value, np.ndarray | Deferred) and value.ndim
            else value
            for key, value in open_file(self.path).items()
        }


def named_as_companions(files: Sequence[Path]) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in files:
        if match := _BY_NAME.fullmatch(path.stem.lower()):
            found.setdefault(match[1], []).append(path)
    return found


def shaped_as_companions(
    files: Sequence[Path], containers: Sequence[Path], open_file: Open
) -> dict[str, list[Path]]:
    """Bare tensors with fewer axes than other files' activations, or of integers beside floats."""
    series: dict[str, list[Path]] = {}
    for path in files:
        series.setdefault(series_name(path), []).append(path)
    ranks, bare = {}, []
    for name, paths in series.items():
        ranks[name] = _rank(entries := open_file(paths[0]))
        bare += [name] if name and list(entries) == [UNNAMED] else []
    least = max([(2, False), *ranks.values()])
    if containers and not least[1]:
        least = max(least, _rank(open_file(containers[0])))
    return {name: series[name] for name in bare if ranks[name] < least}


def _rank(entries: Entries) -> tuple[int, bool]:
    """Files of sequences continue one another, however many batch axes each has."""
    ranks = ((min(v.ndim, 3), is_float(v.dtype.name)) for v in tensors(entries))
    return max(ranks, default=(0, False))


def paired(
    name: str, paths: Sequence[Path], others: Sequence[Path], open_file: Open
) -> Iterator[Companion]:
    """One for each of `others`: `tokens_3.npy` for file 3, or its part of `tokens.npy`."""
    if len(paths) == len(others) and all(map(_same_number, paths, others)):
        yield from (Companion(name, path) for path in paths)
        return
    fault = ""
    if len(paths) == 1 and not _numbers(paths[0]):
        ends = np.cumsum([length(open_file(path)) for path in others]).tolist()
        if (found := length(open_file(paths[0]))) == ends[-1]:
            yield from (Companion(name, paths[0], part) for part in map(slice, [0, *ends], ends))
            return
        fault = f": {paths[0].name} has {found:,} entries and they have {ends[-1]:,}"
    raise InvalidArgumentError(
        f"the {len(paths):,} {name!r} files in {paths[0].parent} do not pair with its "
        f"{len(others):,} other files{fault}; give one for each, under the same number, or one "
        "for all, or move them away"
    )


def tensors(entries: Entries) -> list[Tensor]:
    return [v for v in entries.values() if isinstance(v, np.ndarray | Deferred) and v.ndim]


def length(entries: Entries) -> int:
    """Of the largest tensor's first axis."""
    found = tensors(entries)
    return max(found, key=lambda values: values.size).shape[0] if found else 0


def _numbers(path: Path) -> list[int]:
    return list(map(int, re.findall("[0-9]+", path.stem)))


def _same_number(companion: Path, path: Path) -> bool:
    ours = _numbers(companion)
    return not ours or ours == _numbers(path)[-len(ours) :]
