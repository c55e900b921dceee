"""Tells from their names which files of a folder hold further rows, and which other hooks."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.tools.importers.inputs import Join

_HOOK_WORDS = (
    "mlp|attn|attention|resid|residual|embed|pre|mid|post|in|out|(?:input|output|target)s?"
)
_LAYER = r"(?<![a-z])(?:layers?|blocks)[-_. ]?[0-9]+"
_HOOK = re.compile(rf"{_LAYER}|(?<![a-z])(?:{_HOOK_WORDS})(?![a-z])", re.I)
_LAYER_WORDS = "block|head|hook|hidden(?:_states?)?|encoder|decoder|l|h"
_PERHAPS_LAYER = re.compile(rf"(?<![a-z])(?:{_HOOK_WORDS}|{_LAYER_WORDS})[-_. ]?[0-9]+", re.I)
_PART_NUMBER = re.compile(rf"({_LAYER})|[-_. ]?([0-9]+)", re.I)


def arrange(files: Sequence[Path], join: Join | None) -> tuple[list[dict[str, Path]], list[str]]:
    """For each run of rows in order, its files by the hook that each holds. Then any notes."""
    if join is Join.NONE:
        return [{path.stem: path for path in files}], []
    if join is Join.NUMBERED:
        return _by_number(files), []
    return [{"": path} for path in files], [] if join else _doubts(files)


def series_name(path: Path) -> str:
    """A file's name without the numbers that count its file set."""
    return _PART_NUMBER.sub(lambda match: match[1] or "", path.stem).strip("-_. ")


def _numbers(path: Path) -> tuple[int, ...]:
    return tuple(int(number) for _, number in _PART_NUMBER.findall(path.stem) if number)


def _by_number(files: Sequence[Path]) -> list[dict[str, Path]]:
    runs: dict[tuple[int, ...], dict[str, Path]] = {}
    for path in files:
        if (
            other := runs.setdefault(_numbers(path), {}).setdefault(series_name(path), path)
        ) != path:
            raise InvalidArgumentError(f"{other} and {path.name} have one number; rename one")
    names = set(map(series_name, files))
    for run in runs.values():
        if missing := names - run.keys():
            raise InvalidArgumentError(
                f"{next(iter(run.values()))} has no file of its number among those named "
                f"{listing(missing)}; restore it, or give each name a folder and import those"
            )
    return [runs[numbers] for numbers in sorted(runs)]


def different_hooks(paths: Sequence[Path]) -> str:
    """Two of the names, if they differ in a layer or in a word such as `mlp`."""
    names = {path: path.name if path.is_dir() else path.stem for path in reversed(paths)}
    return _examples({tuple(_HOOK.findall(name.lower())): path for path, name in names.items()})


def _doubts(files: Sequence[Path]) -> list[str]:
    remedy = "pass {} to join them all, {} for an array for each name, or {} for one a file".format(
        *(option(f'join="{join.value}"') for join in Join)
    )
    if hooks := different_hooks(files):
        raise InvalidArgumentError(
            f"the files in {files[0].parent} seem to hold different hooks, as {hooks} do; {remedy}"
        )
    unlike = _examples(
        {(series_name(path), *_PERHAPS_LAYER.findall(path.stem)): path for path in reversed(files)}
    ) or _examples({_numbers(path)[:-1]: path for path in reversed(files)})
    note = f"files such as {unlike} are joined, one's rows after the other's, as one hook; {remedy}"
    return [note] if unlike else []


def _examples(kinds: Mapping[tuple[object, ...], Path]) -> str:
    """The names of two files of different kinds, if there are two kinds."""
    names = sorted(repr(path.name) for path in kinds.values())
    return " and ".join(names[:2]) if names[1:] else ""
