"""The kernel's queues for asynchronous reads, which threads borrow for one call each."""

import contextlib
import os
import threading
from collections.abc import Iterator

from actfeed_storage.kernels import loops

QUEUES = 32
"""The most that a process has. Each takes some of `fs.aio-max-nr`, which the whole host shares."""


class _Queues:
    """They are kept for good, since ending one takes milliseconds."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.idle: list[int] = []
        self._unmade = QUEUES
        self._lock = threading.Lock()

    def take(self) -> int:
        with self._lock:
            if self.idle:
                return self.idle.pop()
            if not self._unmade:
                return 0
            # A refusal counts too, or a kernel without queues would be asked before every read.
            self._unmade -= 1
        return loops.new_queue()

    def replace_one(self) -> None:
        with self._lock:
            self._unmade += 1


_queues = _Queues()
os.register_at_fork(after_in_child=_queues.forget)


@contextlib.contextmanager
def borrowed_queue() -> Iterator[int]:
    """0 while all are in use, and where the system offers none."""
    queue = _queues.take()
    try:
        yield queue
    except BrokenPipeError:
        queue = 0  # It has ended, and its number may come to mean another.
        _queues.replace_one()
        raise
    finally:
        if queue:
            _queues.idle.append(queue)
