"""Streaming 10 GiB stores from disk through a 2.5 GiB budget, with the page cache dropped."""

import contextlib
import functools
import itertools
import json
import mmap
import os
import shutil
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import actfeed
from benchmarks.harness import (
    BATCH,
    DATA,
    GIB,
    MEMORY_SLACK,
    bench_store,
    drop_page_cache,
    in_turns,
    peak_resident,
    rate,
    warm_free_memory,
)
from benchmarks.report import Result, at_least, at_most, show
from tests.daemons import DaemonProcess, metric

STORE_BYTES = 10 * GIB
MEMORY = int(2.5 * GIB)
_ROUNDS = 3
_READ_BYTES = 4 << 20


def cold_store(width: int) -> Path:
    return bench_store(STORE_BYTES // (2 * width), width)


@contextlib.contextmanager
def cold_daemon(store: Path, memory: int = MEMORY) -> Iterator[DaemonProcess]:
    drop_page_cache(store)
    with DaemonProcess(f"s={store}", "--memory", memory) as daemon:
        warm_free_memory(memory)
        yield daemon


def _bytes_read(daemon: DaemonProcess) -> float:
    return metric(daemon, "actfeed_read_bytes_total")


def _over(name: str, daemon: DaemonProcess, memory: int, detail: str = "") -> Result:
    over = (peak_resident(daemon.process.pid) - memory) / 1e6
    detail = f"--memory {memory / GIB:g}GiB{detail and ', '}{detail}"
    return at_most(f"{name}: peak MB over --memory", over, MEMORY_SLACK / 1e6, detail)


def sequential_rate(store: Path, threads: int) -> float:
    """GB/s of reading the activations' files with `O_DIRECT`, and doing nothing with them.

    Each thread reads whole files from start to end.
    """
    drop_page_cache(store)

    def read(path: Path) -> int:
        buffer = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        descriptor, total, count = os.open(path, os.O_RDONLY | os.O_DIRECT), 0, _READ_BYTES
        while count == _READ_BYTES:
            total += (count := os.readv(descriptor, [buffer]))
        os.close(descriptor)
        return total

    paths = sorted((store / "x" / "c").glob("*/0"), key=lambda path: int(path.parent.name))
    with ThreadPoolExecutor(threads) as readers:
        started = time.perf_counter()
        return sum(readers.map(read, paths)) / (time.perf_counter() - started) / 1e9


def epoch(daemon: DaemonProcess, arrays: Any = "x", **options: Any) -> tuple[float, float]:
    """GB/s over one epoch, from its first request on, and the bytes read for each byte served."""
    with actfeed.Feed("s", server=daemon.address, arrays=arrays, **options) as feed:
        speed = rate(batch if arrays == "x" else batch["x"] for batch in feed)
        return speed, _bytes_read(daemon) / feed.stats()["bytes"]


def _width_results(width: int) -> Iterator[Result]:
    store, name = cold_store(width), f"d={width}"
    peaks, amplifications = [], []

    def shuffled() -> float:
        with cold_daemon(store) as daemon:
            speed, amplification = epoch(daemon)
            peaks.append(_over(name, daemon, MEMORY))
        amplifications.append(amplification)
        return speed

    plain = {f"{n} at once": functools.partial(sequential_rate, store, n) for n in (1, 4)}
    rates = in_turns({**plain, "feed": shuffled}, _ROUNDS)
    best = max(plain, key=lambda each: rates[each].median)
    detail = f"{rates['feed']} / {rates[best]} GB/s, {best}"
    ratio = rates["feed"].median / rates[best].median
    yield at_least(f"{name}: shuffled / the best sequential read", ratio, 0.65, detail)
    yield max(peaks, key=lambda result: result.value)
    yield at_most(f"{name}: bytes read / served", max(amplifications), 1.3, "with read-ahead")
    mask = np.random.default_rng(0).random(STORE_BYTES // (2 * width)) < 0.99
    for label, options in (("99% subset", {"subset": mask}), ("token", {"arrays": ["x", "token"]})):
        with cold_daemon(store) as daemon:
            speed, amplification = epoch(daemon, **options)
        yield at_most(f"{name}: read / served, {label}", amplification, 1.3, f"{speed:.2f} GB/s")
    with cold_daemon(store, MEMORY // 10) as daemon, warnings.catch_warnings(action="ignore"):
        speed, amplification = epoch(daemon)
        detail = f"{speed:.2f} GB/s, {amplification:.1f} bytes read for each served"
        yield _over(f"{name}, a tenth", daemon, MEMORY // 10, detail)


def _stacked(width: int) -> Result:
    store = bench_store(STORE_BYTES // (24 * 2 * width), width, layers=24)
    with cold_daemon(store) as daemon, warnings.catch_warnings(action="ignore"):
        speed, amplification = epoch(daemon, {"x": [f"x{layer}" for layer in range(24)]})
        detail = f"{speed:.2f} GB/s, {amplification:.1f} bytes read for each served"
        result = _over(f"d={width}, 24 stacked layers", daemon, MEMORY, detail)
    shutil.rmtree(store)  # Nothing else reads it, and it takes 10 GiB.
    return result


def _huge_store() -> Iterator[Result]:
    """Ten billion rows, of which only the metadata exists."""
    path = DATA / "metadata-only.zarr"
    with actfeed.Writer(path, "w") as writer:
        writer.append(np.zeros((1, 768), np.float16))
    metadata = json.loads((path / "zarr.json").read_text())
    manifest = metadata["attributes"]["actfeed"]
    manifest["rows"] = manifest["commits"][0][0] = 10**10
    (path / "zarr.json").write_text(json.dumps(metadata))
    with cold_daemon(path) as daemon:
        started = time.perf_counter()
        with actfeed.Feed("s", server=daemon.address) as feed:
            feed.seek(1_000_000)
            assert len(feed.row_ids(feed.step).unique()) == BATCH
        seconds = time.perf_counter() - started
        yield at_most("10 billion rows: seconds to a step's ids", seconds, 2, "open, seek, row_ids")
        yield _over("10 billion rows", daemon, MEMORY)


def _sweep(store: Path) -> Result:
    """Four jobs, each a quarter of a window behind the last, against one."""
    with cold_daemon(store) as daemon:
        epoch(daemon)
        alone = _bytes_read(daemon)
    with cold_daemon(store) as daemon, contextlib.ExitStack() as stack:
        feeds = [stack.enter_context(actfeed.Feed("s", server=daemon.address)) for _ in range(4)]
        lag = feeds[0].shuffle.rows // BATCH // 4
        jobs = [itertools.chain([None] * (n * lag), feed) for n, feed in enumerate(feeds)]
        for _ in itertools.zip_longest(*jobs):
            pass
        ratio = _bytes_read(daemon) / alone
    return at_most("bytes read by four jobs of a sweep / one", ratio, 1.2, "3/4 of a window apart")


def _two_daemons(store: Path) -> Result:
    with cold_daemon(store) as first, cold_daemon(store) as second:

        def train(rank: int) -> None:
            servers = [first.address, second.address]
            with actfeed.Feed("s", server=servers, rank=rank, world_size=4) as feed:
                rate(feed)

        with ThreadPoolExecutor(4) as ranks:
            list(ranks.map(train, range(4)))
        share = max(_bytes_read(first), _bytes_read(second)) / STORE_BYTES
    return at_most("share of the store read by each of two daemons", share, 0.6, "four ranks")


def run() -> list[Result]:
    return [
        *_width_results(768),
        *_width_results(4096),
        _stacked(768),
        _stacked(4096),
        *_huge_store(),
        _sweep(cold_store(768)),
        _two_daemons(cold_store(768)),
    ]


if __name__ == "__main__":
    show(run())
