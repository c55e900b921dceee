"""A store with pages of commits opens in every later release, at each of its commits.

The first release wrote its first 1,000 commits, and saved the states of those. Nothing under
`format-2/` may ever be changed or written again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import actfeed
from actfeed_storage.derived.moments import cached_moments
from actfeed_storage.order.selection import Prefix
from actfeed_storage.read.opening import open_store
from tests.daemons import serve
from tests.support import run_cli

SAVED = Path(__file__).parent / "format-2"
CASES = json.loads((SAVED / "feeds.json").read_text())


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(SAVED / "paged.zarr", tmp_path / "copy.zarr")


@pytest.mark.parametrize("name", CASES)
def test_a_saved_state_gives_its_batches_after_another_append(path, name):
    case = CASES[name]
    with actfeed.Writer(path, "a") as writer:
        writer.append({"resid": np.ones((3, 2), np.float16)}, lengths=[3])
    options = {"arrays": ["resid", "row_id"], "store_rows": case["store_rows"], **case["options"]}
    with serve({"s": path}) as daemon, actfeed.Feed("s", server=daemon.address, **options) as feed:
        assert feed.fingerprint == case["fingerprint"]
        if "scale" in case:
            assert feed.factors["resid"].scale.tolist() == case["scale"]
        feed.load_state_dict(case["state"])
        ids = [batch["row_id"] for batch in feed.iter_steps(2)]
        assert [getattr(each, "feats", each).tolist() for each in ids] == case["next"]


def test_it_is_whole_and_has_the_moments_of_its_later_commits(path):
    assert run_cli("verify", path).code == 0
    store = open_store(path)
    counts = store.commit_rows(2000)
    assert counts == np.cumsum([1, 2] * 550).tolist()
    values = store.reader("resid").read_rows(0, store.rows).astype(np.float64)
    for rows in counts[999:]:
        moments = cached_moments(store, "resid", rows, Prefix(rows))
        np.testing.assert_allclose(moments.mean, values[:rows].mean(0))
