"""Registers the memory that parcels arrive in with CUDA, so that the host never copies them."""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch

from actfeed._remote.buffers import pinnable
from actfeed._torch.device import Mover
from actfeed_storage.base.dtypes import Bytes

logger = logging.getLogger("actfeed")

_PORTABLE = 1  # cudaHostRegisterPortable: torch may ask another GPU whether the memory is pinned.
_PATTERN_BYTES = 256 << 10
_PATTERN_OFFSET = 64  # A batch seldom starts on a page.


class CudaPinner:
    """Pins for all the stores of one feed, until the first failure.

    Memory that it does not pin still reaches the GPU, through the copy that `Mover` then makes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failed = False
        self._lock = threading.Lock()
        self._apart(self._check_pattern)

    def __call__(self, memory: Bytes) -> Callable[[], None] | None:
        if self._failed or not self._apart(functools.partial(_register, memory)):
            return None
        return functools.partial(self._unpin, memory)

    def _unpin(self, memory: Bytes) -> None:
        unpinned = False
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits.
            unpinned = not sys.is_finalizing() and self._apart(lambda: _unregister(memory))
        if not unpinned:
            # New memory at this address would pass for pinned, and the GPU would read the old.
            _never_freed.append(memory)

    def _check_pattern(self) -> None:
        """The GPU must see what is written after registering, each time that it is written."""
        memory, mover = pinnable(_PATTERN_BYTES), Mover(self._device)
        _register(memory)
        try:
            host = torch.from_numpy(memory[_PATTERN_OFFSET:])
            if not host.is_pinned():
                raise RuntimeError("torch does not see it as pinned")
            for seed in range(2):
                memory[:] = np.random.default_rng(seed).integers(256, size=len(memory))
                with mover.working():
                    returned = mover.moved(host).cpu()
                if not torch.equal(returned, host):
                    raise RuntimeError("a test pattern came back changed")
        finally:
            self._unpin(memory)

    def _apart(self, work: Callable[[], None]) -> bool:
        """Whether `work` succeeded, on a thread that ends with it.

        CUDA keeps a failed call's error for the thread that made it, and torch would raise it
        after that thread's next kernel. torch has no call that clears it.
        """
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                with torch.cuda.device(self._device):
                    work()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="actfeed-pin", daemon=True).start()
        if failure := outcome.exception():
            self._give_up(str(failure))
        return not failure

    def _give_up(self, reason: str) -> None:
        with self._lock:
            failed_before, self._failed = self._failed, True
        if not failed_before:
            logger.warning(
                "%s cannot read batches where they arrive (%s), so each is first copied on the "
                "host, which is slower; the batches are the same",
                self._device,
                reason,
            )


def _register(memory: Bytes) -> None:
    cudart = torch.cuda.cudart()
    if code := int(cudart.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)):
        raise RuntimeError(
            f"cudaHostRegister of {memory.nbytes:,} bytes: {torch.cuda.CudaError(code)}"
        )


def _unregister(memory: Bytes) -> None:
    if code := int(torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)):
        raise RuntimeError(f"cudaHostUnregister: {torch.cuda.CudaError(code)}")


_never_freed: list[Bytes] = []
