"""The daemon of feeds that name no server: one for a process, or for a run's ranks on one host."""

import os
import secrets
import threading
import time

from actfeed._remote import rendezvous
from actfeed._remote.rendezvous import Run
from actfeed._remote.tether import TICK_SECONDS, Tether
from actfeed_proto.errors import UnavailableError
from actfeed_storage.base.host_memory import default_budget

_START_SECONDS = 120.0
_ANSWER_SECONDS = 10.0  # A daemon that is silent for this long is frozen, and is replaced.
_PARTING_SECONDS = 2.0
_TRUSTED_SECONDS = 1.0
_STARTS = 2
_JOINS = 4


class PrivateDaemon:
    """One feed's claim on the daemon.

    Its budget is the largest that an open feed of any of its processes names. With no feed open it
    is zero, which frees the cache and keeps the daemon for the next feed.
    """

    def __init__(self, memory: int | None, run: Run | None) -> None:
        with _process.lock:
            _process.enter(run)
            # A feed that names no budget keeps the one that it finds, whatever opens later.
            self.memory: int = memory or _process.found_budget() or default_budget()
            _process.claims.append(self)
            try:
                _process.update()
            except BaseException:
                _process.claims.remove(self)
                raise

    def addresses(self) -> list[str]:
        """Restarts the daemon if it has died or is frozen."""
        with _process.lock:
            return [f"unix:{_process.update().folder}/socket"]

    def release(self) -> None:
        with _process.lock:
            if self in _process.claims:
                _process.claims.remove(self)
                _process.released()


class _Process:
    """This process's claims, and the daemon that it has made them on."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.claims: list[PrivateDaemon] = []
        self.tether: Tether | None = None
        self._run: Run | None = None
        self._settings = ""  # Those of the daemon at the tether's end.

    def enter(self, run: Run | None) -> None:
        """Make sure that the next claim goes to the daemon of `run`.

        A process that has been a rank stays one, since some of its feeds may not say so.
        """
        if not self.claims and self._settings != rendezvous.settings():
            self.leave()
        if run and (not self._run or run.name != self._run.name):
            if self.tether and rendezvous.SUPPORTED:
                name = rendezvous.address(run, self._settings)
                if not self._run and (bound := rendezvous.take(name)):
                    self.tether.open_to_others(bound)  # The feeds that are open keep their cache.
                else:
                    self.leave()
            self._run = run

    def found_budget(self) -> int:
        answer = self.update(fresh=True).answer
        assert answer is not None
        return max(answer.budget, self._largest_claim())

    def update(self, *, fresh: bool = False) -> Tether:
        """Have a daemon that knows the budget that the claims ask for."""
        budget = self._budget()
        if tether := self.tether:
            if not tether.answer:  # Ctrl-C came while it started.
                seconds = _START_SECONDS
            else:
                seconds = _ANSWER_SECONDS
                recent = time.monotonic() - tether.answer.at < _TRUSTED_SECONDS
                if recent and not fresh and tether.asked == budget and not tether.is_cut():
                    return tether
            if tether.ask(budget, seconds):
                return tether
            self._kill()
        self._settings = rendezvous.settings()
        starts = joins = 0
        while starts < _STARTS:
            tether, started = self._attach(join=joins < _JOINS)
            self.tether = tether
            if tether.ask(budget, _START_SECONDS if started else _ANSWER_SECONDS):
                return tether
            self._kill()
            starts, joins = starts + started, joins + (not started)
        raise UnavailableError(
            "the private daemon did not start; its error is on standard error above"
        )

    def released(self) -> None:
        # A slow daemon reads the message later. If it is frozen and others use it, they replace it.
        heard = not self.tether or self.tether.ask(self._budget(), _PARTING_SECONDS)
        if not (heard or self.claims or self._is_shared()):
            self._kill()

    def leave(self) -> None:
        """The daemon carries on only if it answers that it has other processes."""
        tether = self.tether
        heard = tether and self._is_shared() and tether.ask(0, _ANSWER_SECONDS)
        if heard and tether and tether.answer and tether.answer.processes > 1:
            tether.close()
            self.tether = None
        else:
            self._kill()

    def _attach(self, *, join: bool) -> tuple[Tether, bool]:
        """The run's daemon, and whether this process had to start it."""
        if not (self._run and rendezvous.SUPPORTED):
            return Tether.start(None), True
        name = rendezvous.address(self._run, self._settings)
        for _ in range(round(_START_SECONDS / TICK_SECONDS) if join else 0):
            if bound := rendezvous.take(name):
                with bound:
                    return Tether.start(bound), True
            try:
                if tether := Tether.join(name):
                    return tether, False
            except PermissionError:
                break
            time.sleep(TICK_SECONDS)  # Another rank is starting it, and nothing says when it is up.
        # The name is held by something that does not serve. A daemon under a name that nobody else
        # knows still takes only its share of the run's budget.
        own = rendezvous.address(self._run, secrets.token_hex(16))
        return Tether.start(rendezvous.take(own)), True

    def _is_shared(self) -> bool:
        return self._run is not None and rendezvous.SUPPORTED

    def _largest_claim(self) -> int:
        return max((claim.memory for claim in self.claims), default=0)

    def _budget(self) -> int:
        # Where ranks cannot find each other, each has a daemon, and all of them may be here.
        parts = self._run.size if self._run and not rendezvous.SUPPORTED else 1
        return self._largest_claim() // parts

    def _kill(self) -> None:
        if self.tether:
            self.tether.kill()
            self.tether = None


def leave_at_exit() -> None:
    """Close the feeds first: one that is still streaming would start another daemon."""
    # A feed's thread may hold the lock while it waits for a daemon, and exit must not wait for it.
    if _process.lock.acquire(timeout=_PARTING_SECONDS):
        try:
            _process.leave()
        finally:
            _process.lock.release()
    elif _process.tether:
        _process.tether.kill()


def _forget_in_child() -> None:
    global _process
    _process = _Process()


_process = _Process()
os.register_at_fork(after_in_child=_forget_in_child)
