"""Runs a piece of work against whichever daemon answers, until it is done or time runs out."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from actfeed._remote.credentials import Credentials
from actfeed._remote.link import Link, Patience, WriterGoneError
from actfeed_proto.errors import (
    Error,
    InvalidArgumentError,
    StorageUnavailableError,
    UnavailableError,
)
from actfeed_proto.spelling import option
from actfeed_proto.status import IdleError

logger = logging.getLogger("actfeed")
T = TypeVar("T")

DEFAULT_TIMEOUT = 120.0
_FIRST_CONTACT_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_LEAST_FAULTS = 3
_jitter = random.Random()  # Its own, so that a retry leaves the trainer's generator alone.


class FruitlessError(UnavailableError):
    """The daemon answered, but not one parcel came. Whatever progress it made does not count."""


class Stop:
    """Lets another thread end a `Replicas.run`."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self.link: Link | None = None

    def set(self) -> None:
        self.event.set()
        if link := self.link:
            link.cut()


@dataclass
class _Outage:
    """The storage faults and the fruitless streams since the last answer.

    Each attempt may make progress before it meets the same fault, so progress does not end one.
    """

    faults: int = 0
    began: float = 0.0

    def note(self) -> None:
        if not self.faults:
            self.began = time.monotonic()
        self.faults += 1

    def has_lasted(self, seconds: float) -> bool:
        # Two brief faults may lie far apart in one long call, such as a scan for moments.
        return self.faults >= _LEAST_FAULTS and time.monotonic() - self.began >= seconds


@dataclass(frozen=True)
class Replicas:
    addresses: Callable[[], Sequence[str]]
    credentials: Credentials
    timeout: float | None
    """With None, a daemon that never answered is given up on at once, and others get a default."""
    out_of_reach: dict[str, set[str]] = field(default_factory=dict, compare=False)
    """For each address, the transports that did not work with the daemon there."""
    reached: set[tuple[str, str]] = field(default_factory=set, compare=False)
    """Each address and transport by which a parcel has ever come."""

    def run(
        self,
        work: Callable[[Link], T],
        *,
        prefer: float = 0.0,
        stop: Stop | None = None,
        first_contact: bool = False,
    ) -> T:
        """Call `work` until it returns, starting `prefer` of the way along the addresses.

        A replica that refuses is not asked again, unless another answers in the meantime.
        """
        stop = stop or Stop()
        timeout = self.timeout or DEFAULT_TIMEOUT
        retry_for = _FIRST_CONTACT_SECONDS if first_contact and not self.timeout else timeout
        failures: dict[str, Error] = {}
        outage = _Outage()
        progressed_at, pause = time.monotonic(), _FIRST_PAUSE

        def on_progress(answered: bool) -> None:
            nonlocal progressed_at, pause
            progressed_at = time.monotonic()
            if answered or not outage.faults:
                pause = _FIRST_PAUSE
            if failures and answered:
                logger.warning("carrying on after a failure: %s", _summary(failures))
                failures.clear()
                outage.faults = 0

        while True:
            addresses = self.addresses()
            count = len(addresses)
            patience = Patience(min(10.0, max(1.0, timeout / (count + 2))), timeout / count)
            for turn in range(count):
                address = addresses[(int(prefer * count) + turn) % count]
                if not isinstance(failures.get(address), UnavailableError | None):
                    continue
                stop.link = link = Link(address, self.credentials, patience, on_progress)
                try:
                    if not stop.event.is_set():
                        return work(link)
                except (InvalidArgumentError, IdleError):
                    raise
                except StorageUnavailableError as error:
                    failures[address], retry_for = error, timeout
                    outage.note()
                except FruitlessError as error:
                    failures[address] = error
                    outage.note()
                except Error as error:
                    failures[address] = error
                    if isinstance(error, UnavailableError) and not stop.event.is_set():
                        self.out_of_reach.pop(address, None)  # It may have been dying back then.
                finally:
                    link.close()
                if stop.event.is_set():
                    raise UnavailableError("the feed was closed")
            refusals = [e for e in failures.values() if not isinstance(e, UnavailableError)]
            left = progressed_at + retry_for - time.monotonic()
            late = left <= 0 or outage.has_lasted(timeout)
            if len(refusals) >= count or (late and len(failures) >= count):
                raise _giving_up(failures, refusals, retry_for)
            stop.event.wait(max(0, min(left, pause * _jitter.uniform(0.5, 1))))
            pause = min(2 * pause, _LONGEST_PAUSE)


def _giving_up(failures: dict[str, Error], refusals: list[Error], seconds: float) -> Error:
    if refusals:
        return refusals[0] if len(failures) == 1 else type(refusals[0])(_summary(failures))
    if gone := next((e for e in failures.values() if isinstance(e, WriterGoneError)), None):
        return UnavailableError(
            f"the followed store has had no rows for this step for {seconds:g} s: {gone}. Run the "
            f'harvest again, or a Writer with mode="a". To wait longer, raise {option("timeout=")}'
        )
    if any(isinstance(error, StorageUnavailableError) for error in failures.values()):
        return StorageUnavailableError(
            f"storage kept failing for {seconds:g} s: {_summary(failures)}. "
            f"To wait longer, raise {option('timeout=')}"
        )
    return UnavailableError(
        f"no daemon served the feed for {seconds:g} s: {_summary(failures)}. "
        f"Start one with `actfeed serve`, check {option('server=')}, or raise {option('timeout=')}"
    )


def _summary(failures: dict[str, Error]) -> str:
    return "; ".join(f"{address} ({error})" for address, error in failures.items())
