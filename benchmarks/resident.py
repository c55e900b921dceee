"""Streaming a store that the daemon holds in memory: 1.5 GB of float16, in batches of 4,096."""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

import actfeed
from benchmarks.bare_grpc import bare_rate, bare_server
from benchmarks.harness import (
    BATCH,
    GIB,
    MEMORY_SLACK,
    bench_store,
    in_turns,
    index_select_batches,
    peak_resident,
    random_rows,
    rate,
    spelled_ids,
    touch,
)
from benchmarks.report import Result, at_least, at_most, show
from tests.daemons import DaemonProcess

ROWS, WIDTH = 1_000_000, 768
_WIDE = 4096
_MEMORY, _SHARED_MEMORY = 8 * GIB, 16 * GIB  # Enough that each open feed gets a full-sized ring.
_SECONDS, _ROUNDS = 1.5, 5
_CLIENTS = 16
_WARMING_ROUNDS = 12  # Their rings are gigabytes, each page of which must be touched once first.


def steady_rate(address: str, stack: contextlib.ExitStack, **options: Any) -> Callable[[], float]:
    """Measures one long-lived feed, as a trainer has. What it prefetched does not count."""
    feed = stack.enter_context(actfeed.Feed("s", server=address, **{"transport": "shm", **options}))
    steps = (getattr(batch, "feats", batch) for batch in feed.iter_steps())
    rate(steps, _SECONDS)

    def measure() -> float:
        rate(steps, _SECONDS / 5)
        return rate(steps, _SECONDS)

    return measure


def _client(address: str, seed: int, pipe: Connection) -> None:
    """Counts the bytes that it receives between two moments of the shared clock."""
    with actfeed.Feed("s", server=address, seed=seed, transport="shm") as feed:
        while span := pipe.recv():
            total = 0
            for batch in feed.iter_steps():
                size, now = touch(batch), time.monotonic()
                if now > span[1]:
                    break
                total += size * (now > span[0])
            pipe.send(total)


@contextlib.contextmanager
def _clients(address: str) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["actfeed._torch.feed"])
    pipes = []
    for seed in range(_CLIENTS):
        ours, theirs = context.Pipe()
        context.Process(target=_client, args=(address, seed, theirs), daemon=True).start()
        pipes.append(ours)
    yield pipes
    for pipe in pipes:
        pipe.send(None)


def _total_rate(pipes: list[Connection]) -> float:
    start = time.monotonic() + 1
    for pipe in pipes:
        pipe.send((start, start + _SECONDS))
    return sum(pipe.recv() for pipe in pipes) / _SECONDS / 1e9


def _paced(address: str) -> tuple[float, float]:
    """With 10 ms steps: the share of time spent waiting, and the trainer's CPU ms for a batch."""
    with actfeed.Feed("s", server=address, transport="shm") as feed:
        steps = feed.iter_steps()
        rate(steps, 0.5)
        count, waited, cpu, started = 600, 0.0, 0.0, time.perf_counter()
        for _ in range(count):
            asked, cpu_before = time.perf_counter(), time.thread_time()
            batch = next(steps)
            waited += time.perf_counter() - asked
            cpu += time.thread_time() - cpu_before
            touch(batch)
            time.sleep(0.01)
            cpu_before = time.thread_time()
            del batch
            cpu += time.thread_time() - cpu_before
        return waited / (time.perf_counter() - started), cpu / count * 1e3


def _process_cpu(address: str) -> float:
    """CPU ms for a batch over all of the trainer's threads, gRPC's included."""
    with actfeed.Feed("s", server=address, transport="shm") as feed:
        rate(feed.iter_steps(), 0.5)
        started = time.process_time()
        for _ in feed.iter_steps(2000):
            pass
        return (time.process_time() - started) / 2000 * 1e3


def _load(address: str, rows: int) -> None:
    """Make the store resident, and check what comes."""
    with actfeed.Feed("s", server=address) as feed:
        served = np.concatenate([spelled_ids(batch) for batch in feed])
    assert np.array_equal(np.sort(served), np.arange(rows))


def _against_ram(width: int) -> Result:
    rows = ROWS * WIDTH // width
    data = torch.from_numpy(np.concatenate([piece.copy() for piece in random_rows(rows, width)]))
    daemon = DaemonProcess(f"s={bench_store(rows, width)}", "--memory", _MEMORY)
    with daemon, contextlib.ExitStack() as feeds:
        _load(daemon.address, rows)
        baselines = {
            "1 thread": lambda: rate(index_select_batches(data, 1), _SECONDS / 2),
            "2 threads": lambda: rate(index_select_batches(data, 2), _SECONDS),
        }
        rates = in_turns({**baselines, "shm": steady_rate(daemon.address, feeds)}, _ROUNDS)
    best = max((rates[name] for name in baselines), key=lambda samples: samples.median)
    ratio, detail = rates["shm"].median / best.median, f"{rates['shm']} / {best} GB/s"
    return at_least(f"d={width}: shared memory / index_select", ratio, 1.15, detail)


def run() -> list[Result]:
    against_ram = [_against_ram(WIDTH), _against_ram(_WIDE)]
    store = bench_store(ROWS, WIDTH)
    with DaemonProcess(f"s={store}", "--memory", _MEMORY) as daemon, bare_server() as bare:
        address = daemon.address
        _load(address, ROWS)
        with contextlib.ExitStack() as feeds:
            feed_at = functools.partial(steady_rate, address, feeds)
            rates = in_turns(
                {
                    "shm": feed_at(),
                    "small": feed_at(batch_size=256),
                    "items": feed_at(unit="items", batch_size=BATCH // 128),
                    "bare": lambda: bare_rate(bare, _SECONDS),
                    "tuned": lambda: bare_rate(bare, _SECONDS, tuned=True),
                    "grpc": feed_at(transport="grpc"),
                },
                _ROUNDS,
            )
        waiting, cpu = _paced(address)
        all_threads = _process_cpu(address)
        over = peak_resident(daemon.process.pid) - _MEMORY
    # Each client's ring comes out of the budget, so many clients need a larger one.
    shared = DaemonProcess(f"s={store}", "--memory", _SHARED_MEMORY)
    with shared, _clients(shared.address) as pipes:
        for _ in range(_WARMING_ROUNDS):
            _total_rate(pipes)
        turns = {"one": lambda: _total_rate(pipes[:1]), "all": lambda: _total_rate(pipes)}
        totals = in_turns(turns, _ROUNDS)
    ratios = [
        ("gRPC / a bare grpcio stream", rates["grpc"], rates["bare"], 0.85),
        ("gRPC / that stream with our HTTP/2 settings", rates["grpc"], rates["tuned"], 0.85),
        ("batches of 256 / of 4,096", rates["small"], rates["shm"], 0.4),
        ("items of 128 rows / rows", rates["items"], rates["shm"], 0.8),
        (f"{_CLIENTS} clients / one", totals["all"], totals["one"], 0.9),
    ]
    return [
        *against_ram,
        *(
            at_least(name, a.median / b.median, least, f"{a} / {b} GB/s")
            for name, a, b, least in ratios
        ),
        at_most("% of time waiting, 10 ms steps", 100 * waiting, 2, "600 steps"),
        at_most("trainer's CPU ms a batch", cpu, 0.2, f"{all_threads:.3f} with its other threads"),
        at_most("peak MB over --memory", over / 1e6, MEMORY_SLACK / 1e6, "--memory 8GiB"),
    ]


if __name__ == "__main__":
    show(run())
