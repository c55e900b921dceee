"""What a commit and an open cost after many commits, against what they cost after few."""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import actfeed
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.read.opening import open_store
from benchmarks.harness import DATA, in_turns
from benchmarks.report import Result, at_most, show
from tests.daemons import DaemonProcess
from tests.server.calls import Caller

ROW = np.ones((1, 64), np.float16)
TARGET = 1.5
# Commits move to a page 64 at a time, so each sample of commits includes one such move.
_COMMITS_IN_A_SAMPLE = 64
_OPENS_IN_A_SAMPLE = 10
_ROUNDS = 5
_REAL_COMMITS = 1200


def commit(writer: actfeed.Writer) -> None:
    writer.append(ROW)
    writer.commit()


def build(path: Path, commits: int) -> Path:
    """A store with a commit for each row, and shards so small that copying one hides nothing.

    Making 100,000 commits takes too long. So all but the last `_REAL_COMMITS` are written into
    the manifest by hand, and the writer moves them to pages as it does for any long list.
    """
    listed = max(1, commits - _REAL_COMMITS)
    with actfeed.Writer(path, chunk_rows=16, shard_rows=64) as writer:
        writer.append(ROW.repeat(listed, axis=0))
    document = json.loads((path / "zarr.json").read_text())
    earlier = [[rows, 0, f"{rows:032x}"] for rows in range(1, listed)]
    document["attributes"]["actfeed"]["commits"][:0] = earlier
    (path / "zarr.json").write_text(json.dumps(document))
    with actfeed.Writer(path, "a") as writer:
        while writer.num_rows < commits:
            commit(writer)
    return path


def compare(name: str, works: dict[int, Callable[[], object]], calls: int) -> list[Result]:
    def milliseconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - started) / calls * 1e3

    measures = {f"{count:,}": functools.partial(milliseconds, w) for count, w in works.items()}
    (few, base), *others = in_turns(measures, _ROUNDS).items()
    return [
        at_most(
            f"{name} after {many} commits over after {few}",
            samples.median / base.median,
            TARGET,
            f"{samples} ms against {base} ms",
        )
        for many, samples in others
    ]


def run(counts: Sequence[int] = (100, 5_000, 100_000)) -> list[Result]:
    DATA.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=DATA)))
        paths = {count: build(folder / f"{count}.zarr", count) for count in counts}
        daemon = stack.enter_context(DaemonProcess(*(f"s{n}={path}" for n, path in paths.items())))
        caller = stack.enter_context(Caller(daemon.address))

        def describe(count: int) -> None:
            caller.ask("DescribeStore", pb.DescribeStoreRequest(store=f"s{count}", commit_at=0))

        def start_feed(count: int) -> None:
            # The same rows of each store, so the feed is also pinned to an early commit.
            options = {"server": daemon.address, "store_rows": counts[0], "batch_size": 10}
            with actfeed.Feed(f"s{count}", normalize="standardize", **options) as feed:
                next(iter(feed))

        opens = {
            "open_store": lambda count: open_store(paths[count]),
            "DescribeStore": describe,
            "a feed's first batch": start_feed,
        }
        results = []
        for name, work in opens.items():
            works = {count: functools.partial(work, count) for count in counts}
            results += compare(name, works, _OPENS_IN_A_SAMPLE)
        writers = {n: stack.enter_context(actfeed.Writer(path, "a")) for n, path in paths.items()}
        works = {count: functools.partial(commit, writer) for count, writer in writers.items()}
        return results + compare("a commit", works, _COMMITS_IN_A_SAMPLE)


if __name__ == "__main__":
    show(run())
