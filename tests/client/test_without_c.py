"""Installed without a compiler, actfeed gives the same batches, and says once that it is slower."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import actfeed_storage

OPTIONS = {"arrays": ["x", "row_id"], "batch_size": 64, "where": "row_id % 3 > 0"}
TRAINER = f"""
import sys, warnings, actfeed, torch
warnings.simplefilter("always", actfeed.errors.ActfeedWarning)
for _ in range(2):
    with actfeed.Feed(sys.argv[1], **{OPTIONS}) as feed:
        batches = [batch["x"].clone() for batch in feed]
torch.save(torch.cat(batches), sys.argv[2])
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder, package = tmp_path_factory.mktemp("plain"), Path(actfeed_storage.__file__).parent
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("*.so"))
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def test_feeds_give_the_same_rows_and_one_warning(environment, store, open_feed, tmp_path):
    command = [sys.executable, "-c", TRAINER, store, tmp_path / "rows"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stderr.count("without its C kernels") == 1
    expected = torch.cat([batch["x"].clone() for batch in open_feed(**OPTIONS)])
    assert torch.equal(torch.load(tmp_path / "rows"), expected)


def test_a_daemon_says_so_as_it_starts(environment, store):
    flags = ["--listen", "127.0.0.1:0", "--metrics", "off"]
    command = [sys.executable, "-m", "actfeed_cli", "serve", store, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as daemon:
        daemon.stdout.readline()
        daemon.terminate()
        assert daemon.communicate()[1].count("without its C kernels") == 1
