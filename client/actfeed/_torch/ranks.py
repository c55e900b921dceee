"""Which of a host's GPUs belongs to this process."""

from actfeed._core.ranks import first_set, number_in

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def local_rank() -> int:
    """This process's place on its host, if a launcher says."""
    return number_in(first_set(_LOCAL_RANKS))
