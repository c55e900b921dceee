"""The child process that serves this process's feeds when they name no server."""

import atexit
import contextlib
import itertools
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
import time

from actfeed_proto.errors import UnavailableError
from actfeed_storage.sizes import default_budget

_MAX_SOCKET_FOLDER = 70  # A socket's whole path must fit in about 100 bytes.
_START_SECONDS = 120.0
_ANSWER_SECONDS = 10.0  # A daemon that is silent for this long is frozen, and is replaced.
_PARTING_SECONDS = 2.0
_TRUSTED_SECONDS = 1.0
_TICK_SECONDS = 0.2


class PrivateDaemon:
    """One feed's claim on the daemon.

    Its budget is the largest that an open feed names, divided among this host's ranks. With no
    feed open it is zero, which frees the cache and keeps the process for the next feed.
    """

    def __init__(self, memory: int | None, ranks: int) -> None:
        self.ranks = ranks
        with _shared.lock:
            # A feed that names no budget keeps the one that it finds, whatever opens later.
            self.memory: int = memory or _shared.host_budget() or default_budget()
            _shared.claims.append(self)
            try:
                _shared.update()
            except BaseException:
                _shared.claims.remove(self)
                raise

    def addresses(self) -> list[str]:
        """Restarts the daemon if it has died or is frozen."""
        with _shared.lock:
            return [_shared.update()]

    def release(self) -> None:
        with _shared.lock:
            if self in _shared.claims:
                _shared.claims.remove(self)
                # One that is slow still gets the message, and other feeds replace it if need be.
                if _shared.is_running() and not (_shared.tell(_PARTING_SECONDS) or _shared.claims):
                    _shared.stop()


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.claims: list[PrivateDaemon] = []
        self.process: subprocess.Popen[bytes] | None = None
        self._folder = ""
        self._budget = -1
        self._answered_at: float | None = None
        self._serials = itertools.count()

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def host_budget(self) -> int:
        return max((claim.memory for claim in self.claims), default=0)

    def _share(self) -> int:
        return self.host_budget() // max((claim.ranks for claim in self.claims), default=1)

    def update(self) -> str:
        """Have the daemon running with the budget that the claims ask for."""
        for _ in range(2):  # It may have been killed a moment ago.
            if not self.is_running():
                self._start()
            if self._answered_at is None:
                ready = self.tell(_START_SECONDS)
            else:
                recent = time.monotonic() - self._answered_at < _TRUSTED_SECONDS
                ready = (recent and self._budget == self._share()) or self.tell(_ANSWER_SECONDS)
            if ready:
                return f"unix:{self._folder}/socket"
            self.stop()
        raise UnavailableError(
            "the private daemon did not start; its error is on standard error above"
        )

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            # A read from a hung disk can keep even a killed process alive.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_PARTING_SECONDS)
            self.close_pipes()
            shutil.rmtree(self._folder, ignore_errors=True)
            self.process = None

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout) if self.process else ():
            if pipe:
                pipe.close()

    def _start(self) -> None:
        self.stop()
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER
        self._folder = tempfile.mkdtemp(prefix="actfeed-", dir=None if short else "/tmp")
        self._budget, self._answered_at = -1, None
        path = os.pathsep.join(filter(None, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "actfeed_server.app.private", self._folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Out of reach of Ctrl-C and of a notebook's interrupt.
        )

    def tell(self, seconds: float) -> bool:
        """Send the budget. False if the daemon has died, or does not confirm it in time."""
        assert self.process is not None
        requests, answers = self.process.stdin, self.process.stdout
        assert requests is not None
        assert answers is not None
        self._budget, budget = -1, self._share()
        # Numbered, since an earlier call may have left its own answer unread, ahead of this one.
        line = b"%d %d\n" % (budget, next(self._serials))
        try:
            requests.write(line)
        except BrokenPipeError:
            return False
        poll = select.poll()
        poll.register(answers, select.POLLIN)
        # Ticks, not the clock, so that a pause of the whole job is not blamed on the daemon.
        for _ in range(round(seconds / _TICK_SECONDS)):
            while poll.poll(_TICK_SECONDS * 1000):
                if not (answer := answers.readline()):
                    return False
                if answer == line:
                    self._budget, self._answered_at = budget, time.monotonic()
                    return True
        return False


def _forget_in_child() -> None:
    """The daemon ends when its input closes, so a forked worker must not hold that open."""
    global _shared
    _shared.close_pipes()
    _shared = _Shared()


_shared = _Shared()
atexit.register(lambda: _shared.stop())
os.register_at_fork(after_in_child=_forget_in_child)
