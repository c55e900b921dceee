"""What `weights=` costs a cold epoch, and opening a feed."""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import actfeed
from benchmarks.cold import STORE_BYTES, cold_daemon, cold_store, epoch
from benchmarks.harness import DATA, GIB, in_turns, warm_free_memory
from benchmarks.report import Result, at_most, show
from tests.daemons import DaemonProcess

_WIDTH, _DOCUMENT_ROWS, _PIECE_ROWS = 768, 1024, 1_000_000
_OPENED_ROWS = (10_000_000, 100_000_000)


def _losses(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(0, 1, count).astype(np.float32)


def _cold_epochs() -> Iterator[Result]:
    store, rows = cold_store(_WIDTH), STORE_BYTES // (2 * _WIDTH)
    kinds = {
        "no weights": None,
        "a weight for each row": _losses(rows),
        "a weight for each document": _losses(rows)[np.arange(rows) // _DOCUMENT_ROWS],
    }
    reads = {}

    def speed(kind: str) -> float:
        with cold_daemon(store) as daemon:
            result, reads[kind] = epoch(daemon, weights=kinds[kind])
        return result

    rates = in_turns({kind: functools.partial(speed, kind) for kind in kinds}, 3)
    for kind, samples in rates.items():
        yield at_most(f"bytes read / served, {kind}", reads[kind], 2, f"{samples} GB/s")


def _opening(folder: Path) -> Result:
    def seconds(store: Path) -> float:
        with DaemonProcess(f"s={store}", "--memory", 4 * GIB) as daemon:
            warm_free_memory(2 * GIB)
            started = time.perf_counter()
            with actfeed.Feed("s", server=daemon.address, arrays="row_id", weights="loss") as feed:
                feed.row_ids(1000)
                return time.perf_counter() - started

    turns, piece = {}, {"loss": _losses(_PIECE_ROWS)}
    for rows in _OPENED_ROWS:
        with actfeed.Writer(store := folder / f"{rows}.zarr") as writer:
            for _ in range(rows // _PIECE_ROWS):
                writer.append(piece)
        turns[str(rows)] = functools.partial(seconds, store)
    small, large = in_turns(turns, 3).values()
    detail = f"{large} / {small} s to open and get a step's ids"
    return at_most("100 million weights / 10 million", large.median / small.median, 10, detail)


def run() -> Iterator[Result]:
    yield from _cold_epochs()
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        yield _opening(Path(folder))


if __name__ == "__main__":
    show(run())
