"""Many commits cost no more than few, and every one of them stays valid."""

import collections
import json
import os
import shutil
import warnings

import numpy as np
import pytest
import zarr

import actfeed
from actfeed_proto.errors import CorruptDataError
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.verify import verify
from tests.daemons import serve
from tests.storage.write.helpers import (
    batch,
    commit_often,
    facts_at,
    linked_copy,
    read,
    with_listed_commits,
)
from tests.support import run_cli


def manifest_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["actfeed"]


@pytest.fixture(scope="module")
def paged(last_listed, tmp_path_factory):
    """2,120 commits: enough for small pages to be merged once, and for one to follow."""
    path = with_listed_commits(tmp_path_factory.mktemp("paged") / "s.zarr", 1970)
    return path, commit_often(path, 150)


def test_a_store_is_version_1_until_it_has_too_many_commits_to_list(last_listed, tmp_path):
    path = linked_copy(last_listed[0], tmp_path / "s")
    actfeed.add_column(path, "new", np.zeros(open_store(path).rows))
    manifest = manifest_of(path)
    assert (manifest["format_version"], len(manifest["commits"])) == (1, 1024)
    assert "pages" not in manifest
    with actfeed.Writer(path, "a") as writer:
        writer.append({**batch(np.arange(1)), "new": [0.0]}, lengths=[1])
    assert manifest_of(path)["format_version"] == 2


def test_an_append_after_an_older_manifest_is_restored_keeps_its_commits_moments(tmp_path):
    path = with_listed_commits(tmp_path / "s", 1010)
    facts = commit_often(path, 6)
    older = (path / "zarr.json").read_bytes()
    commit_often(path, 12)
    (path / "zarr.json").write_bytes(older)
    commit_often(path, 12)
    store = open_store(path)
    assert {rows: facts_at(store, rows) for rows in facts} == facts


def test_a_copy_says_of_every_commit_what_the_store_said_then(paged, tmp_path):
    path, facts = paged
    store = open_store(shutil.copytree(path, tmp_path / "copy"))
    assert {rows: facts_at(store, rows) for rows in facts} == facts
    assert sorted(set(store.commit_rows(10**6))) == [*range(1, 1970), *facts]
    assert store.commit_rows(100) == store.commit_rows(10**6)[2020:]
    between = next(rows for rows in range(1970, store.rows) if rows not in facts)
    assert store.identity(between) == facts[between + 1][0]
    assert list(verify(store)) == []


def test_a_store_that_was_opened_earlier_still_finds_its_commits(last_listed, tmp_path):
    path, facts = linked_copy(last_listed[0], tmp_path / "s"), last_listed[1]
    store = open_store(path)
    commit_often(path, 1)
    assert {rows: facts_at(store, rows) for rows in facts} == facts


def test_a_mask_and_a_state_from_an_early_commit_still_work(paged, tmp_path):
    path = linked_copy(paged[0], tmp_path / "s")
    mask = np.arange(open_store(path).rows) % 2 == 0
    with serve({"s": path}) as daemon:
        options = {"server": daemon.address, "arrays": "x", "batch_size": 50, "subset": mask}
        with actfeed.Feed("s", normalize="standardize", **options) as feed:
            state, before = feed.state_dict(), [rows.tolist() for rows in feed]
        commit_often(path, 70)
        with actfeed.Feed("s", normalize="standardize", **options) as feed:
            assert [rows.tolist() for rows in feed] == before
            feed.load_state_dict(state)
            assert [rows.tolist() for rows in feed] == before


def test_a_mask_fits_a_commit_that_is_too_old_to_be_listed_to_clients(tmp_path):
    path = with_listed_commits(tmp_path / "s", 70_000, items=False, shard_rows=8000)
    with actfeed.Writer(path, "a") as writer:
        writer.append(batch(np.array([70_000])))
    options = {"arrays": "id", "subset": np.arange(10) % 2 == 0, "shuffle": False}
    with serve({"s": path}) as daemon, actfeed.Feed("s", server=daemon.address, **options) as feed:
        assert [ids.tolist() for ids in feed] == [[0, 2, 4, 6, 8]]


def test_a_paged_store_has_few_files_and_zarr_reads_it_without_a_warning(paged):
    path = paged[0]
    bookkeeping = [f for f in path.rglob("*") if f.is_file() and "c" not in f.parts[-3:]]
    assert len(bookkeeping) < 50
    with warnings.catch_warnings(action="error"):
        members = dict(zarr.open_group(path, mode="r").members(max_depth=None))
    np.testing.assert_array_equal(members["x"][:], read(path, "x"))


@pytest.mark.slow
def test_a_commit_and_an_open_do_no_more_after_100_000_commits_than_after_100(
    tmp_path, monkeypatch
):
    counts = collections.Counter()

    def counted(name, amount):
        real = getattr(os, name)

        def call(*arguments, **keywords):
            result = real(*arguments, **keywords)
            counts[name] += amount(result)
            return result

        monkeypatch.setattr(os, name, call)

    def costs(commits):
        path = with_listed_commits(tmp_path / str(commits), commits, items=False, shard_rows=1000)
        with actfeed.Writer(path, "a") as writer:
            for step in range(65):
                if step == 1:  # The first commit has moved the listed ones to pages, once.
                    counts.clear()
                writer.append(batch(np.array([writer.num_rows])))
                writer.commit()
            committing = counts.copy()
        counts.clear()
        store = open_store(path)
        assert store.identity(store.rows).endswith(manifest_of(path)["commits"][-1][2])
        return committing, counts.copy()

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for name in ("writev", "preadv"):
        counted(name, int)
    for name in ("replace", "listdir", "scandir"):
        counted(name, lambda result: 1)
    for few, many in zip(costs(100), costs(100_100), strict=True):
        assert few["preadv"] > 0
        assert all(many[name] <= 1.05 * few[name] for name in many), (few, many)
        assert many["listdir"] == many["scandir"] == 0


def test_a_long_version_1_store_keeps_its_commits_when_it_is_appended_to(tmp_path):
    path = with_listed_commits(tmp_path / "s", 20_000, shard_rows=8000)
    before = open_store(path)
    commit_often(path, 2)
    after = open_store(path)
    assert len(manifest_of(path)["commits"]) <= 64
    assert after.commit_rows(10**6)[:20_000] == list(range(1, 20_001))
    for rows in [*range(1, 20_001, 7), 16_384, 16_385]:
        assert (after.identity(rows), after.items_at(rows)) == (before.identity(rows), rows)
    assert facts_at(after, 20_000) == facts_at(before, 20_000)


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_bad_page_is_named_and_never_believed(paged, tmp_path, fault):
    path = linked_copy(paged[0], tmp_path / "s")
    page = path / open_store(path).manifest.pages[0].key
    data = page.read_bytes()
    page.unlink()
    if fault == "damaged":
        page.write_bytes(b"\2" + data[1:])
    with pytest.raises(CorruptDataError, match=f"{page}.* is {fault}; restore"):
        open_store(path).identity(1)
    outcome = run_cli("verify", path)
    assert (outcome.code, str(page) in outcome.out) == (1, True)
    assert run_cli("convert", path, tmp_path / "new").code == 0
    assert read(tmp_path / "new", "id").tolist() == list(range(open_store(path).rows))


def test_verify_names_a_damaged_pack_of_moments(paged, tmp_path):
    path = linked_copy(paged[0], tmp_path / "s")
    pack = path / "x/gathered/31"
    data = pack.read_bytes()
    pack.unlink()
    assert list(verify(open_store(path))) == []
    pack.write_bytes(data[:100] + bytes([data[100] ^ 1]) + data[101:])
    assert [finding.file for finding in verify(open_store(path))] == [str(pack)]


def test_overwriting_a_paged_store_leaves_none_of_its_history(paged, tmp_path):
    path = linked_copy(paged[0], tmp_path / "s")
    with actfeed.Writer(path, "w") as writer:
        writer.append({"y": [1]})
    assert sorted(os.listdir(path)) == ["y", "zarr.json"]
    assert manifest_of(path)["format_version"] == 1
