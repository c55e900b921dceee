"""How long the daemon holds the GIL for each GB that it serves, which bounds it on many cores.

py-spy samples the daemon, which takes the right to trace it: root, or `kernel.yama.ptrace_scope=0`.
A sample counts even if the holder is waiting for a core, so the figures are upper bounds.
"""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import actfeed
from benchmarks.cold import cold_daemon, cold_store
from benchmarks.harness import GIB, bench_store, rate, touch
from benchmarks.report import Result, at_most, show
from tests.daemons import DaemonProcess

_SAMPLES_A_SECOND = 250
_RESIDENT_BYTES, _RESIDENT_EPOCHS = 1_536_000_000, 12


@contextlib.contextmanager
def _sampling(pid: int, profile: Path) -> Iterator[None]:
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    flags = ["--format", "raw", "--rate", _SAMPLES_A_SECOND, "--pid", pid, "--output", profile]
    with subprocess.Popen([*map(str, spy + flags)], stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            raise SystemExit("py-spy cannot trace the daemon; run this as root")
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()


def _measured(name: str, daemon: DaemonProcess, feed: actfeed.Feed, steps: int) -> Result:
    process = psutil.Process(daemon.process.pid)
    with tempfile.NamedTemporaryFile("r") as profile:
        with _sampling(process.pid, Path(profile.name)):
            started, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
            size = sum(map(touch, feed.iter_steps(steps))) / 1e9
            seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu
        samples = sum(int(line.rpartition(" ")[2]) for line in profile)
    detail = f"{samples} samples, at {size / seconds:.2f} GB/s and {cpu / size:.2f} CPU s a GB"
    return at_most(f"{name}: GIL s a GB", samples / _SAMPLES_A_SECOND / size, 0.04, detail)


def _width_results(width: int) -> Iterator[Result]:
    with cold_daemon(cold_store(width)) as daemon:
        with actfeed.Feed("s", server=daemon.address, arrays="x") as feed:
            cold = _measured(f"d={width}, cold", daemon, feed, len(feed))
        yield cold
    store = bench_store(_RESIDENT_BYTES // (2 * width), width)
    with DaemonProcess(f"s={store}", "--memory", 8 * GIB) as daemon:
        for transport in ("shm", "tcp"):
            with actfeed.Feed("s", server=daemon.address, transport=transport) as feed:
                rate(feed)
                name = f"d={width}, resident, {transport}"
                yield _measured(name, daemon, feed, _RESIDENT_EPOCHS * len(feed))


def run() -> list[Result]:
    return [*_width_results(768), *_width_results(4096)]


if __name__ == "__main__":
    show(run())
