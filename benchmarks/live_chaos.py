"""A harvest under a disk limit, its daemon and its trainers, as real processes that are killed.

Every batch must have the bytes of the same step on a complete harvest.
"""

import argparse
import contextlib
import hashlib
import json
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import actfeed
from actfeed_storage.format.spans import first_overlap
from actfeed_storage.read.opening import open_store
from benchmarks.report import Result, at_least, at_most, show
from tests.daemons import DaemonProcess, eventually
from tests.following import bytes_on_disk

_WIDTH, _CONTEXT, _DOCUMENTS, _BATCH = 64, 64, 4000, 256
_TIMEOUT = 10  # Also how long a killed trainer holds the harvest back.
_SAVE_EVERY = 5
_PROCESSES = multiprocessing.get_context("forkserver")


def _harvest(store: Path, keep: int | None, log: Path) -> None:
    """Each forward pass adds its tokens to `log`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=1000,
        n_positions=_CONTEXT,
        n_embd=_WIDTH,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    model, draw = GPT2LMHeadModel(config), random.Random(0)
    documents = [draw.choices(range(1, 1000), k=draw.randint(2, 100)) for _ in range(_DOCUMENTS)]
    with log.open("a", buffering=1) as passes:
        model.register_forward_pre_hook(
            lambda _, ids, options: print(int(options["attention_mask"].sum()), file=passes),
            with_kwargs=True,
        )
        actfeed.harvest(model, store, hooks="x=transformer.h.1", documents=documents, keep=keep)


def _feed(store: str, server: str, seed: int, span_rows: int | None = None) -> actfeed.Feed:
    options: dict[str, Any] = {"where": "position > 0", "normalize": "standardize"}
    options.update(batch_size=_BATCH, seed=seed, timeout=_TIMEOUT, span_rows=span_rows)
    return actfeed.Feed(store, server=server, follow=True, drop_last=True, **options)


def _digest(batch: torch.Tensor) -> str:
    return hashlib.sha256(batch.numpy()).hexdigest()[:16]


@dataclass(frozen=True)
class _Trainer:
    folder: Path
    server: str
    seed: int
    pause: float

    def run(self, state: Path | None, limit: Any = None) -> None:
        """It goes no further than `limit.value`, so that it cannot end before the last fault."""
        log = (self.folder / f"{self.seed}.log").open("a", buffering=1)
        with log, _feed("live", self.server, self.seed) as feed:
            if state:
                feed.load_state_dict(json.loads(state.read_text()))
            for batch in feed:
                print(feed.step - 1, _digest(batch), file=log)
                if feed.step % _SAVE_EVERY == 0:
                    partial = self.folder / f"{self.seed}.partial"
                    partial.write_text(json.dumps(feed.state_dict()))
                    partial.replace(self.folder / f"{self.seed}-{feed.step:06}.json")
                time.sleep(self.pause)
                while limit and feed.step > limit.value:
                    time.sleep(0.05)

    def states(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self.seed}-*.json"))

    def logged(self) -> list[tuple[int, str]]:
        log = self.folder / f"{self.seed}.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [(int(step), digest) for step, digest in map(str.split, lines)]

    def step(self) -> int:
        return max([0, *(step for step, _ in self.logged()[-1:])])

    def wrong_steps(self, span_rows: int) -> int:
        """Those that were never served count too."""
        with _feed("whole", self.server, self.seed, span_rows) as feed:
            expected = set(enumerate(map(_digest, feed)))
        return len(expected ^ set(self.logged()))


def _started(work: Callable[..., None], *arguments: object) -> BaseProcess:
    process = _PROCESSES.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def _killed(process: BaseProcess) -> None:
    process.kill()
    process.join()


def _kill_all() -> None:
    for process in multiprocessing.active_children():
        _killed(process)


def _manifest(store: Path) -> Any:
    return open_store(store).manifest


class _DiskWatch(threading.Thread):
    def __init__(self, store: Path) -> None:
        super().__init__(daemon=True)
        self.store, self.most, self.done = store, 0, threading.Event()
        self.start()

    def run(self) -> None:
        while not self.done.wait(0.02):
            self.most = max(self.most, bytes_on_disk(self.store))


def _under_kills(folder: Path, daemon: DaemonProcess, keep: int, kills: int) -> list[Result]:
    store, draw, counts = folder / "live", random.Random(0), Counter[str]()
    steps = (open_store(folder / "whole").rows - 2 * _DOCUMENTS) // _BATCH
    trainer, limit = _Trainer(folder, daemon.address, 0, 0.005), _PROCESSES.RawValue("q", 0)
    disk, harvesting = _DiskWatch(store), (_harvest, store, keep, folder / "passes")
    harvest, training = _started(*harvesting), _started(trainer.run, None, limit)

    def has_reached(step: int) -> bool:
        nonlocal harvest
        assert {training.exitcode, harvest.exitcode} <= {None, 0}, "a process failed by itself"
        if harvest.exitcode == 0:  # It has finished, but the trainer may yet go back.
            harvest = _started(*harvesting)
        return trainer.step() >= step

    for kill in range(kills):
        limit.value = (kill + 2) * steps // (kills + 2)
        eventually(lambda: has_reached(kill * steps // (kills + 2)), 120)  # noqa: B023
        time.sleep(draw.uniform(0, 0.3))
        counts[victim := draw.choice(["harvest", "daemon", "trainer"])] += 1
        if victim == "daemon":
            daemon.kill()
            daemon.start()
        elif victim == "harvest":
            _killed(harvest)
            harvest = _started(*harvesting)
        else:
            _killed(training)
            states = trainer.states()
            state = (
                draw.choice(states[-25:] if counts[victim] % 4 == 0 else states[-1:] or [None])
                if states
                else None
            )
            if state and (manifest := _manifest(store)):
                start = json.loads(state.read_text())["follow"]["slot"] * manifest.span_rows
                counts["dropped"] += bool(first_overlap(manifest.dropped, range(start, start + 1)))
            training = _started(trainer.run, state, limit)
    limit.value = sys.maxsize
    eventually(lambda: has_reached(0) and training.exitcode == 0, 120)
    _killed(harvest)
    disk.done.set()
    detail = ", ".join(f"{name} {counts[name]}" for name in ("harvest", "daemon", "trainer"))
    wrong = trainer.wrong_steps(_manifest(store).span_rows)
    return [
        at_most(
            "wrong or missing steps",
            wrong,
            0,
            f"{len(trainer.logged()):,} batches; killed {detail}",
        ),
        at_least("resumes from a dropped span", counts["dropped"], 1, ""),
        at_most("most on disk / keep", disk.most / keep, 1, f"keep is {keep:,} bytes"),
    ]


def _four_jobs(folder: Path, daemon: DaemonProcess, keep: int) -> list[Result]:
    store, passes = folder / "live", folder / "passes"
    trainers = [_Trainer(folder, daemon.address, seed, seed * 0.003) for seed in range(1, 5)]
    jobs = [_started(trainer.run, None) for trainer in trainers]
    disk, harvest = _DiskWatch(store), _started(_harvest, store, keep, passes)
    eventually(lambda: trainers[1].step() > 200, 120)
    _killed(jobs[1])
    for process in (*jobs, harvest):
        process.join(300)
    disk.done.set()
    manifest = _manifest(store)
    wrong = sum(trainers[n].wrong_steps(manifest.span_rows) for n in (0, 2, 3))
    computed = sum(map(int, passes.read_text().split())) / manifest.head.rows
    return [
        at_most("four jobs: wrong or missing steps", wrong, 0, "of the three that were not killed"),
        at_most("four jobs: rows computed / stored", computed, 1.01, "with the trial passes"),
        at_most("four jobs: most on disk / keep", disk.most / keep, 1, ""),
    ]


def run(kills: int) -> list[Result]:
    _PROCESSES.set_forkserver_preload(
        ["transformers.models.gpt2.modeling_gpt2", "actfeed._harvest.api", "actfeed._torch.feed"]
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(_kill_all)  # After a failure, they would go on writing to the folder.
        _started(_harvest, folder / "whole", None, folder / "passes").join()
        keep = bytes_on_disk(folder / "whole") // 10
        with DaemonProcess(f"whole={folder / 'whole'}", f"live={folder / 'live'}") as daemon:
            results = _under_kills(folder, daemon, keep, kills)
            (folder / "live").rename(folder / "first")
            (folder / "passes").unlink()
            return results + _four_jobs(folder, daemon, keep)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    show(found := run(parser.parse_args().kills))
    sys.exit(not all(result.met for result in found))
