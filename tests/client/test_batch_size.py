import dataclasses
import json
import mmap
import sys

import pytest
import torch

import actfeed
from actfeed._batch_size import suggest
from actfeed._batch_size.footprint import Footprint, delivery_of
from actfeed.errors import InvalidArgumentError, LimitError
from tests.ranks import run_ranks
from tests.support import ids_of, run_cli

ROW_BYTES = 64
IN_FLIGHT = 8 * ROW_BYTES  # Four prefetched batches, and four more slots of the ring.


@pytest.fixture
def free(monkeypatch):
    """Sets the memory that the machine seems to have available."""
    return lambda nbytes: monkeypatch.setattr(suggest, "available_memory", lambda: nbytes)


@pytest.fixture
def suggested(daemon):
    return lambda **options: actfeed.suggest_batch_size("acts", server=daemon.address, **options)


@pytest.fixture
def tuned(daemon):
    defaults = {"server": daemon.address, "min_size": 100, "seconds": 0.01}
    return lambda **options: actfeed.tune_batch_size("acts", **{**defaults, **options})


def test_with_memory_to_spare_the_bound_or_the_selection_decides(suggested):
    assert suggested(max_size=300) == 300
    assert suggested() == 1000
    assert suggested(where="token < 10") == 13


def test_everything_that_takes_memory_lowers_the_suggestion(suggested, free):
    free(4 * 100 * IN_FLIGHT)
    assert suggested() == 100
    assert suggested(fraction=0.5) == 200
    assert suggested(prefetch=12) == 50
    assert suggested(arrays={"x": ["x", "x"]}) == 50
    assert suggested(step_bytes_per_row=3 * IN_FLIGHT) == 25
    assert suggested(dtype="float64") < suggested(dtype="float16") < 100
    with pytest.raises(LimitError, match=r"min_size \(101\) take 50.5 KiB"):
        suggested(min_size=101)


def test_a_new_size_carries_on_with_the_next_epoch(suggested, free, open_feed):
    epochs = []
    for epoch, rows in enumerate([100, 300]):
        free(4 * rows * IN_FLIGHT)
        feed = open_feed(batch_size=suggested())
        feed.seek(epoch=epoch)
        epochs.append(ids_of(feed))
    assert [len(batches[0]) for batches in epochs] == [100, 300]
    first, second = ([row for batch in batches for row in batch] for batches in epochs)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(1000))


def ask_as_rank(address):
    rows = (100, 600)[torch.distributed.get_rank()]
    suggest.available_memory = lambda: 4 * IN_FLIGHT * rows
    assert actfeed.suggest_batch_size("acts", server=address) == 100
    assert actfeed.suggest_batch_size("acts", server=address, world_size=1) == rows


def test_ranks_agree_and_share_their_host(daemon):
    run_ranks(2, ask_as_rank, daemon.address)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 0}, "fraction"),
        ({"fraction": float("nan")}, "fraction"),
        ({"min_size": 10, "max_size": 9}, r"max_size \(9\)"),
        ({"min_size": 1001}, "the 1,000 rows"),
        ({"batch_size": 8}, "min_size and max_size"),
        ({"rank": 0, "world_size": 2}, "no process group"),
    ],
)
def test_bad_arguments_are_named(suggested, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        suggested(**options)


def test_sizes_double_up_to_the_selection_and_each_reaches_the_step(tuned):
    seen = set()
    tuning = tuned(train_step=lambda x: seen.add((len(x), x.dtype)), dtype="float16")
    assert [trial.batch_size for trial in tuning.trials] == [100, 200, 400, 800]
    assert seen == {(size, torch.float16) for size in (100, 200, 400, 800)}
    assert not tuning.memory_limited
    rates = {trial.batch_size: trial.rows_per_second for trial in tuning.trials}
    assert tuning.recommended == min(n for n in rates if rates[n] >= 0.95 * max(rates.values()))


def test_a_cap_cuts_the_search_short(tuned):
    tuning = tuned(max_memory=399 * IN_FLIGHT)
    assert [trial.memory_bytes for trial in tuning.trials] == [100 * IN_FLIGHT, 200 * IN_FLIGHT]
    assert tuning.memory_limited
    with pytest.raises(LimitError, match="batches of 100 take"):
        tuned(max_memory=1000)


def test_the_memory_of_a_step_counts(tuned):
    kept = {}

    def step(x):
        if len(x) not in kept:
            # Mapped afresh, where an allocator might reuse pages that are already resident.
            kept[len(x)] = torch.frombuffer(mmap.mmap(-1, len(x) * 400_000), dtype=torch.uint8)
            kept[len(x)].fill_(1)

    tuning = tuned(train_step=step, max_memory="200MB", seconds=0.05)
    assert [trial.batch_size for trial in tuning.trials] == [100, 200]
    assert tuning.trials[-1].memory_bytes > 100e6
    assert tuning.memory_limited


@pytest.mark.parametrize("full", ["gpu", "host"])
def test_a_step_that_runs_out_of_memory_ends_the_search_and_other_errors_rise(tuned, full):
    def step(x):
        if len(x) > 200:
            if full == "gpu":
                raise torch.OutOfMemoryError
            torch.empty(1 << 58)  # More than any address space.

    tuning = tuned(train_step=step)
    assert (len(tuning.trials), tuning.memory_limited) == (2, True)
    with pytest.raises(RuntimeError, match="invalid for input"):
        tuned(train_step=lambda x: len(x) > 200 and x.view(7, 7))


def test_the_command_reports_each_size_and_calls_the_users_step(daemon, tmp_path, monkeypatch):
    (tmp_path / "my_training.py").write_text("seen = set()\nstep = lambda x: seen.add(x.shape)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    command = ["tune", "acts", "--server", daemon.address, "--seconds=0.01"]

    report = json.loads(run_cli(*command, "--train-step=my_training:step", "--json").out)
    assert [trial["batch_size"] for trial in report["trials"]] == [256, 512]
    assert sys.modules.pop("my_training").seen == {(256, 16), (512, 16)}

    out = run_cli(*command, "--max-memory=200KiB").out
    assert "128.0 KiB" in out
    assert "Recommended: 256" in out
    assert "Memory cut the search short" in out
    assert "give train:step" in run_cli(*command, "--train-step=my_training:nothing").err


def test_the_gpu_estimate_counts_parcels_intermediates_and_the_pool(open_feed):
    probe = open_feed(arrays="x", dtype="float16", prefetch=4)
    delivery = delivery_of(probe)
    delivery.finish = dataclasses.replace(delivery.finish, device=torch.device("cuda", 1))
    finished, parcels, pool = ROW_BYTES // 2, 5 * (4 << 20), 22 << 20
    per_row = 8 * finished + ROW_BYTES + 5 * ROW_BYTES
    assert Footprint.of(probe).nbytes(1000) == 1000 * per_row + parcels + pool


@pytest.mark.parametrize(
    "flag",
    [
        *("--min-size=0", "--min-size=5000", "--max-size=3", "--seconds=0", "--prefetch=-1"),
        *("--window-rows=0", "--block-rows=0", "--lanes=5000", "--device=abacus", "--subset="),
        *("--memory=1GiB", "--server=http://host", "--max-memory=1KiB", "--weights="),
    ],
)
def test_the_command_names_its_own_flags(daemon, flag):
    outcome = run_cli("tune", "acts", "--server", daemon.address, flag)
    assert outcome.code
    assert flag.split("=")[0] in outcome.err


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--max-memory=x", "--max-memory ('x')"), ("--seconds=0.01", "one or more with --array")],
)
def test_the_command_names_flags_even_in_a_daemons_errors(tmp_path, flag, message):
    with actfeed.Writer(tmp_path / "s") as writer:
        writer.append({"x": torch.ones(300, 4), "y": torch.ones(300, 4)})
    arrays = ["--array=x"] * ("memory" in flag)
    assert message in run_cli("tune", tmp_path / "s", flag, *arrays).err
