import importlib.util
import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

import actfeed
from tests.docs import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("optax"), reason="needs jax and optax"),
]

# The example, which also says what it handed to JAX.
WATCHED = """
import json, runpy, sys, jax
place, seen = jax.make_array_from_process_local_data, []
def watched(sharding, rows):
    assert rows.dtype == jax.numpy.bfloat16
    seen.append(rows.astype("f4").tolist())
    return place(sharding, rows)
jax.make_array_from_process_local_data = watched
runpy.run_path("examples/train_jax.py", run_name="__main__")
assert "torch" not in sys.modules
print(json.dumps(seen))
"""


def train(store, checkpoint, steps, processes):
    """The batches over all processes, and the losses that were printed."""
    command = [sys.executable, "-c", WATCHED, store, checkpoint, f"--steps={steps}"]
    command += ["--batch-size=64", "--features=32", "--k=2", "--save-every=5"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    joining = [f"--coordinator={address}", f"--processes={processes}"] * (processes > 1)
    # Files, because a process that waits on a full pipe keeps the other from leaving.
    logs, jobs = [checkpoint.with_name(f"rank{rank}.txt") for rank in range(processes)], []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                own = [*command, *joining, f"--process={rank}"]
                jobs.append(subprocess.Popen(own, cwd=ROOT, env=env, stdout=log))
        assert [job.wait(200) for job in jobs] == [0] * processes
    finally:
        for job in jobs:
            job.kill()
    said = [path.read_text() for path in logs]
    batches = np.concatenate([json.loads(text.splitlines()[-1]) for text in said], axis=1)
    return batches, [float(loss) for loss in re.findall(r"loss (\S+)", said[0])]


@pytest.mark.timeout(700)
def test_two_processes_share_each_batch_and_resume_from_one(tmp_path):
    store = tmp_path / "acts.zarr"
    with actfeed.Writer(store) as writer:
        writer.append(np.random.default_rng(0).normal(size=(1000, 8)).astype("f2"))
    scaled = {"normalize": "unit_mean_squared_norm", "dtype": "bfloat16"}
    with actfeed.NumpyFeed(store, batch_size=64, **scaled) as feed:
        expected = np.stack(list(feed.iter_steps(60))).astype("f4")

    batches, losses = train(store, tmp_path / "unbroken.npz", 60, 2)
    np.testing.assert_array_equal(batches, expected)
    assert losses[-1] < 0.8 * losses[0]

    train(store, tmp_path / "run.npz", 20, 1)
    batches, resumed = train(store, tmp_path / "run.npz", 60, 2)
    np.testing.assert_array_equal(batches, expected[20:])
    assert resumed == pytest.approx(losses[4:], rel=1e-3)
