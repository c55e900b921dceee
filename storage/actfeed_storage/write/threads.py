"""The writer's background threads, and Ctrl-C on its main one."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

THREAD_PREFIX = "actfeed-"

_TASK_BYTES = 1 << 20
_TASKS = 8


class Workers(ThreadPoolExecutor):
    """A pool that still works while Python exits, when an open writer has yet to commit.

    No thread can start by then, so the work runs in the caller.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        super().__init__(count, THREAD_PREFIX + name)

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
        self.shutdown()  # Wait for the work submitted before, to keep the order.
        done: Future[T] = Future()
        done.set_result(work(*args, **kwargs))
        return done


class TaskQueue(Workers):
    """Runs tasks in order. After one fails, the rest raise its error instead of running."""

    _failure: BaseException | None = None

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        def task() -> T:
            self.check()
            try:
                return work(*args, **kwargs)
            except BaseException as error:
                self._failure = error
                raise

        return super().submit(task)

    def check(self) -> None:
        if self._failure:
            raise self._failure


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold one Ctrl-C until the block ends. A second one takes effect at once."""
    default = signal.default_int_handler
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or signal.getsignal(signal.SIGINT) is not default:
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: signal.signal(signal.SIGINT, default))
    try:
        yield
    finally:
        interrupted = signal.signal(signal.SIGINT, default) is default
    if interrupted:
        raise KeyboardInterrupt


def task_rows(rows: int, row_bytes: int) -> list[slice]:
    """The rows of each task, or none if they are too few to be worth another thread."""
    if not (count := min(_TASKS, rows, rows * row_bytes // _TASK_BYTES)):
        return []
    step = -(-rows // count)
    return [slice(start, start + step) for start in range(0, rows, step)]
