"""Names an option in a message as its user typed it: as an argument in Python, or as a flag."""

import contextlib
from collections.abc import Iterator, Mapping

# For the whole process, not for a context: a command's messages come from its threads too.
_flags: dict[str, str] = {}


def option(python: str) -> str:
    """`python`, such as `max_rows`, `field=` or `dtype="float32"`, or else the command's flag.

    Those become `--max-rows`, `--field` and `--dtype float32`. A switch loses its `=True`.
    """
    name, _, value = python.partition("=")
    if name not in _flags:
        return python
    return _flags[name] if value in ("", "True") else _flags[name] + " " + value.strip('"')


@contextlib.contextmanager
def spelled_as(flags: Mapping[str, str]) -> Iterator[None]:
    """Have `option` give these flags for these arguments."""
    _flags.update(flags)
    try:
        yield
    finally:
        _flags.clear()
