"""Real ranks for tests, forked from one process that has imported torch."""

import multiprocessing
import os
import socket
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

LOOPBACK = socket.if_indextoname(1)


def forkserver():
    modules = ["actfeed._torch.mixture", "actfeed._torch.checkpoint", "torch._dynamo", "pytest"]
    multiprocessing.set_forkserver_preload(modules)
    return "forkserver"


def run_ranks(world_size, function, *arguments, backend="gloo"):
    """Call `function(*arguments)` on each rank of a group. With NCCL, each has its own GPU."""
    with tempfile.TemporaryDirectory() as folder:
        job = (world_size, folder, backend, function, arguments)
        mp.start_processes(_rank, job, world_size, start_method=forkserver())


def _rank(rank, world_size, folder, backend, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if backend == "nccl":
        os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, f"file://{folder}/ranks", timedelta(minutes=1), world_size, rank
    )
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
