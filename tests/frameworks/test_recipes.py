import numpy as np
import pytest

import actfeed
from tests.frameworks.recipe import run_on_two_ranks
from tests.support import rows_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def acts(tmp_path):
    ids = np.arange(50_000)  # The recipes' 30 steps reach a third epoch.
    with actfeed.Writer(tmp_path / "acts.zarr") as writer:
        writer.append({"resid": rows_for(ids, 2), "doc": ids // 100})
    return tmp_path / "acts.zarr"


@pytest.mark.parametrize(
    ("library", "word", "where"),
    [
        ("accelerate", "Accelerator", None),
        ("accelerate", "FeedTrainer", None),
        ("lightning", "LightningModule", "hash(doc) >= 0.1"),
        ("torchdata", "StatefulDataLoader", None),
    ],
)
def test_a_recipe_gives_every_row_and_resumes_on_two_processes(acts, library, word, where):
    pytest.importorskip(library)
    with actfeed.Feed(acts, where=where) as feed:
        expected = [feed.row_ids(step).tolist() for step in range(30)]
    trained, validated = run_on_two_ranks(word, acts.parent, 17)
    assert trained == expected[:17]
    assert run_on_two_ranks(word, acts.parent)[0] == expected[15:]
    if library == "lightning":
        with actfeed.Feed(acts, arrays="row_id", where="hash(doc) < 0.1") as feed:
            whole = [ids.tolist() for ids in feed]
        assert validated == whole[:2] + whole
