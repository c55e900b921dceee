"""What the benchmarks share: their stores, their daemons, and how they take a rate."""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import psutil
import torch

import actfeed
from actfeed_storage.read.opening import open_store

DATA = Path(os.environ.get("BENCH_DATA", Path(__file__).parent.parent / "build" / "bench"))
"""Stores are kept here between runs. Point BENCH_DATA at the disk to be measured."""
BATCH = 4096
GIB = 1 << 30
MEMORY_SLACK = 200e6

_PIECE_BYTES = 64 << 20


def random_rows(rows: int, width: int) -> Iterator[np.ndarray]:
    """Normal float16 rows in pieces, no two alike: the first four values spell the row's id."""
    piece_rows = _PIECE_BYTES // (2 * width)
    piece = (
        torch.randn(piece_rows, width, generator=torch.Generator().manual_seed(0)).half().numpy()
    )
    for start in range(0, rows, piece_rows):
        ids = np.arange(start, min(rows, start + piece_rows))
        piece[: len(ids), :4] = (ids[:, None] >> np.arange(0, 40, 10)) & 1023
        yield piece[: len(ids)]


def spelled_ids(batch: torch.Tensor) -> np.ndarray:
    return (batch[:, :4].long().numpy() << np.arange(0, 40, 10)).sum(axis=1)


def bench_store(rows: int, width: int, layers: int = 1, bits: int | None = None) -> Path:
    """A store of arrays `x` (or `x0`, `x1`, ...) and `token`, in items of 128 rows."""
    path = DATA / f"{rows}x{layers}x{width}{f'-{bits}-bits' if bits else ''}.zarr"
    if not (path / "zarr.json").exists() or open_store(path).rows != rows:
        names = ["x"] if layers == 1 else [f"x{layer}" for layer in range(layers)]
        with actfeed.Writer(path, "w", quantize=bits) as writer:
            for piece in random_rows(rows, width):
                lengths = np.diff(np.arange(0, len(piece), 128), append=len(piece))
                token = (spelled_ids(torch.from_numpy(piece)) % 50_257).astype(np.int32)
                writer.append({**dict.fromkeys(names, piece), "token": token}, lengths=lengths)
    return path


def drop_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_free_memory(size: int) -> None:
    """A virtual machine's idle memory is slow to touch, which favours whatever runs after a task
    that has just freed some. This gives every side of a ratio that start."""
    np.ones(size, np.uint8)


def touch(batch: torch.Tensor) -> int:
    """Reads a byte of every page of a batch, as any use of it must. Returns its bytes."""
    batch.numpy().reshape(-1).view(np.uint8)[::4096].max()
    return batch.nbytes


def rate(batches: Iterable[torch.Tensor], seconds: float | None = None) -> float:
    """GB/s of touched batches, for so many seconds or to their end."""
    started, total = time.perf_counter(), 0
    for batch in batches:
        total += touch(batch)
        if seconds and time.perf_counter() - started > seconds:
            break
    return total / (time.perf_counter() - started) / 1e9


def index_select_batches(data: torch.Tensor, threads: int) -> Iterator[torch.Tensor]:
    """The in-RAM baseline at its best: one output buffer, reused, and no Python work per row."""
    torch.set_num_threads(threads)
    out = torch.empty(BATCH, data.shape[1], dtype=data.dtype)
    orders = torch.randperm(len(data))[: len(data) // BATCH * BATCH].view(-1, BATCH)
    return (torch.index_select(data, 0, ids, out=out) for ids in itertools.cycle(orders))


@dataclass(frozen=True)
class Samples:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        return f"{self.median:.3g} ({min(self.values):.3g} to {max(self.values):.3g})"


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Samples]:
    """Take each measure once a round, so that a slow spell of the machine falls on all alike."""
    taken = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: Samples([round_[name] for round_ in taken]) for name in measures}


def peak_resident(pid: int) -> int:
    """The kernel's high-water mark for a process, shared memory included."""
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


class TreeMemory:
    """Samples the proportional memory of a process and its children, while in a `with`."""

    def __init__(self, pid: int) -> None:
        self.peak = 0
        self._root = psutil.Process(pid)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._stop.wait(0.5):
            try:
                tree = [self._root, *self._root.children(recursive=True)]
                self.peak = max(self.peak, sum(p.memory_full_info().pss for p in tree))
            except psutil.Error:
                continue
