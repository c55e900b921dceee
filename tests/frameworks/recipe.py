"""The recipes of docs/frameworks.md, with an `sae` that notes the rows that it is given.

As a script, it runs one rank of the recipe that mentions a word.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.docs import ROOT, python_blocks
from tests.ranks import LOOPBACK


class StoppedError(Exception):
    pass


class Spy(torch.nn.Module):
    """Takes rows of `rows_for`, whose first value is their id. Fails after `steps` steps."""

    def __init__(self, steps=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps, self.trained, self.validated = steps, [], []

    def forward(self, x):
        if self.training and len(self.trained) == self.steps:
            raise StoppedError
        (self.trained if self.training else self.validated).append(x[:, 0].long().tolist())
        return (x[:, 1] / 1000 - self.weight).square().sum()


def recipe(word):
    blocks = python_blocks(ROOT / "docs/frameworks.md", runnable=False)
    [code] = [block for block in blocks if word in block]
    return code


def run_on_two_ranks(word, folder, steps=-1):
    """The ids that were trained on and validated on at each step, over both ranks."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += ["--local-addr=127.0.0.1", "-m", "tests.frameworks.recipe", word, folder, str(steps)]
    settings = {
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "1",
    }
    subprocess.run(launch, cwd=ROOT, env={**os.environ, **settings}, check=True)
    ranks = [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(2)]
    return [[a + b for a, b in zip(*each, strict=True)] for each in zip(*ranks, strict=True)]


if __name__ == "__main__":
    word, folder, steps = sys.argv[1:]
    os.chdir(folder)
    sae = Spy(int(steps))
    with contextlib.suppress(StoppedError):
        exec(recipe(word), {"sae": sae, "__name__": "__main__"})
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps([sae.trained, sae.validated]))
    assert dist.get_world_size() == 2
    dist.barrier()
    dist.destroy_process_group()
