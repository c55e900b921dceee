"""The writer against writing and syncing the same bytes to one file, and quantising."""

import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import actfeed
from actfeed_storage.base.dtypes import Array
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.rows import WriteOptions
from benchmarks.harness import warm_free_memory
from benchmarks.report import Result, at_least, show

WIDTH = 768
BATCH_ROWS = 4096
BATCHES = 16  # Distinct ones: together they are larger than a processor's cache.

Batches = Callable[[], Iterator[Array]]


def plain_file(path: Path, batches: Batches, rows: int) -> None:
    with path.open("xb") as file:
        for batch in batches():
            file.write(batch.data)
        file.flush()
        os.fsync(file.fileno())


def writer(path: str | Path, batches: Batches, rows: int, bits: int | None = None) -> None:
    with actfeed.Writer(path, quantize=bits) as store:
        for batch in batches():
            store.append(batch)


def job(path: str | Path, batches: Batches, rows: int) -> None:
    """The path of harvest, import and convert. One rank reads its source once, from the start."""
    source = Job(rows, {}, lambda start, stop: ({"activations": batch} for batch in batches()))
    write_job(path, source, WriteOptions())


def run(rows: int = 1_000_000, repeats: int = 5, folder: Path | None = None) -> list[Result]:
    """The ways take turns, so that noise falls on all. Checks, checksums and moments are timed."""
    data = np.random.default_rng(0).standard_normal((BATCHES, BATCH_ROWS, WIDTH), np.float32)
    halves = data.astype(np.float16)

    def batches() -> Iterator[Array]:
        for index, start in enumerate(range(0, rows, BATCH_ROWS)):
            yield halves[index % BATCHES, : rows - start]

    quantizing = {bits: functools.partial(writer, bits=bits) for bits in (8, 6, 4)}
    seconds = {way: [] for way in (plain_file, writer, job, *quantizing.values())}
    with tempfile.TemporaryDirectory(prefix="actfeed-bench-", dir=folder) as scratch:
        for _ in range(repeats):
            for way, taken in seconds.items():
                target = Path(scratch, "run")
                target.mkdir()
                warm_free_memory(rows * WIDTH * 2)
                start = time.perf_counter()
                way(target / "rows", batches, rows)
                taken.append(time.perf_counter() - start)
                shutil.rmtree(target)
    speed = {way: rows * WIDTH * 2e-9 / statistics.median(each) for way, each in seconds.items()}
    return [
        at_least(
            name,
            speed[way] / speed[baseline],
            target,
            f"{speed[way]:.2f} GB/s against {speed[baseline]:.2f} GB/s; {rows:,} x {WIDTH} "
            f"float16, median of {repeats}",
        )
        for name, way, baseline, target in (
            ("Writer / writing and syncing one file", writer, plain_file, 0.7),
            ("a bulk write (harvest, import) / the same", job, plain_file, 0.7),
            *(
                (f"{bits} bits / the plain Writer", way, writer, 0.8)
                for bits, way in quantizing.items()
            ),
        )
    ]


if __name__ == "__main__":
    show(run())
