"""The manual's budget for a 7B model is what `actfeed plan` says."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import actfeed
from actfeed_storage.base.sizes import format_size
from tests.docs import ROOT
from tests.support import run_cli

TOKENS = 10**9


@pytest.mark.parametrize("bits", [16, 8, 6, 4])
def test_a_row_of_the_table(tmp_path, bits):
    with actfeed.Writer(tmp_path, quantize=None if bits == 16 else bits) as writer:
        writer.append(np.zeros((1, 4096), ml_dtypes.bfloat16))
    group = json.loads((tmp_path / "zarr.json").read_text())
    manifest = group["attributes"]["actfeed"]
    manifest["rows"] = manifest["commits"][0][0] = TOKENS  # A plan reads none of them.
    (tmp_path / "zarr.json").write_text(json.dumps(group))
    default, wide = (
        json.loads(
            run_cli("plan", tmp_path, "--ranks", 8, "--memory", "32GiB", "--json", *more).out
        )
        for more in ([], ["--window-rows", 1 << 20])
    )
    size = default["served_bytes"]
    cells = [bits, f"{size // TOKENS:,}", f"{size / 1e12:.1f} TB"]
    cells.append(f"{default['shuffle']['window_rows']:,}")
    for plan in (default, wide):
        stretches = plan["mixing"]["stretches"]
        cells += [format_size(plan["full_memory"]), f"{stretches['mean'] / stretches['exact']:.2f}"]
    row = re.search(rf"^\| {bits} \| (.*) \|$", (ROOT / "docs/choosing.md").read_text(), re.M)
    assert [bits, *row[1].split(" | ")] == cells
