"""`actfeed.tune_batch_size`."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from actfeed._batch_size.footprint import Footprint, delivery_of, free_gpu_memory, open_probe
from actfeed._core import arguments
from actfeed._core.steps import source_of
from actfeed._torch.feed import Feed
from actfeed_proto.errors import InvalidArgumentError, LimitError
from actfeed_proto.spelling import option
from actfeed_storage.base.host_memory import available_memory
from actfeed_storage.base.sizes import format_size, parse_size

Step = Callable[[Any], object]

_NEAR_BEST = 0.95  # Closer than this is noise, and the smaller batch takes less memory.
_SAMPLE_SECONDS = 0.002


@dataclass(frozen=True)
class Trial:
    batch_size: int
    rows_per_second: float
    memory_bytes: int


@dataclass(frozen=True)
class Tuning:
    """`recommended` is the smallest batch size within 5% of the fastest."""

    trials: tuple[Trial, ...]
    recommended: int
    memory_limited: bool
    """Whether larger sizes were left untried for want of memory."""


def tune_batch_size(
    source: str | os.PathLike[str],
    *,
    min_size: int = 256,
    max_size: int = 65_536,
    max_memory: int | str | None = None,
    train_step: Step | None = None,
    seconds: float = 1.0,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Tuning:
    """Time batch sizes that double from `min_size` up to `max_size`, in this process alone.

    Args:
        source: As for `Feed`.
        min_size: The first size to try. If it does not fit in memory, `LimitError`.
        max_size: The most to try. Sizes above the selected rows are left out.
        max_memory: A cap for the batches and the step, on their device. Default: what is free.
        train_step: Called with each batch, and timed with it. Its memory is measured.
        seconds: How long to time each size, after a warm-up of half as long.
        progress: Called with the sizes tried and their total.
        options: The other arguments that the `Feed` will have. Leave out its ranks.
    """
    if ranks := options.keys() & {"rank", "world_size", "group"}:
        raise InvalidArgumentError(f"tuning times one rank's batches; leave out {min(ranks)}")
    if train_step is not None and not callable(train_step):
        raise InvalidArgumentError(
            f"{option('train_step')} ({train_step!r}) must be a function of a batch"
        )
    seconds = arguments.seconds("seconds", seconds) or 1.0
    options["world_size"] = 1
    trials: list[Trial] = []
    # The probe stays open so that a private daemon keeps its cache from one size to the next.
    with open_probe(source, min_size, max_size, options) as (probe, allowed):
        options["normalize"] = probe.factors or None
        options["device"] = delivery_of(probe).finish.device  # A step may change the current one.
        sizes = [allowed[0] << n for n in range((allowed[-1] // allowed[0]).bit_length())]
        footprint = Footprint.of(probe)
        cap = free_gpu_memory(footprint.device) if footprint.device else available_memory()
        if max_memory is not None:
            cap = min(cap, parse_size(max_memory, option("max_memory")))
        meter = _Meter(footprint.device)
        for size in sizes:
            if progress:
                progress(len(trials), len(sizes))
            # A step's fixed memory does not double with the batch. The first trial stands for it.
            grown = 2 * trials[-1].memory_bytes - trials[0].memory_bytes if trials else 0
            try:
                _require(size, max(footprint.nbytes(size), grown), cap)
                with Feed(source, batch_size=size, **options) as feed, meter.watch():
                    rate = _rows_per_second(feed, train_step, seconds, footprint.device)
                memory = max(footprint.nbytes(size), meter.peak if train_step else 0)
                _require(size, memory, cap)
            except Exception as error:
                if not (trials and _is_out_of_memory(error)):
                    raise
                break
            trials.append(Trial(size, rate, memory))
    if progress:
        progress(len(trials), len(trials))
    best = max(trial.rows_per_second for trial in trials)
    choice = next(trial for trial in trials if trial.rows_per_second >= _NEAR_BEST * best)
    return Tuning(tuple(trials), choice.batch_size, len(trials) < len(sizes))


def _require(size: int, needed: int, cap: int) -> None:
    if needed > cap:
        raise LimitError(
            f"batches of {size:,} take {format_size(needed)}, but there is only "
            f"{format_size(cap)} for them; lower {option('min_size')}, or raise "
            f"{option('max_memory')} if that is the limit"
        )


def _is_out_of_memory(error: Exception) -> bool:
    """torch has an error type for a full GPU, but only a message for a full host."""
    typed = isinstance(error, LimitError | MemoryError | torch.OutOfMemoryError)
    return typed or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def _rows_per_second(
    feed: Feed, step: Step | None, seconds: float, gpu: torch.device | None
) -> float:
    queued = source_of(feed).options.prefetch + 1

    def run(duration: float, least_steps: int) -> float:
        started, rows, until = time.perf_counter(), feed.stats()["rows"], feed.step + least_steps
        for batch in feed.iter_steps():
            if step:
                step(batch)
            if feed.step >= until and time.perf_counter() - started >= duration:
                break
        if gpu:
            torch.cuda.synchronize(gpu)
        return (feed.stats()["rows"] - rows) / (time.perf_counter() - started)

    run(seconds / 2, queued)
    return run(seconds, 2 * queued)  # More steps than the queue could have had ready.


class _Meter:
    """`peak` is the most memory in use during a `watch`, above what was in use at the start."""

    def __init__(self, gpu: torch.device | None) -> None:
        self.peak = 0
        self._gpu = gpu
        self._process = psutil.Process()
        gc.collect()  # Garbage that was freed later would hide as much growth.
        self._start = torch.cuda.memory_allocated(gpu) if gpu else self._process.memory_info().rss

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(self._gpu)
            yield
            self.peak = torch.cuda.max_memory_allocated(self._gpu) - self._start
            return
        # The system's own high-water mark covers the process's whole life, so take samples.
        done = threading.Event()
        sampler = threading.Thread(target=self._sample, args=[done], name="actfeed-tune")
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()

    def _sample(self, done: threading.Event) -> None:
        while not done.wait(_SAMPLE_SECONDS):
            self.peak = max(self.peak, self._process.memory_info().rss - self._start)
