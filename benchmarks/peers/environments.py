"""Each peer's own environment, and the worker processes that run in them."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from benchmarks.harness import TreeMemory
from benchmarks.peers.job import Job

ROOT = Path(__file__).parents[2]
_PINS = Path(__file__).parent / "pins"

_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}
# Modules are compiled on their first import, and only then.
_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
# glibc keeps what a peer frees, or each new batch and buffer would be faulted in page by page.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class PeerError(Exception):
    """A peer cannot be measured. The run goes on without it, and says why."""


def _python_312() -> str:
    python = os.environ.get("PYTHON312", "python3.12")
    # A version manager can put a `python3.12` on PATH that does not start.
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        raise PeerError(f"it needs Python 3.12, and {python} does not run; set PYTHON312 to one")
    return python


def interpreter(environment: str | None) -> Path:
    """The Python of an environment, which is built unless it has its pins. None is our own."""
    if environment is None:
        return Path(sys.executable)
    folder, pins = ROOT / ".venv" / "peers" / environment, _PINS / f"{environment}.txt"
    python, stamp = folder / "bin" / "python", folder / "pins.txt"
    if not stamp.exists() or stamp.read_text() != pins.read_text():
        base = _python_312() if environment == "annbatch" else sys.executable
        print(f"Building {folder}", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", python]
        install = [*pip, "install", "--quiet", "--no-compile"]
        # The pins are complete, but for torchvision, which LitData asks for and does not need,
        # and for the libraries of torch, which depend on its build.
        commands = [
            [base, "-m", "venv", "--clear", "--without-pip", folder],
            [*install, "--no-deps", "-r", pins],
            *([*install, pin] for pin in pins.read_text().split() if pin.startswith("torch==")),
        ]
        for command in commands:
            if subprocess.run(command).returncode:
                raise PeerError(f"{pins} could not be installed; the reason is printed above")
        shutil.copy(pins, stamp)
    return python


def run_module(environment: str, module: str, *arguments: str) -> None:
    """Run one of our modules to its end, with the allocator as it is shipped."""
    command = [interpreter(environment), "-m", module, *arguments]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **_OFFLINE, **_BYTECODE}, check=True)


class Worker:
    """The process that has imported one loader."""

    def __init__(self, environment: str | None, loader: str, tune_allocator: bool) -> None:
        self._process = subprocess.Popen(
            [interpreter(environment), "-m", "benchmarks.peers.worker", loader],
            cwd=ROOT,
            env={**os.environ, **_OFFLINE, **_BYTECODE, **(_ALLOCATOR if tune_allocator else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            self._reply()
        except PeerError:
            self.close()
            raise

    def write(self, job: Job) -> None:
        self._ask("write", job)

    def sample(self, job: Job) -> dict[str, float]:
        with TreeMemory(self._process.pid) as memory:
            figures = self._ask("sample", job)
        return {**figures, "memory": memory.peak / 1e9}

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()

    def _ask(self, action: str, job: Job) -> dict[str, Any]:
        print(json.dumps([action, dataclasses.asdict(job)]), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            raise PeerError("its process ended; the reason is printed above")
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise PeerError(reply["error"])
        return reply


class Workers:
    """Starts each worker when it is first needed, and ends them all with the `with`."""

    def __init__(self) -> None:
        self._started: dict[str, Worker | PeerError] = {}

    def get(self, environment: str | None, loader: str) -> Worker:
        if loader not in self._started:
            try:
                # actfeed runs as it is shipped.
                self._started[loader] = Worker(environment, loader, loader != "actfeed_feed")
            except PeerError as error:
                self._started[loader] = error
        worker = self._started[loader]
        if isinstance(worker, PeerError):
            raise worker
        return worker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._started.values():
            if isinstance(worker, Worker):
                worker.close()
