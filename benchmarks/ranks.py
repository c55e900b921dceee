"""What a job costs its daemon, against its ranks and against its rows."""

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import actfeed
from actfeed_storage.read.opening import open_store
from benchmarks.cold import MEMORY, cold_daemon, cold_store
from benchmarks.harness import BATCH, DATA, in_turns, spelled_ids
from benchmarks.report import Result, at_most, show
from tests.daemons import DaemonProcess, metric

RANKS = (1, 8, 64, 256)
ROWS = (10**8, 10**9)
_ROUNDS = 3
_WINDOW = actfeed.Window(rows=699_050, block_rows=64)  # The default for rows of width 768.
_MIB = 1 << 20


@dataclass(frozen=True)
class Cost:
    read: float
    """Bytes for each byte served."""
    cpu: float
    """The daemon's seconds for each GB."""
    buffers: float
    threads: int


def _cpu(daemon: DaemonProcess) -> float:
    return sum(psutil.Process(daemon.process.pid).cpu_times()[:2])


def _open_ranks(stack: contextlib.ExitStack, address: str, ranks: int, **options: Any) -> list[Any]:
    def opened(rank: int) -> actfeed.Feed:
        return actfeed.Feed("s", server=address, rank=rank, world_size=ranks, **options)

    with ThreadPoolExecutor(ranks) as threads:
        return [stack.enter_context(feed) for feed in threads.map(opened, range(ranks))]


def _epoch(store: Path, ranks: int) -> Cost:
    """A cold epoch, with the ranks in step, from the opening of their feeds on."""
    with cold_daemon(store) as daemon, contextlib.ExitStack() as stack:
        process, began, threads = psutil.Process(daemon.process.pid), _cpu(daemon), 0
        feeds = _open_ranks(stack, daemon.address, ranks, arrays="x", drop_last=True)
        for step, batches in enumerate(zip(*feeds, strict=True)):
            if step % 200 == 100:
                threads = max(threads, process.num_threads())
                ids = np.concatenate([spelled_ids(batch) for batch in batches])
                assert np.array_equal(ids, feeds[0].row_ids(step))
        # With those in the ranks' prefetch queues, which among many ranks are a window or two.
        served = metric(daemon, "actfeed_served_bytes_total")
        return Cost(
            metric(daemon, "actfeed_read_bytes_total") / served,
            (_cpu(daemon) - began) / served * 1e9,
            metric(daemon, "actfeed_memory_used_bytes", use="reserved"),
            threads,
        )


def against_ranks() -> Iterator[Result]:
    store, costs = cold_store(768), dict[int, Cost]()

    def cpu_of(ranks: int) -> float:
        costs[ranks] = _epoch(store, ranks)
        return costs[ranks].cpu

    cpu = in_turns({str(n): lambda n=n: cpu_of(n) for n in RANKS}, _ROUNDS)
    one = costs[1]
    yield Result(
        "1 rank: buffers / budget", one.buffers / MEMORY, "", None, f"{one.threads} threads"
    )
    for fewer, ranks in itertools.pairwise(RANKS):
        cost, name = costs[ranks], f"{ranks} ranks"
        detail = f"{cost.read:.2f} / {one.read:.2f} bytes for each served"
        yield at_most(f"{name}: read / one rank's", cost.read / one.read, 1.1, detail)
        own, alone = cpu[str(ranks)], cpu["1"]
        detail = f"{own} / {alone} s a GB"
        yield at_most(f"{name}: daemon CPU / one rank's", own.median / alone.median, 1.5, detail)
        detail = f"{cost.buffers / _MIB:,.0f} MiB"
        yield at_most(f"{name}: buffers / budget", cost.buffers / MEMORY, 0.25, detail)
        added = (cost.threads - costs[fewer].threads) / (ranks - fewer)
        yield at_most(f"{name}: threads for each added stream", added, 2, f"{cost.threads} in all")


def positions_store(rows: int) -> Path:
    """One column, of each row's place in a sequence of 128."""
    path = DATA / f"{rows}-positions.zarr"
    if not (path / "zarr.json").exists() or open_store(path).rows != rows:
        piece = np.arange(rows // 25).astype(np.uint8) % 128
        with actfeed.Writer(path, "w") as writer:
            for _ in range(25):
                writer.append({"position": piece})
    return path


def against_rows(rows: int) -> Iterator[Result]:
    """Feeds of row ids alone, so that only the selection and the order are measured."""
    name, options = f"{rows:,} rows", {"arrays": "row_id", "shuffle": _WINDOW, "prefetch": 0}
    served = f"s={positions_store(rows)}", "--memory", MEMORY
    with DaemonProcess(*served) as daemon, contextlib.ExitStack() as stack:
        feeds = _open_ranks(stack, daemon.address, 8, where="position > 0", **options)
        starts = []
        for feed in feeds:
            began = _cpu(daemon)
            next(feed.iter_steps())
            starts.append(_cpu(daemon) - began)
        later, detail = statistics.mean(starts[1:]), f"{starts[0]:.2f} s for the first"
        yield Result(f"{name}, filtered: CPU s to start a further rank", later, "", None, detail)
        times = []
        for step in np.linspace(0, len(feeds[0]) - 2, 21).astype(int).tolist():
            began = time.perf_counter()
            assert len(feeds[0].row_ids(step)) == BATCH
            times.append(1e3 * (time.perf_counter() - began))
        detail = f"at most {max(times):.0f}, over the epoch"
        yield at_most(f"{name}, filtered: row_ids, ms", statistics.median(times), 50, detail)
    mask = np.ones(rows, bool)
    mask[::128] = False
    with DaemonProcess(*served) as daemon, contextlib.ExitStack() as stack:
        with _counting_uploads() as uploads:
            _open_ranks(stack, daemon.address, 16, subset=mask, **options)
        refused = metric(daemon, "actfeed_refusals_total")
        yield at_most(f"{name}: uploads of 16 ranks' mask", len(uploads), 1, f"{refused:g} refused")


@contextlib.contextmanager
def _counting_uploads() -> Iterator[list[None]]:
    link = sys.modules["actfeed._remote.link"].Link
    uploads, upload = [], link.upload
    link.upload = lambda *arguments: uploads.append(upload(*arguments))
    try:
        yield uploads
    finally:
        link.upload = upload


def held_out() -> Result:
    """Four ranks validate on scattered rows, between stretches of training that fill the cache."""
    store, reads = cold_store(768), []
    with DaemonProcess(f"s={store}", "--memory", MEMORY) as daemon:
        for epoch in range(3):
            before = metric(daemon, "actfeed_read_bytes_total")
            with contextlib.ExitStack() as stack:
                feeds = _open_ranks(stack, daemon.address, 4, where="hash(row_id) < 0.0038")
                for feed in feeds:
                    feed.seek(epoch=epoch)
                nbytes = sum(x.nbytes for batches in zip(*feeds, strict=True) for x in batches)
            reads.append(metric(daemon, "actfeed_read_bytes_total") - before)
            with actfeed.Feed("s", server=daemon.address, seed=epoch) as training:
                for _ in training.iter_steps(600):
                    pass
            time.sleep(1)  # For its reads under way to end.
    detail = f"{nbytes / _MIB:.0f} MiB served; the first pass reads {reads[0] / _MIB:,.0f} MiB"
    return at_most("held-out rows: bytes read by later passes", sum(reads[1:]), 0, detail)


def run() -> list[Result]:
    by_rows = (result for rows in ROWS for result in against_rows(rows))
    return [*against_ranks(), *by_rows, held_out()]


if __name__ == "__main__":
    show(run())
