"""The memory that the kernel charges to a daemon, against its budget."""

import sys
from pathlib import Path

import pytest

import actfeed
from tests.daemons import DaemonProcess
from tests.support import ids_of, write_store

BUDGET = 96 << 20
ALLOWANCE = 40 << 20  # For threads, gRPC's buffers and the free heap, beyond the idle daemon.


def status(daemon, field):
    lines = Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's high-water mark in /proc")
@pytest.mark.filterwarnings("ignore::actfeed.errors.ActfeedWarning")
@pytest.mark.slow
def test_resident_memory_stays_within_the_budget_however_rows_are_held(tmp_path):
    path = write_store(tmp_path / "s", 1 << 16, 1024)  # 256 MiB
    ways = [
        {"shuffle": actfeed.Window(rows=8192)},
        {"shuffle": actfeed.Window(rows=1 << 15)},
        {"where": "hash(row_id) < 0.2", "transport": "grpc"},
        {"shuffle": False},
    ]
    with DaemonProcess(f"s={path}", "--memory", BUDGET) as daemon:
        idle = status(daemon, "VmRSS")
        for options in ways:
            common = {"server": daemon.address, "arrays": ["x", "row_id"], "batch_size": 256}
            with actfeed.Feed("s", **common, **options) as feed:
                ids_of([batch for step, batch in enumerate(feed.iter_steps(150)) if step % 50 == 0])
        assert 0.7 * BUDGET < status(daemon, "VmHWM") - idle < BUDGET + ALLOWANCE
