"""Opening a feed with a filter and sampled moments, at 100 million and one billion rows.

`python -m benchmarks.opening [ROWS...]`. The stores take 4.5 GB.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numcodecs
import numpy as np
import zarr

import actfeed
from actfeed_storage.io.local_files import SETTLED_SECONDS
from actfeed_storage.read.opening import open_store
from benchmarks.harness import DATA
from benchmarks.report import Result, at_most, show
from tests.daemons import DaemonProcess, metric
from tests.slow_s3 import SlowS3

REQUEST_SECONDS = 0.03
FIRST_SECONDS, SECOND_SECONDS = 30.0, 2.0
WHERE = "position > 0"
CONTEXT = 128
SAMPLE_ROWS = 65_536
"""What `normalize=` draws from a large selection."""

_PIECE_ROWS = 1 << 24
_SHARD_ROWS = 131_072


def _pieces(rows: int) -> Iterator[tuple[int, np.ndarray]]:
    position = np.arange(_PIECE_ROWS, dtype=np.int32) % CONTEXT
    return ((start, position[: rows - start]) for start in range(0, rows, _PIECE_ROWS))


def our_store(rows: int) -> Path:
    """One column, laid out as it is beside 768-wide activations, which would not fit the disk.

    Its chunks are small, so each row of a sample takes a request, as it would in those.
    """
    path = DATA / f"opening-{rows}.zarr"
    if not (path / "zarr.json").exists() or open_store(path).rows != rows:
        with actfeed.Writer(path, "w", chunk_rows=1024, shard_rows=_SHARD_ROWS) as writer:
            for _, position in _pieces(rows):
                writer.append({"position": position})
    return path


def v2_store(rows: int) -> Path:
    """The same column, with a compressed file for each of our store's shards."""
    path = DATA / f"opening-{rows}-v2.zarr"
    if not (path / ".zmetadata").exists():
        group = zarr.create_group(path, zarr_format=2, overwrite=True)
        column = group.create_array(
            "position", shape=rows, dtype="i4", chunks=(_SHARD_ROWS,), compressors=numcodecs.Blosc()
        )
        for start, position in _pieces(rows):
            column[start : start + len(position)] = position
        zarr.consolidate_metadata(path)
    return path


@contextlib.contextmanager
def _nothing_kept() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        yield


def _open(location: str, rows: int, *, sample: bool = False) -> tuple[float, str]:
    """The seconds that a daemon which has just started takes, and what it reads."""
    with DaemonProcess(f"s={location}", "--memory", "2560MiB") as daemon:
        open_feed = functools.partial(actfeed.Feed, "s", server=daemon.address, prefetch=0)
        started = time.perf_counter()
        with open_feed(where=WHERE) as feed:
            assert feed.num_rows == rows - -(-rows // CONTEXT)
            if sample:
                assert abs(feed.moments("position", sample=SAMPLE_ROWS).mean - CONTEXT / 2) < 1
            seconds = time.perf_counter() - started
        return seconds, f"{metric(daemon, 'actfeed_read_bytes_total') / 1e6:,.0f} MB read"


def measure(rows: int) -> Iterator[Result]:
    stores = {"ours": our_store(rows), "Zarr v2": v2_store(rows)}
    time.sleep(SETTLED_SECONDS)  # The result of a filter over newer files is not kept.
    for kind, path in stores.items():
        with _nothing_kept():
            first, second = _open(str(path), rows), _open(str(path), rows)
        name = f"{rows:,} rows, {kind}: where="
        yield Result(f"{name} (s)", first[0], "", None, first[1])
        yield at_most(f"{name}, after a restart (s)", second[0], SECOND_SECONDS, second[1])
    with SlowS3(DATA, REQUEST_SECONDS) as s3, mock.patch.dict(os.environ, s3.env), _nothing_kept():
        for what, sample, target in (
            ("where=", False, FIRST_SECONDS),
            ("a sample of the kept filter's rows", True, FIRST_SECONDS),
            ("both, after a restart", True, SECOND_SECONDS),
        ):
            s3.watch("")
            seconds, read = _open(s3.url(stores["ours"]), rows, sample=sample)
            detail = f"{read} in {s3.requests:,} requests, up to {s3.peak} at once"
            yield at_most(f"{rows:,} rows, S3: {what} (s)", seconds, target, detail)


def run(sizes: Sequence[int] = (100_000_000, 1_000_000_000)) -> list[Result]:
    return [result for rows in sizes for result in measure(rows)]


if __name__ == "__main__":
    show(run([int(rows) for rows in sys.argv[1:]]) if sys.argv[1:] else run())
