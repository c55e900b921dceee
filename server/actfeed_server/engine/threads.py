"""A thread pool that shrinks again, so that a burst of clients leaves no threads behind."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 2.0


class ElasticPool(Executor):
    """Runs tasks in order on up to `size` threads, each of which ends after a while unused."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._name = name
        self._tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._arrived = threading.Condition(threading.Lock())
        self._threads = self._idle = 0

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._arrived:
            if len(self._tasks) >= self._idle and self._threads < self.size:
                self._add_thread()
            self._tasks.append((future, lambda: fn(*args, **kwargs)))
            self._arrived.notify()
        return future

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._threads += 1
        except RuntimeError:  # The system has no more, so the task waits for one of ours.
            if not self._threads:
                raise

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._arrived:
            self._idle += 1
            self._arrived.wait_for(lambda: self._tasks, _IDLE_SECONDS)
            self._idle -= 1
            if not self._tasks:
                self._threads -= 1
                return False
            future, task = self._tasks.popleft()
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
        return True
