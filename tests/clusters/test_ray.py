"""The Ray Train example, on a real Ray that loses a worker."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import actfeed
from examples.sae import TopKSAE
from tests.daemons import eventually
from tests.ranks import LOOPBACK

pytestmark = pytest.mark.timeout(900)

EXAMPLE = Path(__file__).parents[2] / "examples/train_ray.py"
SMALL = ["--batch-size", "101", "--features", "32", "--k", "4", "--save-every", "7"]


@pytest.fixture
def start(store, tmp_path):
    # Even with its statistics off, Ray asks each cloud's metadata address where it is running,
    # unless this file tells it.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {
        "HOME": str(tmp_path),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes Ray use loopback.
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 3, "GPU": 0, "TPU": 0}',
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }

    def started(workers, steps):
        options = [*SMALL, f"--workers={workers}", f"--steps={steps}"]
        command = [sys.executable, EXAMPLE, store, tmp_path / "run", *options]
        return subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )

    return started


def unbroken(store, steps):
    """The weights after the same steps in one process."""
    options = {"batch_size": 101, "normalize": "mean_norm_sqrt_d", "dtype": torch.float32}
    with actfeed.Feed(store, **options) as feed:
        torch.manual_seed(0)
        sae = TopKSAE(16, 32, 4)
        optimizer = torch.optim.Adam(sae.parameters(), lr=3e-4)
        for x in feed.iter_steps(steps):
            optimizer.zero_grad()
            ((sae(x) - x).square().sum() / len(x)).backward()
            optimizer.step()
    return sae.state_dict()


def finish(run, store, steps):
    """Checks the run's last weights, and gives the step from which it resumed."""
    output = run.communicate()[0]
    assert run.returncode == 0, output
    folder = re.search(rf"step {steps} is saved in (.*)", output)[1]
    weights = torch.load(Path(folder, "state.pt"))["sae"]
    torch.testing.assert_close(weights, unbroken(store, steps), rtol=0, atol=1e-5)
    assert (weights["encoder"] - unbroken(store, steps - 1)["encoder"]).abs().max() > 1e-4
    return int(re.search(r"resumed at step (\d+)", output)[1])


def workers_of(run):
    for process in psutil.Process(run.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "ray::RayTrainWorker" in " ".join(process.cmdline()):
                yield process


def test_a_run_survives_a_killed_worker_and_carries_on_with_more_workers(start, store, tmp_path):
    run = start(2, 40)
    # A checkpoint counts only once Ray has listed it here.
    listing = tmp_path / "run/checkpoint_manager_snapshot.json"
    eventually(lambda: run.poll() or (listing.exists() and '"step"' in listing.read_text()), 400)
    first, _ = workers_of(run)
    first.kill()
    assert 0 < finish(run, store, 40) < 40
    assert finish(start(3, 45), store, 45) == 40
