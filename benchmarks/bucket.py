"""Writing a store to MinIO, against uploading the same files with obstore."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from actfeed_storage.base.dtypes import Array
from actfeed_storage.read.opening import open_store
from benchmarks.harness import DATA, in_turns, warm_free_memory
from benchmarks.report import Result, at_least, show
from benchmarks.write import BATCH_ROWS, BATCHES, WIDTH, job, writer
from tests.s3 import BUCKET, S3Server

_PREFIX = "bench"

TARGET = 0.7
UPLOADS = {
    "8 files at once, each in one request": (8, {"use_multipart": False}),
    "2 files at once, in its default parts": (2, {}),
    "4 files at once, in parts of 32 MiB": (4, {"chunk_size": 32 << 20}),
}


def upload(client: Any, folder: Path, threads: int, options: dict[str, Any]) -> None:
    def put(path: Path) -> None:
        client.put(f"{_PREFIX}/{path.relative_to(folder)}", path, **options)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(put, filter(Path.is_file, folder.rglob("*"))))


def run(rows: int = 1_000_000, rounds: int = 3) -> list[Result]:
    """obstore is given finished files in the page cache, and the best of its settings counts."""
    data = np.random.default_rng(0).standard_normal((BATCHES, BATCH_ROWS, WIDTH), np.float32)
    halves, url = data.astype(np.float16), f"s3://{BUCKET}/{_PREFIX}"

    def batches() -> Iterator[Array]:
        for index, start in enumerate(range(0, rows, BATCH_ROWS)):
            yield halves[index % BATCHES, : rows - start]

    def speed(way: Callable[[], None]) -> float:
        os.sync()
        warm_free_memory(2 * rows * WIDTH * 2)
        start = time.perf_counter()
        way()
        seconds = time.perf_counter() - start
        last = open_store(url).reader("activations").read_rows(rows - 1, rows)
        assert (last == halves.reshape(-1, WIDTH)[(rows - 1) % (BATCHES * BATCH_ROWS)]).all()
        client.delete(list(s3.sizes(_PREFIX)))
        return rows * WIDTH * 2e-9 / seconds

    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch, S3Server(scratch) as s3:
        os.environ.update(s3.env)
        client, folder, results = s3.client(), Path(scratch, "store"), []
        for name, write in (("Writer", writer), ("a bulk write (harvest, import)", job)):
            write(folder, batches, rows)
            ways = {how: partial(upload, client, folder, *each) for how, each in UPLOADS.items()}
            ways[name] = partial(write, url, batches, rows)
            taken = in_turns({how: partial(speed, way) for how, way in ways.items()}, rounds)
            best = max(UPLOADS, key=lambda how: taken[how].median)
            detail = f"{taken[name]} GB/s against {taken[best]}, {best}; {rows:,} x {WIDTH} float16"
            ratio = taken[name].median / taken[best].median
            results.append(at_least(f"{name} to MinIO over obstore", ratio, TARGET, detail))
            shutil.rmtree(folder)
    return results


if __name__ == "__main__":
    if shutil.which("minio"):
        show(run())
    else:
        print("Skipped: this needs minio on PATH (conda-forge's minio-server)")
