"""The calls that are open: how many may be, who made each, and how they are ended."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from actfeed_proto.errors import UnavailableError
from actfeed_server.limits import OverLimitError
from actfeed_server.rpc.call import Call


@dataclass(eq=False)
class OpenCall:
    """A call, with who made it and what it is about."""

    method: str
    call: Call
    peer: str
    authorization: str = field(repr=False)
    client: str = ""
    """The name of the caller's token, or the one in its certificate."""
    store: str | None = None
    run: str = ""

    @property
    def is_stream(self) -> bool:
        return self.method == "Stream"

    def facts(self) -> dict[str, str]:
        """For the log."""
        facts = {"method": self.method, "peer": self.peer, "client": self.client}
        facts |= {"store": (self.store or "")[:200], "run": self.run[:200]}
        return {key: value for key, value in facts.items() if value}


class OpenCalls:
    """Streams and other calls are counted apart, so a daemon full of feeds still answers them."""

    def __init__(self, most_streams: int, most_others: int) -> None:
        self._most = {True: most_streams, False: most_others}
        self._counts = Counter[bool]()
        self._holds: dict[OpenCall, int] = {}
        self._changed = threading.Condition()
        self._draining = False

    def admit(self, opened: OpenCall) -> Callable[[], None]:
        """Count `opened` until both of its threads have called the result."""
        with self._changed:
            if self._draining:
                raise _draining()
            if self._counts[opened.is_stream] >= (most := self._most[opened.is_stream]):
                limit = "streams" if opened.is_stream else "calls"
                raise OverLimitError.of(
                    limit,
                    f"the daemon is at its limit of {most:,} open {limit}; close some feeds, "
                    "add a replica, or raise --max-streams",
                )
            self._counts[opened.is_stream] += 1
            self._holds[opened] = 2

        def leave() -> None:
            with self._changed:
                self._holds[opened] -= 1
                if not self._holds[opened]:
                    del self._holds[opened]
                    self._counts[opened.is_stream] -= 1
                    self._changed.notify_all()

        return leave

    def current(self) -> list[OpenCall]:
        with self._changed:
            return list(self._holds)

    def drain(self, seconds: float) -> int:
        """Admit no more, and wait for the open calls. Returns how many are left.

        A stream never ends by itself, and loses nothing by moving, so it is sent away at once.
        """
        with self._changed:
            self._draining = True
            for opened in self._holds:
                if opened.is_stream:
                    opened.call.fail(_draining())
            self._changed.wait_for(lambda: not self._holds, seconds)
            return len(self._holds)


def _draining() -> UnavailableError:
    return UnavailableError("the daemon is shutting down")
