import os

import pytest
import torch
import torch.distributed as dist

import actfeed
from actfeed._remote import private
from actfeed.errors import ActfeedWarning
from tests.ranks import run_ranks
from tests.support import ids_of

MEMORY = 1200 << 20


def budget_of(store, **options):
    """What the private daemon has confirmed as its budget."""
    with actfeed.Feed(store, memory=MEMORY, **options):
        return private._shared._budget


def four_ranks(server, store):
    rank, options = dist.get_rank(), {"server": server, "arrays": ["x", "row_id"]}
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]  # Ranks 0 and 1 share a model.
    feed = actfeed.Feed("acts", batch_size=96, group=groups[rank % 2], **options)
    assert ids_of(feed.iter_steps(1)) == [feed.row_ids(0).chunk(2)[rank // 2].tolist()]
    with pytest.raises(ValueError, match="not in group"):
        actfeed.Feed("acts", group=groups[1 - rank % 2], **options)

    seen = torch.zeros(1000)
    for batch in actfeed.Feed("acts", batch_size=333, **options):  # Three last slices are empty.
        rows = torch.bincount(batch["row_id"], minlength=1000)
        dist.all_reduce(rows)
        seen += rows
    assert seen.tolist() == [1] * 1000

    if rank == 3:  # The others open nothing, so a collective would hang.
        assert "LOCAL_WORLD_SIZE" not in os.environ
        assert budget_of(store, world_size=1) == MEMORY // 4


def test_spawned_ranks_share_rows_by_group_keep_in_step_and_share_a_budget(daemon, store):
    run_ranks(4, four_ranks, daemon.address, store)


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"MPI_LOCALNRANKS": "6"}, 6),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1", "WORLD_SIZE": "11"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_NODEID": "0"}, 1),  # A batch script, without srun.
        ({"WORLD_SIZE": "5", "LOCAL_WORLD_SIZE": "many"}, 5),
    ],
)
def test_a_launchers_ranks_on_this_host_divide_the_budget(store, monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert budget_of(store, world_size=1) == MEMORY // ranks


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_tasks_that_would_get_the_same_rows_are_warned(open_feed, monkeypatch, variable):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    open_feed()  # A batch script. Any warning would be an error here.
    monkeypatch.setenv(variable, "1")
    open_feed()
    monkeypatch.setenv(variable, "4")
    open_feed(world_size=1)
    open_feed(rank=1, world_size=4)
    with pytest.warns(ActfeedWarning, match=f"{variable} is 4.*same rows"):
        open_feed()
