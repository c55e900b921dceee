"""Checks on a feed's simple arguments."""

import inspect
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from actfeed_proto.errors import ActfeedWarning, InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing, whole_number

_URL_SCHEMES = ("http://", "https://", "grpc://", "grpcs://", "tcp://")


class DerivedSeed(int):
    """A seed that the caller did not give, so it is no mistake if it has no effect."""


def warn(message: str) -> None:
    """The warning points at the caller's own line, however deep in actfeed it arises."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("actfeed."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ActfeedWarning, stacklevel=level)


def no_effect(name: str, reason: str) -> None:
    warn(f"{option(name + '=')} has no effect, because {reason}; leave it out")


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgumentError(f"{option(name)} ({value!r}) must be one of {listing(choices)}")
    return value


def text(name: str, value: object) -> str:
    """`value` as the protocol can carry it, with None as empty text."""
    if value is None:
        return ""
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise InvalidArgumentError(f"{option(name)} ({value!r}) must be text that UTF-8 can hold")
    return value


def seconds(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or math.isnan(value) or value <= 0:
        raise InvalidArgumentError(
            f"{option(name)} ({value!r}) must be a positive number of seconds"
        )
    return float(value)


def span_rows(follow: object, rows: object, **fixed: object) -> int | None:
    """None unless the feed follows its store. `fixed` are the arguments that name stored rows."""
    if not isinstance(follow, bool):
        raise InvalidArgumentError(f"follow ({follow!r}) must be True or False")
    if not follow:
        if rows is not None:
            no_effect("span_rows", "the feed does not follow its store")
        return None
    if given := [name for name, value in fixed.items() if value is not None]:
        raise InvalidArgumentError(
            f"{given[0]} is for rows that are already stored, and follow=True for those to come; "
            'select rows with a filter, such as where="row_id < 1000000"'
        )
    return 0 if rows is None else whole_number("span_rows", rows, 1, 1 << 40)


def addresses(server: object, memory: object) -> list[str]:
    """The replicas' addresses: none for the private daemon."""
    if server is None:
        return []
    listed: list[Any] = list(server) if isinstance(server, list | tuple) else [server]
    if not listed or not all(isinstance(address, str) and address.strip() for address in listed):
        raise InvalidArgumentError(
            f"{option('server')} ({server!r}) must be an address such as 'host:7440', "
            "or a list of them"
        )
    if any(address.strip().lower().startswith(_URL_SCHEMES) for address in listed):
        raise InvalidArgumentError(
            f"{option('server')} ({server!r}) must be 'host:port', not a URL; "
            "to encrypt, give a Feed tls="
        )
    if memory is not None:
        raise InvalidArgumentError(
            f"{option('memory')} is the private daemon's budget; with {option('server=')}, "
            "use `actfeed serve --memory`"
        )
    return list(dict.fromkeys(address.strip() for address in listed))


def neighbor_maps(value: object) -> tuple[Mapping[str, Any], ...]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(entry, Mapping) and entry.keys() <= {"kernel_size", "dilation"}
        for entry in value
    ):
        raise InvalidArgumentError(
            f"neighbor_maps ({value!r}) must be a list such as [{{'kernel_size': 3}}]"
        )
    return tuple(value)
