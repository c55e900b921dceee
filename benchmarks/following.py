"""What following a store costs its reader and its writer, and how soon rows arrive."""

import functools
import multiprocessing
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import actfeed
from benchmarks.cold import cold_daemon, cold_store, epoch
from benchmarks.harness import DATA, GIB, in_turns, random_rows
from benchmarks.harvest import BATCH_SIZE, CONTEXT, LAYER, MODEL
from benchmarks.report import Result, at_least, at_most, show
from tests.daemons import DaemonProcess

_FOLDER = DATA / "following"
_HARVESTED_ROWS, _KEEP = 24 * BATCH_SIZE * CONTEXT, "96MiB"
_SPAN_ROWS, _SPANS = 1 << 17, 8


def _outrun(width: int) -> Result:
    store = cold_store(width)

    def speed(**options: Any) -> float:
        with cold_daemon(store) as daemon:
            return epoch(daemon, **options)[0]

    follower = functools.partial(speed, follow=True, span_rows=GIB // width + 1000)
    rates = in_turns({"plain": speed, "follower": follower}, 3)
    ratio = rates["follower"].median / rates["plain"].median
    detail = f"{rates['follower']} / {rates['plain']} GB/s, cold, in spans of 2 GiB"
    return at_least(f"d={width}: a follower / a plain feed", ratio, 0.85, detail)


def _train(server: str) -> int:
    with actfeed.Feed("live", server=server, follow=True, batch_size=1024) as feed:
        return sum(map(len, feed))


def _followed_harvest(harvest: Any, server: str) -> Result:
    text = "\n".join(topics.values())

    def speed(keep: str | None) -> float:
        started = time.perf_counter()
        harvest(_FOLDER / "live.zarr", documents=[text], max_rows=_HARVESTED_ROWS, keep=keep)
        return _HARVESTED_ROWS / (time.perf_counter() - started)

    def run(*, followed: bool) -> float:
        trained = trainer.submit(_train, server) if followed else None
        result = speed(_KEEP if followed else None)
        assert not trained or trained.result() == _HARVESTED_ROWS
        shutil.rmtree(_FOLDER / "live.zarr")
        return result

    turns = {
        name: functools.partial(run, followed=name == "followed") for name in ("plain", "followed")
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        trainer.submit(int).result()  # Its imports are no part of the measure.
        rates = in_turns(turns, 3)
    pairs = zip(rates["followed"].values, rates["plain"].values, strict=True)
    detail = f"{rates['followed']} / {rates['plain']} rows/s, keep={_KEEP}"
    return at_least(
        "a followed harvest / a plain one", statistics.median(a / b for a, b in pairs), 0.9, detail
    )


def _first_batch(server: str) -> Result:
    """The follower is waiting at each commit, and the writer is idle until it has its batch."""
    committed, arrived, served = [], [], threading.Semaphore(0)

    def write() -> None:
        with actfeed.Writer(_FOLDER / "spans.zarr") as writer:
            for _ in range(_SPANS):
                for piece in random_rows(_SPAN_ROWS, 768):
                    writer.append(piece)
                writer.commit()
                committed.append(time.perf_counter())
                served.acquire()

    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write)
        with actfeed.Feed("spans", server=server, follow=True, span_rows=_SPAN_ROWS) as feed:
            for _ in feed:
                if feed.step % (_SPAN_ROWS // 4096) == 1:
                    arrived.append(time.perf_counter())
                    served.release()
        writing.result()
    waits = [after - before for before, after in zip(committed, arrived, strict=True)]
    detail = (
        f"the slowest of {_SPANS} spans of 192 MiB; the median is {statistics.median(waits):.2f}"
    )
    return at_most("seconds from a span's commit to its first batch", max(waits), 2, detail)


class _FirstRowError(Exception):
    pass


def _first_row(harvest: Any) -> Result:
    lines = "".join(" ".join(text.split()) + "\n" for text in topics.values()).encode()

    def stop(done: int, total: int) -> None:
        if done:
            raise _FirstRowError

    def seconds(corpus: Path) -> float:
        started = time.perf_counter()
        try:
            harvest(_FOLDER / "first.zarr", files=corpus, progress=stop, overwrite=True)
        except _FirstRowError:
            return time.perf_counter() - started
        raise AssertionError("no row came")

    turns = {}
    for size in (10**7, 10**10):
        with (corpus := _FOLDER / f"{size}.txt").open("wb") as file:
            file.writelines([lines] * (size // len(lines)))
        turns[str(size)] = functools.partial(seconds, corpus)
    small, large = in_turns(turns, 3).values()
    return at_most(
        "seconds to the first row: 10 GB / 10 MB",
        large.median / small.median,
        1.1,
        f"{large} / {small}",
    )


def run() -> Iterator[Result]:
    yield from map(_outrun, (768, 4096))
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    settings = {"context": CONTEXT, "batch_size": BATCH_SIZE, "hooks": LAYER}
    harvest = functools.partial(
        actfeed.harvest, model, tokenizer=AutoTokenizer.from_pretrained(MODEL), **settings
    )
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True)
    with DaemonProcess(_FOLDER, "--memory", 2 * GIB) as daemon:
        yield _first_batch(daemon.address)
        yield _followed_harvest(harvest, daemon.address)
    yield _first_row(harvest)
    shutil.rmtree(_FOLDER)


if __name__ == "__main__":
    show(run())
