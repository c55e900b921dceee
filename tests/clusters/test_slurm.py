"""The Slurm examples, submitted to a real Slurm and requeued by it."""

import re
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from actfeed_storage.read.opening import open_store
from tests.clusters.slurm import Slurm
from tests.daemons import eventually
from tests.tiny_models import LAYER, as_text, random_ids, save_tiny_gpt

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

SMALL = ["--batch-size", "101", "--features", "32", "--k", "4", "--save-every", "50"]


@pytest.fixture(scope="module")
def slurm():
    assert shutil.which("slurmd"), "install Debian's slurmctld, slurmd and slurm-client"
    assert Path("/proc/self/setgroups").read_text() == "allow\n", "Slurm needs root; use sudo"
    # Slurm keeps sockets in this folder, so its path must be short.
    with tempfile.TemporaryDirectory() as folder, Slurm(Path(folder)).running() as running:
        yield running


def saved(output):
    return [int(step) for step in re.findall(r"saved step (\d+)", output)]


def weights(folder, step, width):
    shapes = {"encoder": (32, width), "decoder": (32, width), "bias": (width,)}
    model = {name: torch.zeros(shape) for name, shape in shapes.items()}
    dcp.load({"training": {"model": model}}, checkpoint_id=folder / f"step-{step:012}")
    return model


def assert_nothing_is_left(job):
    def jobs():
        found = (each.info["environ"] or {} for each in psutil.process_iter(["environ"]))
        return {variables.get("SLURM_JOB_ID") for variables in found}

    eventually(lambda: job.number not in jobs(), 60, 0.3)


def resume(job):
    """Starts a job that is being requeued, and returns once it has saved again."""
    job.reach("PENDING")
    assert_nothing_is_left(job)
    before = saved(job.output())
    job.update("TimeLimit=60", "StartTime=now")  # Slurm would hold it for two minutes.
    job.wait_for(lambda: saved(job.output()) != before)
    # It may have been stopped between a save and its report.
    assert int(re.search(r"resumed at step (\d+)", job.output())[1]) - before[-1] in (0, 50)


def test_a_job_that_runs_out_of_time_reaches_the_weights_of_an_unbroken_one(slurm, store, tmp_path):
    def submit(folder, steps):
        script = ["examples/train.slurm", store, folder, *SMALL, "--steps", steps]
        return slurm.submit("--gpus-per-node=1", *script)

    requeued, unbroken = tmp_path / "it's $requeued", tmp_path / "unbroken"
    job = submit(requeued, 10**9)
    job.wait_for(lambda: saved(job.output()))
    job.update("TimeLimit=2")  # So the warning that the script asks for is due.
    resume(job)
    slurm("scancel", job.number)
    job.reach("CANCELLED")
    steps = int(max(requeued.glob("step-*/.metadata")).parent.name.removeprefix("step-"))

    whole = submit(unbroken, steps)
    whole.reach("COMPLETED")
    assert_nothing_is_left(whole)
    expected = weights(unbroken, steps, 16)
    torch.testing.assert_close(weights(requeued, steps, 16), expected, rtol=0, atol=0)


def test_a_harvest_and_its_training_both_carry_on_after_a_requeue(slurm, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(as_text(random_ids(8000))), "utf-8")
    harvest = [
        save_tiny_gpt(tmp_path / "model"),
        "--hook",
        LAYER,
        "--text",
        tmp_path / "corpus.txt",
    ]

    def submit(name):
        script = ["examples/train_live.slurm", tmp_path / f"{name}.zarr", tmp_path / name, *harvest]
        options = {"KEEP": "200000", "TRAIN_OPTIONS": " ".join([*SMALL, "--steps", "500"])}
        return slurm.submit("--gpus-per-node=3", *script, **options)

    job = submit("requeued")
    job.wait_for(lambda: len(saved(job.output())) >= 3)
    slurm("scancel", "--batch", "--signal=USR1", job.number)
    resume(job)
    job.reach("COMPLETED")
    assert open_store(tmp_path / "requeued.zarr").manifest.dropped

    whole = submit("unbroken")
    whole.reach("COMPLETED")
    assert_nothing_is_left(whole)
    requeued, unbroken = (weights(tmp_path / name, 500, 8) for name in ("requeued", "unbroken"))
    torch.testing.assert_close(requeued, unbroken, rtol=0, atol=0)
