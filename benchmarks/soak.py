"""Many clients stream from one capped daemon while they stall, freeze, die and reconnect.

Every row is checked against its id, and the ids against the order in a client's first batch and
every 64th. The daemon must stay within `--memory` + 200 MB, and afterwards be back at the threads
and descriptors that it started with, and at its memory after a first, short round. Linux only.
"""

import argparse
import contextlib
import dataclasses
import faulthandler
import itertools
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

import actfeed
from actfeed_cli.scrape import scrape
from actfeed_proto.errors import ActfeedWarning
from actfeed_storage.base.sizes import format_size, parse_size
from actfeed_storage.order.shuffle import Shuffle
from benchmarks.report import Result, at_least, at_most, show
from tests.daemons import DaemonProcess
from tests.support import rows_for, write_store

WIDTH = 256
_PIECE_ROWS = 1 << 16
_OVERHEAD = 200_000_000
_GROWTH = 8 << 20  # A longer round has a higher peak, which leaves more pages partly used.
_STACK_BYTES = 256 << 10
_LONE_CLIENTS, _RUN_RANKS = 32, 32
_ORDER_CHECK_STEPS = 64  # Each check is a call, and a loaded daemon accepts only tens a second.
_FAULTS = ("stall", "freeze", "kill", "reopen")
_PAUSES = (1, 1, 5, 15, 75)  # The last two outlast an idle feed's lease, and gRPC's keepalive.
_SETTLE_SECONDS = 120  # gRPC ends a spare thread only after it has been idle for 20 s.
_RELEASE_SECONDS = 5  # An idle daemon has given its free memory back by then.
_READ_AHEAD_SECONDS = 3  # Closing a feed sooner would leave more chunks that were never read.
_context = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Plan:
    clients: int = 256
    minutes: float = 10
    memory: int = 512 << 20
    seed: int = 0
    cgroup: Path | None = None


class Board:
    """One entry for each client, without locks, which a killed client would keep."""

    def __init__(self, clients: int) -> None:
        self.steps = _context.RawArray("q", clients)
        self.stall_until = _context.RawArray("d", clients)
        self.leave = _context.RawArray("b", clients)


def _shuffle(index: int) -> Shuffle:
    if index % 17 == 0:  # Few, because each reads a chunk for nearly every row.
        return "global"
    return index % 5 != 1 and actfeed.Window(rows=1 << (12 + index % 7 // 2))


def client(index: int, address: str, board: Board) -> None:
    """Carries on from its last step. A wrong row or any error ends it with status 1."""
    faulthandler.enable(sys.__stderr__)
    os.nice(10)  # Real trainers have cores of their own, and do not crowd out their daemon.
    warnings.simplefilter("ignore", ActfeedWarning)  # Some windows are meant not to fit.
    # The first clients each have a run of their own, and the rest are the ranks of larger ones.
    ranks = 1 if index < _LONE_CLIENTS else _RUN_RANKS
    run, rank = divmod(index, ranks)
    with actfeed.Feed(
        "acts",
        server=address,
        arrays=["x", "token", "row_id"],
        batch_size=(256, 512, 1000)[run % 3],
        seed=index // max(4, ranks),
        shuffle=_shuffle(run),
        rank=rank,
        world_size=ranks,
        transport=("shm", "tcp", "grpc")[index % 3],
        name=f"soak-{index - rank}",
        timeout=120,  # By default a feed soon gives up on a daemon that has never answered it.
    ) as feed:
        feed.seek(board.steps[index])
        for count, batch in enumerate(feed.iter_steps()):
            ids = batch["row_id"].numpy()
            if count % _ORDER_CHECK_STEPS == 0:
                ids = feed.row_ids(feed.step - 1).numpy()
                ids = ids[rank * len(ids) // ranks : (rank + 1) * len(ids) // ranks]
            expected = {"row_id": ids, "token": ids % 997, "x": rows_for(ids, WIDTH)}
            for name, values in expected.items():
                if not np.array_equal(batch[name].numpy(), values):
                    raise SystemExit(f"client {index}: wrong {name} at step {feed.step - 1}")
            board.steps[index] = feed.step
            if board.leave[index]:
                return
            time.sleep(max(0, board.stall_until[index] - time.monotonic()))


class Crowd:
    """The client processes, and what is done to them."""

    def __init__(self, plan: Plan, address: str) -> None:
        self.board = Board(plan.clients)
        self.faults = Counter[str]()
        self.failures = Counter[str]()
        self._plan = plan
        self._address = address
        self._thaw_at: dict[int, float] = {}
        self._processes = [self._start(index) for index in range(plan.clients)]

    def torment(self) -> None:
        """Each client suffers a fault about every two minutes, or twice in a shorter soak."""
        plan, rng, seconds = self._plan, random.Random(self._plan.seed), 60 * self._plan.minutes
        end = time.monotonic() + seconds
        for fault in itertools.cycle(_FAULTS):
            time.sleep(min(120, seconds / 2) / plan.clients)
            if (now := time.monotonic()) > end:
                return
            self._tend(now)
            index = rng.randrange(plan.clients)
            process, until = self._processes[index], now + min(rng.choice(_PAUSES), seconds / 3)
            self.faults[fault] += 1
            if fault == "stall":
                self.board.stall_until[index] = until
            elif fault == "freeze":
                _signal(process, signal.SIGSTOP)
                self._thaw_at[index] = until
            elif fault == "kill":
                process.kill()
            else:
                self.board.leave[index] = True

    def dismiss(self) -> None:
        """Each client must get one more batch, which shows that none was left hanging."""
        self._tend(float("inf"))
        self.board.leave[:] = [True] * self._plan.clients
        deadline = time.monotonic() + 2 * max(_PAUSES)
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            self._judge(process)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def _tend(self, now: float) -> None:
        for index, process in enumerate(self._processes):
            if index in self._thaw_at and self._thaw_at[index] <= now:
                del self._thaw_at[index]
                _signal(process, signal.SIGCONT)
            if process.exitcode is not None:
                self._judge(process)
                self._processes[index] = self._start(index)

    def _judge(self, process: BaseProcess) -> None:
        if (status := process.exitcode) is None:
            self.failures["hung"] += 1
        elif status > 0:
            self.failures[f"ended with status {status}"] += 1
        elif status not in (0, -signal.SIGKILL):
            self.failures[f"ended by {signal.Signals(-status).name}"] += 1

    def _start(self, index: int) -> BaseProcess:
        self.board.leave[index] = False
        process = _context.Process(target=client, args=(index, self._address, self.board))
        process.start()
        return process


def _signal(process: BaseProcess, number: int) -> None:
    if process.pid and process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


@dataclass(frozen=True)
class Level:
    """What the daemon holds at one moment."""

    threads: Counter[str]
    descriptors: Counter[str]
    memory: int
    """Resident, but for code and cached chunks. Those stay on purpose, within the budget."""
    held: int

    @classmethod
    def of(cls, daemon: DaemonProcess) -> "Level":
        pid, metrics = daemon.process.pid, scrape(daemon.metrics_address)
        time.sleep(0.2)  # The scrape's own thread and socket end just after its answer.
        used = metrics.by("actfeed_memory_used_bytes", "use")
        pools = metrics.by("actfeed_threads", "pool")
        threads = Counter({pool: int(n) for (pool,), n in pools.items() if pool != "other"})
        names = Counter[str]()
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                names[(task / "comm").read_text().strip()] += 1
        threads["event_engine"] = names["event_engine"]  # gRPC's own pool.
        threads["other"] = names.total() - threads.total()
        descriptors = Counter[str]()
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                target = os.readlink(link)
                descriptors["store file" if ".zarr/" in target else target.partition(":")[0]] += 1
        resident = _status(pid, "RssAnon") + _status(pid, "RssShmem")
        cached = int(used.pop(("cached",)))
        return cls(threads, descriptors, resident - cached, int(sum(used.values())))

    def against(self, start: "Level") -> list[Result]:
        def left(name: str, now: Counter[str], then: Counter[str]) -> Result:
            extra = now.total() - then.total()
            kinds = "".join(f", {kind} +{count}" for kind, count in (now - then).items())
            return at_most(f"{name} left over", extra, 0, f"{then.total()} at the start{kinds}")

        grown, sizes = self.memory - start.memory, map(format_size, (start.memory, self.memory))
        detail = "{} after the first round and {} now, without cached chunks".format(*sizes)
        return [
            left("threads", self.threads, start.threads),
            left("descriptors", self.descriptors, start.descriptors),
            at_most("bytes of the budget still held", self.held, 0, "reserved and staged"),
            at_most("growth of memory, MiB", grown / 2**20, _GROWTH / 2**20, detail),
        ]


def _status(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


@contextlib.contextmanager
def _capped_daemon(store: Path, plan: Plan) -> Iterator[tuple[DaemonProcess, str]]:
    """A daemon that the kernel holds to a limit, and a description of that limit."""
    arguments, cap = (store, "--memory", plan.memory), plan.memory + _OVERHEAD
    logged = ("sh", "-c", 'exec "$@" 2> "$0"', str(store.with_name("log")))
    with contextlib.ExitStack() as stack:
        if plan.cgroup:
            (group := plan.cgroup / f"actfeed-soak-{os.getpid()}").mkdir()
            stack.callback(group.rmdir)
            name = "memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes"
            (group / name).write_text(str(cap))
            join = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs"))
            daemon = stack.enter_context(DaemonProcess(*arguments, prefix=logged + join))
            yield daemon, f"a cgroup of {format_size(cap)}"
        else:
            # This limit counts private memory that is mapped, touched or not: every thread's whole
            # stack, and a budget's worth of addresses for the cache of each of the two arrays.
            small = ("sh", "-c", f'ulimit -s {_STACK_BYTES >> 10} && exec "$@"', "sh")
            daemon = stack.enter_context(DaemonProcess(*arguments, prefix=logged + small))
            pid = daemon.process.pid
            untouched = _status(pid, "VmData") - _status(pid, "RssAnon")
            cap += untouched + 2 * plan.memory + 8 * plan.clients * _STACK_BYTES
            resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
            yield daemon, f"RLIMIT_DATA of {format_size(cap)}"


def _refill_cache(daemon: DaemonProcess) -> None:
    """A killed client leaves chunks that count as cached and were never read. Those take no
    memory, so they would hide a leak of their size. One whole epoch replaces them.
    """
    window = actfeed.Window(rows=4096)
    with actfeed.Feed("acts", server=daemon.address, arrays="x", shuffle=window) as feed:
        for _ in feed:
            pass
        time.sleep(_READ_AHEAD_SECONDS)


def _idle_memory(daemon: DaemonProcess) -> int:
    _refill_cache(daemon)
    time.sleep(_RELEASE_SECONDS)
    return Level.of(daemon).memory


def _round(plan: Plan, daemon: DaemonProcess) -> Crowd:
    with contextlib.closing(Crowd(plan, daemon.address)) as crowd:
        crowd.torment()
        crowd.dismiss()
    return crowd


def _settled(daemon: DaemonProcess, start: Level) -> list[Result]:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        results = Level.of(daemon).against(start)
        if all(result.met for result in results) or time.monotonic() > deadline:
            return results


def run(plan: Plan) -> list[Result]:
    # Clients fork from a process that has imported torch once, and has never used gRPC.
    _context.set_forkserver_preload(["actfeed._torch.feed", "tests.daemons", "tests.support"])
    pieces = -(-4 * plan.memory // (4 * WIDTH * _PIECE_ROWS))  # Four times the budget.
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "acts.zarr")
        for mode in "x" + "a" * (pieces - 1):
            write_store(store, _PIECE_ROWS, WIDTH, mode=mode, chunk_rows=64, shard_rows=1 << 16)
        with _capped_daemon(store, plan) as (daemon, cap):
            start, fresh = Level.of(daemon), _idle_memory(daemon)
            # A first crowd leaves pages that are mostly free, which Python's and glibc's allocators
            # cannot give back. Later crowds use them again, so only growth from then on is a leak.
            first = _round(dataclasses.replace(plan, minutes=plan.minutes / 10), daemon)
            start = dataclasses.replace(start, memory=_idle_memory(daemon))
            crowd = _round(plan, daemon)
            log = store.with_name("log").read_text().splitlines()
            errors = [line for line in log if not re.search('"level": "(info|warning)"', line)]
            steps = list(crowd.board.steps)
            failures = first.failures + crowd.failures
            failed, events = failures.total(), failures + crowd.faults
            faults = ", ".join(f"{count} {event}" for event, count in events.items())
            results = [
                at_most("clients with a wrong row, an error or a hang", failed, 0, faults),
                at_most("errors in the daemon's log", len(errors), 0, "".join(errors[:1])),
                at_least("batches of the slowest client", min(steps), 1, f"{sum(steps):,} in all"),
            ]
            if (status := daemon.process.poll()) is not None:
                return [*results, at_most("daemons that died", 1, 0, f"status {status}; {cap}")]
            peak = _status(daemon.process.pid, "VmHWM")
            over, detail = (peak - plan.memory) / 1e6, f"peak {format_size(peak)}, under {cap}"
            results.append(at_most("resident over --memory, MB", over, _OVERHEAD / 1e6, detail))
            kept, detail = (start.memory - fresh) / 2**20, f"{format_size(fresh)} before it"
            results.append(Result("memory kept after the first round, MiB", kept, "", None, detail))
            _refill_cache(daemon)
            return results + _settled(daemon, start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=Plan.clients)
    parser.add_argument("--minutes", type=float, default=Plan.minutes)
    parser.add_argument("--memory", type=parse_size, default=Plan.memory, help="the daemon's")
    parser.add_argument("--seed", type=int, default=Plan.seed)
    parser.add_argument(
        "--cgroup",
        type=Path,
        help="a memory cgroup that is delegated to you, in which to cap the daemon (default: cap "
        "it with an rlimit, which is looser)",
    )
    outcome = run(Plan(**vars(parser.parse_args())))
    show(outcome)
    raise SystemExit(any(result.met is not None and not result.met for result in outcome))
