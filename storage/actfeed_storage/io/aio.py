"""Many `O_DIRECT` reads in two system calls, through Linux's own asynchronous I/O.

Against a `preadv` for each, that about halves their processor time. io_uring would do as
well, but Docker's and Kubernetes' default profiles forbid it.
"""

import contextlib
import ctypes
import errno
import os
import platform
import struct
import sys
import threading
from array import array
from collections.abc import Iterator, Sequence

from actfeed_storage.base.dtypes import Bytes

DEPTH = 64
"""The most reads in one call."""
QUEUES = 32
"""The most that a process has. Each takes some of `fs.aio-max-nr`, which the whole host shares."""

_NUMBERS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_SUPPORTED = sys.platform == "linux" and platform.machine() in _NUMBERS and sys.maxsize > 1 << 32
_SETUP, _DESTROY, _SUBMIT, _GET_EVENTS = _NUMBERS.get(platform.machine(), (-1,) * 4)
_PREADV = 7
_REQUEST = struct.Struct("<Q8xH2xIQQq16x")  # struct iocb
_EVENT = struct.Struct("<Q8xq8x")  # struct io_event

_libc = ctypes.CDLL(None, use_errno=True)


class Queue:
    """One of the kernel's contexts. Its number is 0 once it has ended."""

    def __init__(self, number: int) -> None:
        self.number = number

    def read(self, reads: Sequence[tuple[int, int, Sequence[Bytes]]]) -> list[bool]:
        """Do each `(descriptor, offset, buffers)`, and say which of them filled their buffers.

        Repeat the others with `preadv`, which works anywhere and says why a read fails.
        """
        filled = [False] * len(reads)
        try:
            for index, count in _run(self.number, reads) if reads else ():
                filled[index] = count == sum(map(len, reads[index][2]))
        except BaseException:
            _call(_DESTROY, self.number)  # Waits for the reads, lest they outlive their buffers.
            self.number = 0
            raise
        return filled


class _Queues:
    """They are kept for good, since ending one takes milliseconds."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._idle: list[Queue] = []
        self._unmade = QUEUES if _SUPPORTED else 0
        self._lock = threading.Lock()

    def take(self) -> Queue | None:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if not self._unmade:
                return None
            # A refusal counts too, or a kernel without queues would be asked before every read.
            self._unmade -= 1
        number = ctypes.c_ulong()
        return None if _call(_SETUP, DEPTH, ctypes.addressof(number)) else Queue(number.value)

    def give_back(self, queue: Queue) -> None:
        with self._lock:
            if queue.number:
                self._idle.append(queue)
            else:
                self._unmade += 1


_queues = _Queues()
os.register_at_fork(after_in_child=_queues.forget)


@contextlib.contextmanager
def borrowed_queue() -> Iterator[Queue | None]:
    """None while all are in use, and where the system offers none."""
    queue = _queues.take()
    try:
        yield queue
    finally:
        if queue:
            _queues.give_back(queue)


def _run(queue: int, reads: Sequence[tuple[int, int, Sequence[Bytes]]]) -> list[tuple[int, int]]:
    """The index and result of each read that the kernel accepted, once all of those have ended."""
    address, first_byte = ctypes.addressof, ctypes.c_char.from_buffer
    vectors = array("Q")
    for _, _, buffers in reads:
        for buffer in buffers:
            vectors.extend((address(first_byte(buffer)), len(buffer)))  # type: ignore[arg-type]
    requests, vector = array("B"), _start(vectors)
    for index, (descriptor, offset, buffers) in enumerate(reads):
        requests.frombytes(_REQUEST.pack(index, _PREADV, descriptor, vector, len(buffers), offset))
        vector += 16 * len(buffers)
    pointers = array("Q", range(_start(requests), _start(requests) + len(requests), _REQUEST.size))
    accepted = max(0, _call(_SUBMIT, queue, len(reads), _start(pointers)))
    events, ended = array("B", bytes(accepted * _EVENT.size)), 0
    while left := accepted - ended:
        count = _call(_GET_EVENTS, queue, left, left, _start(events) + ended * _EVENT.size, 0)
        if count < 0 and (number := ctypes.get_errno()) != errno.EINTR:
            raise OSError(number, os.strerror(number))
        ended += max(0, count)
    return list(_EVENT.iter_unpack(events))


def _start(values: "array[int]") -> int:
    return values.buffer_info()[0]


def _call(*arguments: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, arguments)))
