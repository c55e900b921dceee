"""Patterns over the names of a store's arrays, such as `h.*.mlp`."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from actfeed_proto.errors import NotFoundError
from actfeed_storage.base.arguments import listing


def is_glob(name: str) -> bool:
    """The `*` in a view, such as `acts[*]`, is no wildcard."""
    return any(wildcard in name.partition("[")[0] for wildcard in "*?")


def expand(name: str, stored: Collection[str]) -> list[str]:
    """The names that `name` stands for, in the order of their numbers, each with its view.

    A wildcard stays within one dotted part, as in a hook, so `h.*` leaves out `h.0.input`.
    """
    pattern, bracket, view = name.partition("[")
    if not is_glob(name) or name in stored or pattern in stored:
        return [name]
    wanted = _parts(pattern)
    found = [
        array
        for array in stored
        if len(parts := _parts(array)) == len(wanted) and all(map(fnmatchcase, parts, wanted))
    ]
    if not found:
        raise NotFoundError(
            f"no array matches {pattern!r}, in which a wildcard stays between two dots; "
            f"the store has {listing(stored)}"
        )
    return [array + bracket + view for array in sorted(found, key=_by_number)]


def _parts(name: str) -> list[str]:
    return re.split(r"([./])", name)


def _by_number(name: str) -> tuple[list[int | str], str]:
    """Puts `layer2` before `layer10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name
