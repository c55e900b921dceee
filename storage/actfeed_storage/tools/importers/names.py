"""Turns the names that other tools give to tensors into names that a store accepts."""

import re
from collections.abc import Iterable

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.format.arrays import ROW_ID
from actfeed_storage.format.manifest import METADATA, check_array_name


def array_names(names: Iterable[str]) -> dict[str, str]:
    """The store's name for each: `a/b` becomes `a.b`, `a[3]` becomes `a_3` and `a[*]` is `a`."""
    taken: dict[str, str] = {}
    for name in names:
        ours = re.sub(r"\[(-?[0-9]+)\]", r"_\1", name.replace("[*]", ""))
        ours = "".join("." if c in "/\\" else c if c.isprintable() else "_" for c in ours)
        ours = ours.lstrip("._ ").rstrip() or "unnamed"
        ours = check_array_name(f"original_{ours}" if ours in (ROW_ID, METADATA) else ours)
        if taken.setdefault(ours, name) != name:
            raise InvalidArgumentError(
                f"{taken[ours]!r} and {name!r} would both be stored as {ours!r}; "
                "rename one, or leave it out"
            )
    return {name: ours for ours, name in taken.items()}
