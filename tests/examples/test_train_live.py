"""Training while harvesting, by the example and by its Slurm script, on a tiny model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from actfeed_storage.read.opening import open_store
from tests.ranks import LOOPBACK
from tests.tiny_models import LAYER, as_text, random_ids, save_tiny_gpt

ROOT = Path(__file__).parents[2]
IDS = random_ids(400)


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(as_text(IDS)), "utf-8")
    return save_tiny_gpt(tmp_path / "model"), tmp_path / "corpus.txt"


@pytest.mark.slow
def test_the_example_trains_on_every_row_of_a_harvest_that_drops_most(inputs):
    options = ["--model", inputs[0], "--layer", LAYER, "--text", inputs[1], "--keep", "20000"]
    command = [sys.executable, ROOT / "examples/train_live.py", *options, "--batch-size", "32"]
    out = subprocess.check_output(command, text=True)
    assert f"trained on {sum(len(ids) - 1 for ids in IDS):,} rows" in out
    assert re.search(r"Dropped +the activations of rows 0 to 2,\d\d\d", out)


@pytest.mark.slow
def test_the_slurm_script_splits_the_gpus_and_ends_with_the_training(inputs, tmp_path):
    # The real torchrun, on the CPU, after it has said which GPUs it was given.
    (tmp_path / "torchrun").write_text(
        '#!/bin/sh\necho "on $CUDA_VISIBLE_DEVICES"\n'
        f'CUDA_VISIBLE_DEVICES= exec "{sys.executable}" -m torch.distributed.run "$@"\n'
    )
    (tmp_path / "torchrun").chmod(0o755)
    variables = {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath]),
        "CUDA_VISIBLE_DEVICES": "4,5,7",
        "KEEP": "20000",
        "TRAIN_OPTIONS": "--batch-size 32 --features 16 --k 2 --steps 40",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }
    store, harvest = tmp_path / "it's live", [inputs[0], "--hook", LAYER, "--text", inputs[1]]
    command = ["bash", "examples/train_live.slurm", store, tmp_path / "saved", *harvest]
    out = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **variables}, text=True)
    assert {"on 4,5", "on 7"} < set(out.splitlines())
    assert "saved step 40" in out
    assert open_store(store).manifest.dropped


@pytest.mark.parametrize(
    ("harvest", "training", "status"),
    [("exit 3", "exec sleep 600", 3), ("exec sleep 600", "exit 4", 4), ("", "sleep .2; exit 5", 5)],
)
def test_the_slurm_script_stops_both_sides_if_one_fails(tmp_path, harvest, training, status):
    sides = f"*harvest*) {harvest};; *) {training};;"
    (tmp_path / "torchrun").write_text(f'#!/bin/sh\ncase "$*" in {sides} esac\n')
    (tmp_path / "torchrun").chmod(0o755)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "CUDA_VISIBLE_DEVICES": "0,1"}
    command = ["bash", "examples/train_live.slurm", "store", "saved", "model"]
    # The output ends only when both sides have.
    job = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, timeout=60)
    assert job.returncode == status
