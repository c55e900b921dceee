import pytest
import torch
import torch.distributed as dist

import actfeed
from actfeed._core.run import this_run
from actfeed._remote import private, rendezvous
from actfeed.errors import ActfeedWarning
from tests.ranks import run_ranks
from tests.support import ids_of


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
        first = actfeed.Feed(store, memory="12MiB", world_size=1)
    dist.barrier()
    with actfeed.Feed(store):
        tether, found = private._process.tether, [None] * 4
        dist.all_gather_object(found, (tether.daemon.pid, tether.asked))
    assert found == [(tether.daemon.pid, 12 << 20)] * 4
    if rank == 3:
        first.close()


def test_spawned_ranks_share_rows_by_group_keep_in_step_and_share_a_daemon(daemon, store):
    run_ranks(4, four_ranks, daemon.address, store)


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "8", "MASTER_PORT": "29500"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


def address_under(variables, world_size=1):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        run = this_run(world_size)
        return run and rendezvous.address(run, rendezvous.settings())


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"},  # A batch script, without srun.
        {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
        {**SRUN, **TORCHRUN, "WORLD_SIZE": "1"},
    ],
)
def test_a_process_on_its_own_is_in_no_run(variables):
    assert address_under(variables) is None


@pytest.mark.parametrize(
    ("variables", "another_rank", "another_run"),
    [
        (TORCHRUN, {"LOCAL_RANK": "1"}, {"MASTER_PORT": "29501"}),
        ({**SRUN, **TORCHRUN}, {"RANK": "1"}, {"TORCHELASTIC_RUN_ID": "second"}),
        (SRUN, {"SLURM_LOCALID": "1", "MASTER_PORT": "1"}, {"SLURM_STEP_ID": "1"}),
        (SRUN, {"CUDA_VISIBLE_DEVICES": "1", "TMPDIR": "/rank1"}, {"SLURM_JOB_ID": "8"}),
        (
            {**SRUN, "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "a"},
            {"OMPI_COMM_WORLD_RANK": "1"},
            {"PMIX_NAMESPACE": "b"},
        ),
        ({"MPI_LOCALNRANKS": "2"}, {"MPI_LOCALRANKID": "1"}, {"SLURM_JOB_ID": "8"}),
        ({"WORLD_SIZE": "2", "MASTER_PORT": "1"}, {"RANK": "1"}, {"MASTER_ADDR": "other"}),
    ],
)
def test_a_launchers_ranks_meet_at_an_address_of_their_own(variables, another_rank, another_run):
    address = address_under(variables)
    assert address_under(variables | another_rank, world_size=2) == address
    assert address_under(variables | another_run) not in (address, None)


@pytest.mark.parametrize(
    "name",
    ["ACTFEED_MISSING_CHUNKS", "AWS_PROFILE", "AZURE_STORAGE_ACCOUNT_NAME", "https_proxy", "HOME"],
)
def test_ranks_whose_settings_differ_do_not_meet(name):
    assert address_under({**TORCHRUN, name: "a"}) != address_under({**TORCHRUN, name: "b"})


def test_a_relative_path_in_a_setting_is_compared_by_what_it_names(monkeypatch, tmp_path):
    relative = {**TORCHRUN, "ACTFEED_DISK_CACHE": "cache"}
    here, plain = address_under(relative), address_under(TORCHRUN)
    monkeypatch.chdir(tmp_path)
    assert address_under(TORCHRUN) == plain
    assert address_under(relative) != here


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
