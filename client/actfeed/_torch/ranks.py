"""Which of a host's GPUs belongs to this process."""

from actfeed._core.ranks import first_set, number_in

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
# Slurm is not among these, as it can show each task only its own GPUs.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def local_rank() -> int:
    """This process's place on its host, if a launcher says."""
    return number_in(first_set(_LOCAL_RANKS))


def local_ranks() -> int:
    """How many processes share this host's GPUs."""
    return number_in(first_set(_LOCAL_SIZES)) or 1
