"""Quantised stores against float16 ones: their size, their loss, and how fast they are served."""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from unittest import mock

import numpy as np

import actfeed
from actfeed_storage.read.opening import open_store
from benchmarks.cold import STORE_BYTES, cold_daemon, epoch
from benchmarks.harness import DATA, GIB, Samples, bench_store, in_turns, rate
from benchmarks.long_link import NoLinkError, long_link
from benchmarks.report import Result, at_least, at_most, show
from benchmarks.resident import ROWS, WIDTH, steady_rate
from benchmarks.shuffle_quality import documents
from tests.daemons import DaemonProcess
from tests.slow_s3 import SlowS3

_SIZES = {8: 0.55, 6: 0.43, 4: 0.30}
_LOSSES = {8: 1e-4, 6: 1e-3, 4: 2e-2}
_HOOKS = {
    "distilbert/distilgpt2": ("transformer.h.2", "float16"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("model.layers.14", "bfloat16"),
}
_REAL_ROWS = 16_384
_SLOW_ROWS = 400_000
_SLOW_BYTES_PER_SECOND = 125e6  # A gigabit.


def _stores(rows: int) -> dict[str, Path]:
    return {"16": bench_store(rows, WIDTH), "8": bench_store(rows, WIDTH, bits=8)}


def _compared(name: str, rates: Mapping[str, Samples], target: float) -> Result:
    detail = f"{rates['8']} / {rates['16']} GB/s of float16 rows"
    ratio = rates["8"].median / rates["16"].median
    return at_least(f"8 bits / 16, {name}", ratio, target, detail)


def size() -> Iterator[Result]:
    def on_disk(bits: int | None) -> int:
        with warnings.catch_warnings(action="ignore", category=actfeed.errors.ActfeedWarning):
            files = (bench_store(_SLOW_ROWS, WIDTH, bits=bits) / "x").rglob("*")
        return sum(file.stat().st_size for file in files if file.is_file())

    for bits, target in _SIZES.items():
        detail = f"all the files of an array of {_SLOW_ROWS:,} x {WIDTH}"
        yield at_most(f"size at {bits} bits / 16", on_disk(bits) / on_disk(None), target, detail)


def loss() -> Iterator[Result]:
    for model, (hook, dtype) in _HOOKS.items():
        path = DATA / f"{Path(model).name}-{_REAL_ROWS}.zarr"
        options = {"documents": documents(), "context": 128, "max_rows": _REAL_ROWS}
        actfeed.harvest(
            model, path, hooks=f"x={hook}", model_dtype="float32", dtype=dtype, **options
        )
        rows, position = (_read(path, name) for name in ("x", "position"))
        exact = rows[position > 0].astype(np.float64)
        for bits, target in _LOSSES.items():
            with tempfile.TemporaryDirectory() as copy, warnings.catch_warnings(action="ignore"):
                with actfeed.Writer(copy, quantize=bits) as writer:
                    writer.append({"x": rows})
                errors = _read(copy, "x")[position > 0].astype(np.float64) - exact
                reported = open_store(copy).manifest.losses["x"].share
            lost = np.square(errors).mean(axis=0).sum() / exact.var(axis=0).sum()
            detail = f"{hook}, {rows.dtype}, without position 0; the writer reports {reported:.2g}"
            yield at_most(f"variance lost at {bits} bits, {Path(model).name}", lost, target, detail)


def _read(path: Path | str, name: str) -> np.ndarray:
    store = open_store(path)
    return store.reader(name).read_rows(0, store.rows)


def resident() -> Iterator[Result]:
    stores = _stores(ROWS)
    with contextlib.ExitStack() as stack:
        daemons = {
            bits: stack.enter_context(DaemonProcess(f"s={path}", "--memory", 8 * GIB))
            for bits, path in stores.items()
        }
        for daemon in daemons.values():  # An epoch brings the store into memory.
            epoch(daemon)
        measures = {bits: steady_rate(daemon.address, stack) for bits, daemon in daemons.items()}
        yield _compared("resident, shared memory", in_turns(measures, 9), 0.95)


def _first_epoch(start: Callable[[], contextlib.AbstractContextManager[DaemonProcess]]) -> float:
    with start() as daemon:
        return epoch(daemon)[0]


def cold() -> Iterator[Result]:
    measures = {
        bits: functools.partial(_first_epoch, functools.partial(cold_daemon, path))
        for bits, path in _stores(STORE_BYTES // (2 * WIDTH)).items()
    }
    yield _compared("cold on this disk", in_turns(measures, 5), 1.2)


def storage() -> Iterator[Result]:
    with SlowS3(DATA, 0.03, _SLOW_BYTES_PER_SECOND) as s3, mock.patch.dict("os.environ", s3.env):
        starts = {
            bits: functools.partial(DaemonProcess, f"s={s3.url(path)}", "--memory", 4 * GIB)
            for bits, path in _stores(_SLOW_ROWS).items()
        }
        measures = {bits: functools.partial(_first_epoch, start) for bits, start in starts.items()}
        yield _compared("from S3 at a gigabit and 30 ms", in_turns(measures, 3), 1.7)


def _over_tcp(address: str) -> dict[str, list[float]]:
    """Runs at the client's end of the link. Only one feed at a time is open to use it."""

    def speed(name: str) -> float:
        with actfeed.Feed(name, server=address, transport="tcp") as feed:
            return rate(feed)

    taken = in_turns({bits: functools.partial(speed, f"s{bits}") for bits in ("16", "8")}, 3)
    return {bits: samples.values for bits, samples in taken.items()}


def link() -> Iterator[Result]:
    stores = [f"s{bits}={path}" for bits, path in _stores(_SLOW_ROWS).items()]
    arguments = *stores, "--memory", 4 * GIB, "--insecure"
    try:
        with (
            long_link(0.001, _SLOW_BYTES_PER_SECOND) as ends,
            DaemonProcess(*arguments, listen=f"{ends.far_host}:0", prefix=ends.far) as daemon,
        ):
            command = [sys.executable, "-m", __spec__.name, "--measure", daemon.address]
            taken = json.loads(subprocess.check_output([*ends.near, *command]))
    except NoLinkError as error:
        print(f"The slow link was NOT measured: {error}.", flush=True)
        return
    yield _compared("over a gigabit link", {bits: Samples(v) for bits, v in taken.items()}, 1.7)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (size, loss, resident, cold, storage, link)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(_over_tcp(options.measure)))
    else:
        show([result for name in options.only for result in parts[name]()])
