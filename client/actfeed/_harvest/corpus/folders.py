"""Finds the files of a corpus."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from actfeed._core.arguments import warn
from actfeed._harvest.corpus.files import SUFFIXES, format_of
from actfeed._harvest.vocabulary import RECORD
from actfeed_proto.errors import NotFoundError
from actfeed_storage.base.arguments import listing
from actfeed_storage.tools.importers.arrow import saved_files
from actfeed_storage.tools.importers.files import natural_order, visible_entries

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_Choose = Callable[[list[Path]], list[Path]]

_METADATA = (
    *(RECORD, "dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
    *("dataset-metadata.json", "croissant.json", "readme.md", "readme", "license", "license.md"),
)
# A folder's files of these kinds are its corpus, whatever lies beside them, such as a CSV of
# statistics. Adding a kind here would change the rows of a harvest that is being resumed.
_PREFERRED = re.compile(r"\.(txt|text|jsonl|ndjson|json|parquet)(\.gz|\.bz2|\.xz)?$", re.IGNORECASE)
_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


def find_files(paths: Paths) -> list[Path]:
    """The files in the order given. A folder stands for the corpus files below it."""
    return _found(paths, _corpus_files)


def find_media(paths: Paths, suffixes: Collection[str]) -> list[Path]:
    """As `find_files`, where a folder stands for its files that have these suffixes."""
    return _found(paths, lambda files: [path for path in files if path.suffix.lower() in suffixes])


def _found(paths: Paths, choose: _Choose) -> list[Path]:
    if isinstance(paths, set | frozenset):  # Ranks and later runs must agree on the order.
        paths = natural_order(map(Path, paths))
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        if not path.exists():
            raise NotFoundError(f"there is no file {path}; check the path")
        found += _chosen(path, choose) if path.is_dir() else [path]
    return found


def _corpus_files(files: list[Path]) -> list[Path]:
    return (
        [path for path in files if _PREFERRED.search(path.name)]
        or [path for path in files if format_of(path) in SUFFIXES]
        or (files if len(set(map(format_of, files))) == 1 else [])
    )


def _chosen(folder: Path, choose: _Choose) -> list[Path]:
    files = list(_files_below(folder))
    chosen = choose(files)
    taken = set(chosen)
    others = [path.relative_to(folder) for path in files if path not in taken]
    if not chosen:
        remedy = f", only {_by_kind(others)}; name those to read" if others else "; check the path"
        raise NotFoundError(f"{folder} holds no file that is plainly a corpus{remedy}")
    if others:
        warn(
            f"skipped {len(others):,} of the files in {folder}: {_by_kind(others)}; "
            "name any that belong to the corpus, besides the folder"
        )
    words = {word for p in chosen for word in re.split("[^a-z]", str(p.relative_to(folder)))}
    if "train" in words and len(splits := sorted(words & _SPLITS)) > 1:
        warn(
            f"{folder} seems to hold the splits {listing(splits)}, and all are read; "
            "to read one, name its files"
        )
    return chosen


def _by_kind(paths: Sequence[Path]) -> str:
    examples = {path.suffix.lower(): path for path in reversed(paths)}
    return ", ".join(
        f"{examples[kind]}" + (f" and {count - 1:,} more of its kind" if count > 1 else "")
        for kind, count in Counter(path.suffix.lower() for path in paths).most_common(10)
    )


def _files_below(folder: Path) -> Iterator[Path]:
    if all((folder / name).is_file() for name in ("state.json", "dataset_info.json")):
        yield from saved_files(folder)
        return
    for path in visible_entries(folder):
        if path.is_dir():
            yield from _files_below(path)
        elif path.name.lower() not in _METADATA:
            yield path
