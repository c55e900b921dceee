"""Quantised stores give the same bits in every later release.

Nothing under `quantized-2/` may ever be changed or written again.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import actfeed
from tests.daemons import serve
from tests.quantized import assert_same_bits, read
from tests.support import run_cli

SAVED = Path(__file__).parent / "quantized-2"
CASES = json.loads((SAVED / "feeds.json").read_text())


@pytest.mark.filterwarnings("ignore:.*of its variance at 4 bits")
@pytest.mark.parametrize("name", CASES)
def test_it_keeps_its_values_and_its_saved_state_after_another_append(tmp_path, name):
    path, case = shutil.copytree(SAVED / name, tmp_path / name), CASES[name]
    rows = read(path)
    assert (rows.dtype.name, list(rows.shape)) == (case["dtype"], case["shape"])
    assert hashlib.sha256(rows.tobytes()).hexdigest() == case["sha256"]
    with actfeed.Writer(path, "a") as writer:
        writer.append({"x": rows[:3], "token": np.arange(3)})
    assert run_cli("verify", path).code == 0
    options = {"arrays": ["x", "row_id"], "batch_size": 12, "seed": 3, "store_rows": len(rows)}
    with serve({"s": path}) as daemon:
        for transport in ("shm", "tcp"):
            with actfeed.NumpyFeed(
                "s", server=daemon.address, transport=transport, **options
            ) as feed:
                feed.load_state_dict(case["state"])
                for batch, ids in zip(feed.iter_steps(2), case["next"], strict=True):
                    assert batch["row_id"].tolist() == ids
                    assert_same_bits(batch["x"], rows[ids])
