"""Which run this process is a rank of. No other rank is asked, as only one may open a feed."""

import multiprocessing
import os
import sys
from typing import Any

import psutil

from actfeed._core.ranks import joined_torch, number_in
from actfeed._remote.rendezvous import Run

_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE")


def this_run(world_size: int) -> Run | None:
    """None for a process on its own. `world_size` is that of the feed being opened.

    A launcher's variables come first, because they hold from a rank's start to its end. Launchers
    are tried from the inside out: srun may start mpirun, and either may start torchrun.
    """
    environ = os.environ
    declared = max(map(number_in, _SIZES))
    address = f"{environ.get('MASTER_ADDR')}:{environ.get('MASTER_PORT')}"
    joined = dist.get_world_size() if (dist := joined_torch()) else 1
    size = max(declared, joined, world_size)
    if "TORCHELASTIC_RUN_ID" in environ:
        if declared > 1:
            return Run(f"torchrun {environ['TORCHELASTIC_RUN_ID']} {address}", declared)
    elif (tasks := number_in("OMPI_COMM_WORLD_SIZE")) > 1:
        job = environ.get("PMIX_NAMESPACE") or _launcher("OMPI_COMM_WORLD_RANK")
        return Run(f"Open MPI {job}", max(tasks, size))
    elif (tasks := number_in("MPI_LOCALNRANKS")) > 1:
        return Run(f"MPICH {_launcher('MPI_LOCALRANKID')}", max(tasks, size))
    elif (tasks := number_in("SLURM_STEP_NUM_TASKS")) > 1:
        return Run(f"srun {environ.get('SLURM_STEP_ID')}", max(tasks, size))

    if size == 1:
        return None
    if joined > 1 and (meeting_place := _group_store(dist)):
        return Run(meeting_place, size)
    if declared > 1 and environ.get("MASTER_PORT"):
        return Run(address, size)
    if parent := multiprocessing.parent_process():
        return Run(f"spawned by {parent.pid}", size)
    return Run(f"{os.path.realpath(sys.argv[0])} started by {os.getppid()}", size)


def _launcher(variable: str) -> int:
    """The nearest ancestor without a rank's `variable`, since a script may stand between them."""
    for ancestor in psutil.Process().parents():
        try:
            if variable not in ancestor.environ():
                return ancestor.pid
        except psutil.Error:  # Another user's, such as a scheduler's.
            return ancestor.pid
    return 0


def _group_store(dist: Any) -> str | None:
    """Where the default process group met."""
    store = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return f"{store.host}:{store.port}"
    return os.path.realpath(store.path) if hasattr(store, "path") else None
