import json

import numpy as np
import pytest

import actfeed
from actfeed_storage.derived.moments import compute_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from tests.support import run_cli


@pytest.fixture(autouse=True)
def _user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "s.zarr"
    provenance = {"model": {"name": "[bold]gpt\x1b[2J"}, "hooks": ["h.3"]}
    with actfeed.Writer(path, provenance=provenance) as writer:
        rows = {"resid": np.full((1200, 4), 1.5, "f2"), "token": np.arange(1200)}
        writer.append(rows, lengths=[1000, 200])
    compute_moments(open_store(path), "resid", 1200, Prefix(1200))
    run_cli("subset", path, "early", "--where", "token < 100")
    return path


def facts_of(path):
    return json.loads(run_cli("info", path, "--json").out, parse_constant=pytest.fail)


def test_json_describes_the_store(path):
    facts = facts_of(path)
    assert [facts[key] for key in ("rows", "items", "bytes", "finished")] == [1200, 2, 19200, True]
    assert [(a["name"], a["dtype"], a["shape"], a["mean_norm"]) for a in facts["arrays"]] == [
        ("resid", "float16", [1200, 4], 3),
        ("token", "int64", [1200], None),
    ]
    assert facts["subsets"] == [
        {"name": "early", "rows": 100, "store_rows": 1200, "where": "token < 100"}
    ]
    assert facts["provenance"]["model"] == {"name": "[bold]gpt\x1b[2J"}


def test_the_tables_show_users_text_as_text(path):
    lines = [" ".join(line.split()) for line in run_cli("info", path).out.splitlines()]
    assert {
        "Rows 1,200 in 2 items",
        "Shuffle global",
        "resid float16 [1200, 4] 9.4 KiB 16,384 3",
        "early 100 1,200 token < 100",
        r"model.name [bold]gpt\x1b[2J",
    } <= set(lines)


def test_a_store_with_no_commit_yet_is_shown_as_unfinished(tmp_path):
    with actfeed.Writer(tmp_path / "s.zarr"):
        assert "unfinished" in run_cli("info", tmp_path / "s.zarr").out
        assert facts_of(tmp_path / "s.zarr")["arrays"] == []


def test_norms_that_are_not_finite_leave_the_json_valid(tmp_path):
    with actfeed.Writer(tmp_path / "s.zarr", allow_nonfinite=True) as writer:
        writer.append(np.full((2, 2), np.nan))
    compute_moments(open_store(tmp_path / "s.zarr"), "activations", 2, Prefix(2))
    assert facts_of(tmp_path / "s.zarr")["arrays"][0]["mean_norm"] is None


def test_a_damaged_subset_index_does_not_hide_the_rest(path):
    (path / "_actfeed/subsets/files/index.json").write_text("{")
    outcome = run_cli("info", path)
    assert (outcome.code, "resid" in outcome.out, "index.json" in outcome.err) == (0, True, True)


def test_a_missing_store_is_an_error(tmp_path):
    outcome = run_cli("info", tmp_path / "nothing")
    assert (outcome.code, "nothing" in outcome.err) == (1, True)
