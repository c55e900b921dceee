"""Settings of the daemon's own process."""

import contextlib
import ctypes
import gc
import resource

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def tune_process() -> None:
    """Make glibc reuse the memory of frames, not map and fault each anew, in a single arena.

    Many arenas would each keep their own free memory, outside the budget.
    """
    with contextlib.suppress(AttributeError, OSError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 4 << 20)
        mallopt(_TRIM_THRESHOLD, 32 << 20)
        # Growing the heap waits, with the GIL held, for every read that is faulting memory in.
        mallopt(_TOP_PAD, 24 << 20)
        mallopt(_ARENA_MAX, 1)
    with contextlib.suppress(ValueError, OSError):  # Each stream takes a few descriptors.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.freeze()  # The modules stay for good, so a collection need not visit them.


def release_memory() -> None:
    """Give back what ended calls left in reference cycles and in the allocator's free lists."""
    if gc.get_freeze_count():  # Only in a process that is the daemon's own, where it is quick.
        gc.collect()
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)
