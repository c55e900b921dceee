import json

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_storage.derived.moments import compute_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.server.calls import token_of, write_tokens
from tests.server.certificates import Authority
from tests.support import run_cli, write_store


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


@pytest.fixture
def folder(path):
    """Beside `path`: an unfinished store, another program's, a broken one, and what is no store."""
    folder = path.parent
    zarr.create_array(folder / "other", data=np.ones((7, 3), "f4"))
    write_store(folder / ".copy.zarr", 1)
    (folder / "broken.zarr").mkdir()
    (folder / "broken.zarr/zarr.json").write_text("{")
    (folder / "notes.txt").touch()
    with actfeed.Writer(folder / "[red]live.zarr") as writer:
        writer.append({"role": ["user", "\x1b[2J"]})
        writer.commit()
        yield folder


def facts_of(*arguments):
    return json.loads(run_cli("info", *arguments, "--json").out, parse_constant=pytest.fail)


def lines_of(*arguments):
    return [" ".join(line.split()) for line in run_cli("info", *arguments).out.splitlines()]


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
    assert {
        "Rows 1,200 in 2 items",
        "Shuffle global",
        "resid float16 [1200, 4] 9.4 KiB 16,384 3",
        "early 100 1,200 token < 100",
        r"model.name [bold]gpt\x1b[2J",
    } <= set(lines_of(path))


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


def test_named_values_are_shown(folder):
    assert r'role ["user", "\u001b[2J"]' in lines_of(folder / "[red]live.zarr")
    assert facts_of(folder / "[red]live.zarr")["arrays"][0]["names"] == ["user", "\x1b[2J"]


def test_a_folders_stores_are_listed(folder, path):
    facts = facts_of(folder)
    assert [store["name"] for store in facts["stores"]] == ["[red]live.zarr", "other", "s.zarr"]
    assert facts["stores"][2] == {"name": "s.zarr", **facts_of(path)}
    assert list(facts["unreadable"]) == ["broken.zarr"]
    assert {
        "Stores 4",
        "[red]live.zarr 2 4 B unfinished role int16 []",
        "s.zarr 1,200 18.8 KiB finished resid float16 [4] and 1 more",
    } <= set(lines_of(folder))
    assert any(line.startswith("broken.zarr") and "damaged" in line for line in lines_of(folder))


def test_a_daemons_stores_are_listed_and_shown(folder, path):
    with serve({}, folders=(("", folder),)) as daemon:
        server = "--server", daemon.address
        facts, one, local = facts_of(*server), facts_of("s", *server), facts_of(path)
        assert [store["name"] for store in facts["stores"]] == ["[red]live", "other", "s"]
        assert facts["stores"][0]["arrays"][0]["names"] == ["user", "\x1b[2J"]
        assert list(facts["unreadable"]) == ["broken"]
        for key in ("rows", "items", "finished", "provenance"):
            assert facts["stores"][2][key] == one[key] == local[key]
        assert "s 1,200 finished resid float16 [4] and 1 more" in lines_of(*server)
        shown = {"Rows 1,200 in 2 items", "resid float16 [1200, 4]", r"model.name [bold]gpt\x1b[2J"}
        assert shown <= set(lines_of("s", *server))
        assert "serves no store named 'typo'" in run_cli("info", "typo", *server).err
    outcome = run_cli("info", *server, "--timeout", 0.1)
    assert (outcome.code, "check --server" in outcome.err) == (1, True)


def test_a_guarded_daemon_lists_what_the_token_may_read(path, tmp_path, monkeypatch):
    lab = Authority(tmp_path, "lab")
    (cert, key), own = lab.issue("daemon", "DNS:store.test"), lab.issue("user")
    tokens = write_tokens(tmp_path / "tokens.toml", guest=["open"])
    guards = {"tls_cert": cert, "tls_key": key, "tls_client_ca": lab.cert, "tokens": tokens}
    with serve({"open": path, "embargoed": path}, **guards) as daemon:
        flags = ["--server", daemon.address, "--tls-server-name", "store.test"]
        flags += ["--tls-ca", lab.cert, "--tls-cert", own[0], "--tls-key", own[1]]
        assert "ACTFEED_TOKEN" in run_cli("info", *flags).err
        monkeypatch.setenv("ACTFEED_TOKEN", token_of("guest"))
        facts = facts_of(*flags)
    assert ([store["name"] for store in facts["stores"]], facts["unreadable"]) == (["open"], {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a store, a folder of stores, or a daemon"),
        ([".", "--tls"], "name it with --server"),
        (["--server", ""], "must be an address"),
    ],
)
def test_arguments_that_name_nothing_are_refused(arguments, message):
    outcome = run_cli("info", *arguments)
    assert (outcome.code, message in outcome.err) == (1, True)
