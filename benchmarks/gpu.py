"""Delivery to a GPU from the daemon's memory, against a `copy_` from pinned memory.

With `--check` it only makes sure that there is a CUDA device.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

import actfeed
from benchmarks.harness import BATCH, GIB, bench_store, in_turns, spelled_ids
from benchmarks.report import Result, show
from tests.daemons import DaemonProcess

WIDTHS = (768, 4096)
_STORE_BYTES, _MEMORY = GIB, 16 * GIB  # Enough that each open feed gets a full-sized ring.
_SECONDS, _ROUNDS = 1.5, 5


def require_cuda() -> None:
    if torch.cuda.is_available():
        return
    if torch.version.cuda:
        cause = (
            f"torch {torch.__version__} finds no GPU with a driver for CUDA {torch.version.cuda}"
        )
    else:
        cause = f"torch {torch.__version__} was built without CUDA"
    sys.exit(
        f"No CUDA device, so nothing was run: {cause}. Use a machine with a GPU, and a build of "
        'that version of torch that suits its driver; see "On a GPU" in docs/development.md.'
    )


def _rate(batches: Iterator[torch.Tensor], seconds: float) -> float:
    """GB/s of batches that have arrived, counted as the float16 that crossed the bus."""
    started, values = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        values += next(batches).numel()
    return 2 * values / (time.perf_counter() - started) / 1e9


def _pinned_copies(width: int) -> Iterator[torch.Tensor]:
    """The baseline does no gather. It waits for each copy, as a feed does."""
    hosts = [torch.ones(BATCH, width, dtype=torch.float16).pin_memory() for _ in range(8)]
    there = hosts[0].to("cuda")
    return (there.copy_(host) for host in itertools.cycle(hosts))


def _measure(batches: Iterator[torch.Tensor]) -> Callable[[], float]:
    def measure() -> float:
        _rate(batches, _SECONDS / 5)  # What was prefetched does not count.
        return _rate(batches, _SECONDS)

    return measure


def _results(width: int) -> list[Result]:
    rows = _STORE_BYTES // (2 * width)
    store = bench_store(rows, width)
    with (
        DaemonProcess(f"s={store}", "--memory", _MEMORY) as daemon,
        contextlib.ExitStack() as stack,
    ):

        def opened(**options: Any) -> actfeed.Feed:
            return stack.enter_context(actfeed.Feed("s", server=daemon.address, **options))

        feeds = {
            "shared memory": opened(device="cuda", transport="shm"),
            "normalised to float32": opened(
                device="cuda", transport="shm", dtype="float32", normalize="mean_norm_sqrt_d"
            ),
            "TCP": opened(device="cuda", transport="tcp"),
            "gRPC": opened(device="cuda", transport="grpc"),
        }
        with mock.patch("actfeed._torch.opening.CudaPinner", return_value=lambda memory: None):
            feeds["nothing registered"] = opened(device="cuda", transport="shm")
        # Load the store, and check what comes.
        served = np.concatenate([spelled_ids(x[:, :4].cpu()) for x in feeds["shared memory"]])
        assert np.array_equal(np.sort(served), np.arange(rows))
        measures = {name: _measure(feed.iter_steps()) for name, feed in feeds.items()}
        rates = in_turns({**measures, "copy_": _measure(_pinned_copies(width))}, _ROUNDS)
    base = rates.pop("copy_")
    return [
        Result(
            f"d={width}, {name} / pinned copy_",
            own.median / base.median,
            "",
            None,
            f"{own} / {base} GB/s",
        )
        for name, own in rates.items()
    ]


if __name__ == "__main__":
    require_cuda()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if sys.argv[1:] != ["--check"]:
        show([result for width in WIDTHS for result in _results(width)])
