"""Four ranks stream from two replicas, which are killed, stopped and drained at seeded times.

Each rank's stream must equal, byte for byte, that of a run with no faults.
"""

import argparse
import contextlib
import hashlib
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import actfeed
from benchmarks.report import Result, show
from tests.daemons import DaemonProcess
from tests.support import write_store

FAULTS = ("kill", "stop", "drain", "kill both")

_TRANSPORTS = ("shm", "tcp", "grpc", "auto")
_RANKS = len(_TRANSPORTS)
_ROWS = 20_000
_TIMEOUT = 8.0  # A replica that is silent for a quarter of this is left for the other.


@dataclass(frozen=True)
class Outcome:
    faults: list[str]
    steps: int
    recoveries: int
    identical: bool


def _feed(rank: int, servers: list[str]) -> actfeed.Feed:
    return actfeed.Feed(
        "acts",
        server=servers,
        arrays=["x", "token", "row_id"],
        subset=np.arange(_ROWS) % 11 > 0,
        shuffle=actfeed.Window(rows=4000),
        batch_size=250,
        rank=rank,
        world_size=_RANKS,
        transport=_TRANSPORTS[rank],
        timeout=_TIMEOUT,
    )


def _rank(rank: int, servers: list[str], pipe: Connection) -> None:
    """Streams until told to stop, then streams the same steps again with no faults about."""
    recoveries: list[logging.LogRecord] = []
    logging.getLogger("actfeed").addFilter(recoveries.append)
    digests = [hashlib.sha256(), hashlib.sha256()]
    with _feed(rank, servers) as feed:
        pipe.send("ready")
        for batch in feed.iter_steps():
            for tensor in batch.values():
                digests[0].update(tensor.numpy())
            if pipe.poll(0.01):
                break
    with _feed(rank, servers[:1]) as unbroken:
        for batch in unbroken.iter_steps(feed.step):
            for tensor in batch.values():
                digests[1].update(tensor.numpy())
    pipe.send((feed.step, len(recoveries), digests[0].digest() == digests[1].digest()))


def _inflict(fault: str, daemons: list[DaemonProcess], rng: random.Random) -> None:
    victims = daemons if fault == "kill both" else [rng.choice(daemons)]
    if fault == "stop":
        victims[0].process.send_signal(signal.SIGSTOP)
        time.sleep(rng.uniform(0.5, 1.5) * _TIMEOUT / 4)
        victims[0].process.send_signal(signal.SIGCONT)
        return
    for victim in victims:
        if fault == "drain":
            victim.process.terminate()
            victim.process.wait()
        victim.kill()
    for victim in victims:
        victim.start()


def run_chaos(folder: Path, faults: int, seed: int) -> Outcome:
    rng = random.Random(seed)
    plan = [FAULTS[index % len(FAULTS)] for index in range(faults)]
    rng.shuffle(plan)
    store = write_store(folder / "acts.zarr", _ROWS, 64)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["actfeed._torch.feed"])
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(DaemonProcess(store, "--memory", "8MiB")) for _ in range(2)]
        pipes = []
        for rank in range(_RANKS):
            ours, theirs = context.Pipe()
            arguments = (rank, [daemon.address for daemon in daemons], theirs)
            process = context.Process(target=_rank, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        for fault in plan:
            time.sleep(rng.uniform(0.1, 0.6))
            _inflict(fault, daemons, rng)
        time.sleep(0.5)
        for pipe in pipes:
            pipe.send("stop")
        steps, recoveries, same = zip(*(pipe.recv() for pipe in pipes), strict=True)
    return Outcome(plan, sum(steps), sum(recoveries), all(same))


def run(faults: int = 100, seed: int = 0) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_chaos(Path(folder), faults, seed)
    detail = f"{faults} faults, {outcome.recoveries} recoveries, {outcome.steps:,} batches"
    same = outcome.identical
    return [Result("streams identical to an unbroken run", same, "1", same, detail)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    results = run(**vars(parser.parse_args()))
    show(results)
    raise SystemExit(not results[0].met)
