"""Which slice of each batch belongs to this process."""

import os
import sys
from typing import Any

from actfeed._core.arguments import warn
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import whole_number

# MPI's come first, because mpirun may itself start through srun. A batch script has Slurm's
# SLURM_NTASKS too, but only the tasks of an srun have a step.
_TASKS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def resolve_ranks(
    rank: int | None, world_size: int | None, group: Any, joining: str = "init_process_group"
) -> tuple[int, int]:
    """`(rank, world_size)`, from the arguments or else from torch.distributed.

    `joining` is the call with which this program would join the other ranks.
    """
    if group is not None and (rank is not None or world_size is not None):
        raise InvalidArgumentError("give either group, or rank and world_size, not both")
    if rank is None and world_size == 1:
        return 0, 1
    data = sys.modules.get("torch.utils.data")
    if rank is None and data and (worker := data.get_worker_info()) and worker.num_workers > 1:
        raise InvalidArgumentError(
            f"each of {worker.num_workers} DataLoader workers would open this feed and give the "
            "same rows; open it before the DataLoader starts, and iterate over it in the workers"
        )
    if dist := joined_torch():
        if rank is None and dist.get_rank(group) < 0:
            raise InvalidArgumentError("this process is not in group; give one that it belongs to")
        if world_size is None:
            world_size = dist.get_world_size(group)
        if rank is None and world_size == dist.get_world_size(group):
            rank = dist.get_rank(group)
    elif group is not None:
        raise InvalidArgumentError("group needs torch.distributed; call init_process_group first")
    elif world_size is None:
        if (launched := os.environ.get("WORLD_SIZE", "").strip()) not in ("", "0", "1"):
            raise InvalidArgumentError(
                f"WORLD_SIZE is {launched}, but there is no process group, so every rank would "
                f"get the same rows; call {joining} first (under Lightning, open the feed in "
                "setup or train_dataloader), or give rank and world_size (world_size=1 for a feed "
                "that only one rank reads)"
            )
        variable = first_set(_TASKS)
        if rank is None and (tasks := number_in(variable)) > 1:
            warn(
                f"{variable} is {tasks}, but there is no process group, so every task "
                f"gets the same rows; call {joining} first, or give rank and world_size "
                "(world_size=1 if each task is a run of its own)"
            )
        rank, world_size = rank or 0, 1
    world_size = whole_number("world_size", world_size, 1)
    if rank is None:
        raise InvalidArgumentError(
            f"world_size is {world_size}, but rank is not known; give it too"
        )
    if whole_number("rank", rank, -(1 << 62)) not in range(world_size):
        raise InvalidArgumentError(
            f"rank ({rank}) is outside a world_size of {world_size}; use 0 to {world_size - 1}"
        )
    return int(rank), world_size


def joined_torch() -> Any:
    """torch.distributed, if this process is in a group. It has then been imported."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def first_set(variables: tuple[str, ...]) -> str:
    return next(filter(os.environ.get, variables), variables[0])


def number_in(variable: str) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else 0
