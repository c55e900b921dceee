"""The tcp transport against a bare TCP stream, for a store that the daemon holds in memory.

Both run on loopback, and then over a link with a 20 ms round trip, which needs root. The bare
stream sends 1 GiB of memory in stored order, or else one buffer that stays in the processor's
cache. Each is taken at the best of several sizes of call.
"""

import argparse
import functools
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

import actfeed
from benchmarks.bare_tcp import STORE_BYTES, bare_rate, bare_server
from benchmarks.harness import GIB, Samples, bench_store, in_turns, rate, spelled_ids
from benchmarks.long_link import Link, NoLinkError, long_link
from benchmarks.report import Result, at_least, show
from tests.daemons import DaemonProcess

SHAPES = {768: 1_000_000, 4096: 200_000}  # The rows at each width.
_LOOPBACK = Link([], [], "127.0.0.1")
_ROUND_TRIP_SECONDS = 0.02
_CALL_BYTES = (256 << 10, 1 << 20, 4 << 20)
_BASELINES = {"memory": "a bare TCP stream", "cache": "one from the processor's cache"}
_TARGET = 0.75


def _measure(address: str, bare_port: int, seconds: float, rounds: int) -> dict[str, list[float]]:
    """Runs at the client's end of the link."""
    host, _, port = address.rpartition(":")
    bare = {
        f"{source} {call}": functools.partial(bare_rate, host, bare_port, size, call, seconds / 2)
        for call in _CALL_BYTES
        for source, size in (("memory", STORE_BYTES), ("cache", call))
    }

    def round_trip() -> float:
        with socket.socket() as connection:
            started = time.perf_counter()
            connection.connect((host, int(port)))
            return 1e3 * (time.perf_counter() - started)

    with actfeed.Feed("s", server=address, transport="tcp") as feed:
        served = np.concatenate([spelled_ids(batch) for batch in feed])  # Loads the store, too.
        assert np.array_equal(np.sort(served), np.arange(feed.num_rows))
        steps = feed.iter_steps()

        def tcp() -> float:
            rate(steps, seconds / 2)  # What it had prefetched does not count.
            measured = rate(steps, seconds)
            time.sleep(seconds / 2)  # Nor may its prefetching slow the bare stream down.
            return measured

        taken = in_turns({"tcp": tcp, "round trip": round_trip, **bare}, rounds)
    return {name: samples.values for name, samples in taken.items()}


def _over(link: Link, name: str, rows: int | None, seconds: float, rounds: int) -> Iterator[Result]:
    for width, own_rows in SHAPES.items():
        arguments = [f"s={bench_store(rows or own_rows, width)}", "--memory", 8 * GIB, "--insecure"]
        with (
            DaemonProcess(*arguments, listen=f"{link.far_host}:0", prefix=link.far) as daemon,
            bare_server(link.far_host, link.far) as bare_port,
        ):
            job = json.dumps([daemon.address, bare_port, seconds, rounds])
            command = [*link.near, sys.executable, "-m", "benchmarks.network", "--measure", job]
            taken = json.loads(subprocess.check_output(command))
        tcp, round_trip = Samples(taken["tcp"]), Samples(taken["round trip"]).median
        for source, baseline in _BASELINES.items():
            tried = (Samples(taken[f"{source} {call}"]) for call in _CALL_BYTES)
            bare = max(tried, key=lambda samples: samples.median)
            detail = f"{tcp} / {bare} GB/s; round trip {round_trip:.2g} ms"
            ratio = tcp.median / bare.median
            yield at_least(f"d={width}, {name}: tcp / {baseline}", ratio, _TARGET, detail)


def run(rows: int | None = None, seconds: float = 1.5, rounds: int = 5) -> list[Result]:
    results = list(_over(_LOOPBACK, "loopback", rows, seconds, rounds))
    try:
        with long_link(_ROUND_TRIP_SECONDS) as link:
            results += _over(link, "20 ms", rows, seconds, rounds)
    except NoLinkError as error:
        print(f"The link with a 20 ms round trip was NOT measured: {error}.", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="in each store, in place of about 1.5 GB of them")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if job := options.pop("measure"):
        print(json.dumps(_measure(*job)))
    else:
        show(run(**options))
