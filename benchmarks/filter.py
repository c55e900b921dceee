"""A filter over the columns of a harvest of 100 million rows, warm, on one thread."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import actfeed
from actfeed_storage.derived.where import evaluate_where, where_bytes
from actfeed_storage.read.opening import open_store
from benchmarks.report import Result, at_most, show

SECONDS = 5.0
CONTEXT = 128
PLAIN = "position > 0 and resid_norm < 500"
EVERYTHING = "not special and resid_norm < 10 * median(resid_norm) and hash(doc) >= 0.05"


def write_columns(path: Path, rows: int) -> None:
    """Chunked as they would be beside 768-wide float16 activations, which a filter never reads."""
    random, step = np.random.default_rng(0), 1 << 20
    position = (np.arange(step) % CONTEXT).astype(np.int32)
    columns = {
        "token": random.integers(50_257, size=step, dtype=np.int32),
        "position": position,
        "special": random.random(step) < 0.002,
        "resid_norm": random.lognormal(4.5, 0.2, step).astype("f4")
        * np.where(position, 1, 22).astype("f4"),
    }
    writer = actfeed.Writer(path, chunk_rows=64, shard_rows=131_072)
    for start in range(0, rows, step):
        columns["doc"] = np.arange(start, start + step) // (8 * CONTEXT)
        writer.append({name: values[: rows - start] for name, values in columns.items()})
    writer.close()


def run(rows: int = 100_000_000) -> list[Result]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "columns.zarr")
        write_columns(path, rows)
        store = open_store(path)
        for label, where in (("two columns", PLAIN), ("median and hash", EVERYTHING)):
            started = time.perf_counter()
            count = evaluate_where(store, where, rows).count
            seconds = time.perf_counter() - started
            detail = f"{where}: {count:,} of {rows:,} rows"
            results.append(at_most(f"filter, {label} (s)", seconds, SECONDS, detail))
        tracemalloc.start()  # It slows every allocation, so this pass is not timed.
        evaluate_where(store, EVERYTHING, rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    reserved = round(where_bytes(rows) / 2**20, 1)
    detail = "against what the daemon reserves for it"
    return [*results, at_most("filter, peak memory (MiB)", peak / 2**20, reserved, detail)]


if __name__ == "__main__":
    show(run())
