"""The DDP example under real torchrun, and its Slurm script under stand-ins for Slurm."""

import contextlib
import functools
import importlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.ranks import LOOPBACK, run_ranks

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.skipif(not shutil.which("bash"), reason="the Slurm script needs bash"),
]

ROOT = Path(__file__).parents[2]
SMALL = ["--batch-size", "101", "--features", "32", "--k", "4", "--save-every", "15"]
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    # Slurm answers a requeue by ending every process of the job.
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@"; kill -TERM 0; fi',
}


@pytest.fixture
def sbatch(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath]),
        "SLURM_JOB_ID": "41",
        "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_CPUS_PER_TASK": "2",
        "MASTER_PORT": "0",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": "",
    }

    @contextlib.contextmanager
    def submit(*arguments):
        with subprocess.Popen(
            ["bash", "examples/train.slurm", *map(str, arguments), *SMALL],
            cwd=ROOT,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as job:
            try:
                yield job
            finally:
                if job.poll() is None:
                    os.killpg(job.pid, signal.SIGTERM)

    return submit


def train(*arguments, device="cpu"):
    sys.path.insert(0, str(ROOT / "examples"))
    example = importlib.import_module("train_ddp")
    example.train(example.parse([*map(str, arguments), *SMALL]), torch.device(device))


def last_step(folder):
    return int(max(folder.glob("step-*/.metadata")).parent.name.removeprefix("step-"))


def weights(folder, step):
    model = {
        "encoder": torch.zeros(32, 16),
        "decoder": torch.zeros(32, 16),
        "bias": torch.zeros(16),
    }
    dcp.load({"training": {"model": model}}, checkpoint_id=folder / f"step-{step:012}")
    return model


def test_the_examples_filter_reaches_its_feed(store, tmp_path):
    with pytest.raises(ValueError, match="the filter names 'absent'"):
        train(store, tmp_path, "--where", "absent < 3")


@pytest.mark.slow
def test_a_requeued_job_reaches_the_weights_of_an_unbroken_run(sbatch, store, daemon, tmp_path):
    requeued, unbroken, resized = (tmp_path / name for name in ("it's $requeued", "whole", "three"))

    def run(ranks, folder, steps):
        run_ranks(ranks, train, "acts", folder, "--server", daemon.address, "--steps", steps)

    # torchrun is slow to start, so one job is both the resumed one and the interrupted one.
    run(2, requeued, 7)
    with sbatch(store, requeued, "--steps", 10**9) as job:
        assert "resumed at step 7\n" in job.stdout
        assert any(line.startswith("saved step") for line in job.stdout)
        job.send_signal(signal.SIGUSR1)
        assert "requeue 41" in job.stdout.read()  # It ends when the ranks and the daemon have.
    stopped = last_step(requeued)
    steps = stopped + 20
    (requeued / f"step-{stopped + 15:012}").mkdir(exist_ok=True)  # A save that was cut short.
    shutil.copytree(requeued, resized)

    for ranks, folder in ((2, requeued), (2, unbroken), (3, resized)):
        run(ranks, folder, steps)
    expected = weights(unbroken, steps)
    torch.testing.assert_close(weights(requeued, steps), expected, rtol=0, atol=0)
    # Three ranks add the same gradients in another order.
    torch.testing.assert_close(weights(resized, steps), expected, rtol=0, atol=1e-5)
    assert (weights(resized, stopped + 15)["encoder"] - expected["encoder"]).abs().max() > 1e-4


@pytest.mark.cuda
def test_nccl_ranks_resume_to_the_weights_of_an_unbroken_run(daemon, tmp_path):
    ranks = min(2, torch.cuda.device_count())  # NCCL refuses two ranks on one GPU.
    for folder, steps in (("resumed", 7), ("resumed", 20), ("whole", 20)):
        arguments = ("acts", tmp_path / folder, "--server", daemon.address, "--steps", steps)
        run_ranks(ranks, functools.partial(train, device="cuda"), *arguments, backend="nccl")
    resumed, whole = (weights(tmp_path / folder, 20) for folder in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-5)
    assert (weights(tmp_path / "whole", 15)["encoder"] - whole["encoder"]).abs().max() > 1e-4


def test_the_job_succeeds_and_stops_its_daemon_when_training_ends(sbatch, store, tmp_path):
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    with sbatch(store, tmp_path / "checkpoints") as job:
        assert "--server 127.0.0.1:" in job.stdout.read()
        assert job.wait() == 0


def test_the_job_fails_at_once_if_its_daemon_cannot_start(sbatch, tmp_path, capfd):
    with sbatch(tmp_path / "absent.zarr", tmp_path / "checkpoints") as job:
        assert job.wait() == 1
    assert "actfeed serve did not start" in capfd.readouterr().err
