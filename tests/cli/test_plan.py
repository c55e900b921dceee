import contextlib
import json
import math
import shutil
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import zarr

import actfeed
from actfeed.errors import ActfeedWarning, LimitError
from tests.daemons import metric, serve
from tests.support import run_cli

ROWS, WIDTH, BATCH_SIZE = 32_768, 256, 256
WINDOW = {"rows": 4096, "block_rows": 32}


@pytest.fixture(scope="module")
def acts(tmp_path_factory):
    """32 MiB, in chunks of 32 rows and documents of 200."""
    path, ids = tmp_path_factory.mktemp("plan") / "acts.zarr", np.arange(ROWS)
    with actfeed.Writer(path, chunk_rows=32, shard_rows=8192) as writer:
        writer.append({"x": np.ones((ROWS, WIDTH), "f4"), "doc": ids // 200})
    return path


def plan(store, *arguments):
    outcome = run_cli("plan", store, "--batch-size", BATCH_SIZE, *arguments, "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def flags(arrays=("x",), where=None, shuffle="auto"):
    listed = [f"--array={name}" for name in arrays] + ([f"--where={where}"] if where else [])
    if isinstance(shuffle, str):
        return [*listed, f"--shuffle={shuffle}"]
    return [*listed, f"--window-rows={shuffle['rows']}", f"--block-rows={shuffle['block_rows']}"]


def served(store, memory, arrays=("x",), where=None, shuffle="auto"):
    """A real daemon's reads for each epoch, and whether it warned that memory was short."""
    modes = {"auto": True, "none": False, "global": "global"}
    shuffle = modes[shuffle] if isinstance(shuffle, str) else actfeed.Window(**shuffle)
    options = {"arrays": list(arrays), "where": where, "shuffle": shuffle}
    with (
        serve({"acts": store}, memory) as daemon,
        actfeed.Feed(
            "acts", server=daemon.address, batch_size=BATCH_SIZE, prefetch=0, **options
        ) as feed,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", ActfeedWarning)
        for _ in feed:
            pass
        return metric(daemon, "actfeed_read_bytes_total"), bool(caught)


@pytest.mark.parametrize(
    ("memory", "options"),
    [
        ("256MiB", {}),
        ("256MiB", {"where": "hash(row_id) < 0.1"}),
        ("256MiB", {"where": "hash(doc) < 0.3", "arrays": ["x", "doc"]}),
        ("4MiB", {"shuffle": "none"}),
        ("12MiB", {"shuffle": "global"}),
        ("12MiB", {"shuffle": {"rows": 2048, "block_rows": 32}}),
        ("3MiB", {"shuffle": WINDOW}),
        ("8MiB", {"shuffle": {"rows": 2048, "block_rows": 8}}),
        ("8MiB", {"shuffle": {"rows": 1024, "block_rows": 32}, "where": "hash(row_id) < 0.5"}),
    ],
)
def test_the_predicted_reads_are_those_of_a_real_daemon(acts, memory, options):
    predicted = plan(acts, "--memory", memory, *flags(**options))["read_bytes"]
    read, _ = served(acts, memory, **options)
    # By the end of an epoch, the daemon may have read ahead into the next.
    assert 0.9 <= read / predicted <= 1.2


@pytest.mark.parametrize("memory", ["12MiB", "3MiB"])
@pytest.mark.slow
def test_the_buffers_and_reads_of_many_ranks_are_predicted(acts, memory):
    facts = plan(acts, "--memory", memory, "--ranks=16", *flags(shuffle=WINDOW))
    options = {"batch_size": BATCH_SIZE, "shuffle": actfeed.Window(**WINDOW), "world_size": 16}
    with serve({"acts": acts}, memory) as daemon, contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=ActfeedWarning))
        feeds = [actfeed.Feed("acts", server=daemon.address, rank=r, **options) for r in range(16)]
        assert len(list(zip(*map(stack.enter_context, feeds), strict=True))) == facts["steps"]
        buffers = metric(daemon, "actfeed_memory_used_bytes", use="reserved")
        assert buffers == pytest.approx(facts["buffer_bytes"], rel=0.02)
        # Ranks that join one by one, and read-ahead, cost a few windows more.
        assert 0.9 <= metric(daemon, "actfeed_read_bytes_total") / facts["read_bytes"] <= 1.6


def test_a_layer_is_charged_for_the_layers_that_share_its_chunks(tmp_path):
    data = np.ones((2048, 4, 64), "f4")
    zarr.open_group(tmp_path / "a.zarr").create_array(
        "x", data=data, chunks=(64, 4, 64), compressors=None
    )
    facts = plan(tmp_path / "a.zarr", "--array", "x[1]")
    assert facts["read_bytes"] == 4 * facts["served_bytes"]
    assert served(tmp_path / "a.zarr", "64MiB", ["x[1]"])[0] == facts["read_bytes"]


@pytest.mark.parametrize("options", [{"shuffle": WINDOW}, {"where": "hash(row_id) < 0.4"}])
def test_the_memory_for_a_window_is_enough_and_not_much_more(acts, options):
    facts = plan(acts, *flags(**options))
    assert facts["least_memory"] < facts["window_memory"] <= facts["full_memory"]
    assert not served(acts, facts["window_memory"], **options)[1]
    assert served(acts, facts["window_memory"] * 3 // 4, **options)[1]


def test_the_least_memory_covers_a_filter(acts):
    least = plan(acts, "--where=doc < 2")["least_memory"]
    assert served(acts, least, where="doc < 2")[0]


def test_a_budget_that_the_daemon_refuses_is_refused(acts):
    least = plan(acts, "--shuffle=none")["least_memory"]
    assert served(acts, least, shuffle="none")[0]
    with pytest.raises(LimitError):
        served(acts, least * 9 // 10, shuffle="none")
    assert "raise --memory" in run_cli("plan", acts, "--memory", least * 9 // 10).err


def test_the_shuffle_and_the_mixing_are_those_of_the_feed(acts):
    facts = plan(acts, "--window-rows=2048", "--lanes=2", "--seed=3", "--documents=doc")
    window = actfeed.Window(rows=2048, lanes=2)
    with (
        serve({"acts": acts}) as daemon,
        actfeed.Feed(
            "acts", server=daemon.address, batch_size=BATCH_SIZE, shuffle=window, seed=3
        ) as feed,
    ):
        assert list(facts["shuffle"].values()) == ["window", *vars(feed.shuffle).values()]
        steps = [feed.row_ids(step) for step in range(facts["steps"])]
    for unit, rows in (("stretches", 1024), ("documents", 200)):
        actual = np.mean([len((ids // rows).unique()) for ids in steps])
        assert facts["mixing"][unit]["mean"] == pytest.approx(actual, rel=0.05)
    assert facts["mixing"]["documents"]["exact"] == pytest.approx(
        164 * (1 - math.exp(-BATCH_SIZE / 164)), rel=0.07
    )


def test_weights_count_in_the_memory_and_the_mixing(acts, tmp_path):
    copy = shutil.copytree(acts, tmp_path / "acts.zarr")
    actfeed.add_column(copy, "loss", np.float32(np.arange(ROWS) < 4000))
    facts = plan(copy, "--weights=loss", "--documents=doc")
    assert facts["least_memory"] > plan(copy)["least_memory"] + 8 * ROWS
    for unit, distinct in (("stretches", 4), ("documents", 20)):
        assert list(facts["mixing"][unit].values()) == pytest.approx([distinct] * 3, rel=0.01)


def test_no_activations_are_read(acts, tmp_path):
    copy = shutil.copytree(
        acts, tmp_path / "acts.zarr", ignore=lambda at, _: ["c"] * (at[-2:] == "/x")
    )
    assert run_cli("subset", copy, "some", "--where", "doc < 10").code == 0
    outcome = run_cli("plan", copy, "--subset=some", "--where=doc > 4", "--batch-size=100")
    assert not (copy / "x" / "c").exists()
    assert "1,000 of 32,768" in outcome.out
    assert "10 steps of 100 rows" in outcome.out


@pytest.mark.parametrize(("shuffle", "least", "most"), [("auto", 1, 1.01), ("global", 50, 64)])
def test_ten_billion_rows_are_planned_in_bounded_memory(tmp_path, shuffle, least, most):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**10, 768), chunks=(64, 768), dtype="f2")
    tracemalloc.start()
    try:
        facts = plan(tmp_path / "a.zarr", "--memory=64GiB", "--shuffle", shuffle)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    assert least <= round(facts["read_bytes"] / facts["served_bytes"], 3) <= most
    assert facts["mixing"]["stretches"]["exact"] == pytest.approx(BATCH_SIZE, rel=0.001)


def test_the_plot_is_a_picture(acts, tmp_path):
    assert run_cli("plan", acts, "--plot", tmp_path / "order.png").code == 0
    assert (tmp_path / "order.png").read_bytes().startswith(b"\x89PNG")
    assert "end it in .png" in run_cli("plan", acts, "--plot", tmp_path / "order").err
    assert "cannot write" in run_cli("plan", acts, "--plot", tmp_path / "no" / "a.svg").err


def test_a_plot_without_matplotlib_names_the_extra(acts, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "actfeed[plot]" in run_cli("plan", acts, "--plot", tmp_path / "a.png").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch-size=0"], "--batch-size (0)"),
        (["--batch-size=40000"], "larger than the 32,768 rows"),
        (["--array=y"], "'doc', 'row_id', 'x'"),
        (["--array=\udcff"], "has no array '\\udcff'"),
        (["--weights=loss"], "the columns are 'doc'"),
        (["--ranks=0"], "--ranks (0)"),
        (["--where=doc < 0"], "empty"),
        (["--shuffle=global", "--lanes=2"], "has no window"),
        (["--window-rows=0"], "--window-rows (0)"),
        (["--documents=x"], "one value a row"),
        (["--memory=lots"], "--memory ('lots')"),
    ],
)
def test_bad_options_are_named(acts, arguments, message):
    outcome = run_cli("plan", acts, *arguments)
    assert outcome.code == 1
    assert message in outcome.err
