"""Overwritten columns. A pin's identity ends in a mark for each that its feed uses."""

import hashlib
from collections.abc import Iterable

from actfeed_proto.errors import MismatchError
from actfeed_storage.format.arrays import ArrayInfo


def revision_mark(info: ArrayInfo) -> str:
    """Empty for an array that has its first values, so pins from before any overwrite hold."""
    return f"+{_label(info)}:{info.revision}.{info.digest[:16]}" if info.revision else ""


def without_marks(identity: str) -> str:
    return identity.partition("+")[0]


def require_revisions(store: str, identity: str, used: Iterable[ArrayInfo]) -> None:
    """Refuse a pin that was made on other values of any of these arrays."""
    pinned = {mark.partition(":")[0]: f"+{mark}" for mark in identity.split("+")[1:]}
    for info in used:
        if (pinned or info.revision) and pinned.get(_label(info), "") != revision_mark(info):
            raise overwritten_error(store, info.name)


def overwritten_error(store: str, name: str) -> MismatchError:
    return MismatchError(
        f"column {name!r} of {store} has been overwritten, and its values are not those that this "
        "began with; to go on with the new ones, open a new feed and seek(step)"
    )


def _label(info: ArrayInfo) -> str:
    return hashlib.sha256(info.name.encode()).hexdigest()[:12]
