"""Checking a caller's numbers, and listing names in the errors that it gets."""

import operator
from collections.abc import Iterable

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option

MAX_COUNT = (1 << 56) - 1


def whole_number(name: str, value: object, least: int, most: int = MAX_COUNT) -> int:
    """`value` as a Python int within bounds, or an error that names it."""
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        bounds = f"of at least {least}" if most >= MAX_COUNT else f"from {least} to {most:,}"
        raise InvalidArgumentError(f"{option(name)} ({value!r}) must be an integer {bounds}")
    return number


def listing(names: Iterable[str]) -> str:
    """Names for an error message, quoted so that they stay text, and not too many."""
    ordered = sorted(names)
    more = f" and {len(ordered) - 50} more" if len(ordered) > 50 else ""
    return ", ".join(map(repr, ordered[:50])) + more if ordered else "none"
