"""Tells a read's decoding from its waiting for storage, without widening the readers' interface."""

import threading
import time


class _Stopwatch(threading.local):
    """Adds up, for each thread, the time spent inside `with`. It must not be nested."""

    _seconds = _started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.add(time.perf_counter() - self._started)

    def add(self, seconds: float) -> None:
        self._seconds += seconds

    def take(self) -> float:
        """This thread's time since it last asked."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds


decoding = _Stopwatch()
