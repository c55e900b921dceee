"""Byte counts as people write them."""

import re

from actfeed_proto.errors import InvalidArgumentError

_SIZE = re.compile(
    r"\s*(\d[\d_]{0,24}\.?\d{0,12}|\.\d{1,12})\s*(?:([kmgtp])(i?))?b?\s*", re.I | re.A
)


def parse_size(size: int | float | str, what: str = "memory") -> int:
    """Bytes from a number, or from text such as `2GiB`, `1.5 GB` or `512M`.

    `GB` is a power of 1,000. `GiB` is a power of 1,024, and so is a bare `G`, as in Slurm.
    """
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        decimal = not binary and size.strip().lower().endswith("b")
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        count = int(float(number.replace("_", "")) * (1000 if decimal else 1024) ** power)
    elif not isinstance(size, str | bool) and 0 < size < 1 << 62:
        count = int(size)
    if count <= 0:
        raise InvalidArgumentError(
            f"{what} ({size!r}) is not a positive size; give bytes, or text such as '2GiB'"
        )
    return count


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.0f} B" if unit == "B" else f"{count:,.1f} {unit}"
