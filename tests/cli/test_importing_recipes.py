"""The commands of docs/importing.md."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actfeed_storage.base.dtypes import DTYPES
from tests.recipes import recipes
from tests.support import run_cli, write_store
from tests.tiny_models import read_store


def test_each_command_gives_its_sources_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.arange(24, dtype="f4").reshape(2, 3, 4)
    datasets.Dataset.from_dict({"resid": x}).save_to_disk("saelens-cache")
    for day, part in (("monday", x), ("tuesday", -x)):
        (tmp_path / day).mkdir()
        np.save(f"{day}/part-0.npy", part)
    for name in ("wiki.zarr", "code.zarr"):
        write_store(name, 5)
    np.save("bits.npy", x.astype(DTYPES["bfloat16"]).view("i2"))
    table = {"hidden_states": x.tolist(), "label": [7, 8], "score": [None, 1]}
    pq.write_table(pa.table(table), "hidden.parquet")
    (raw := np.random.default_rng(0).random((2, 128, 768)).astype("f2")).tofile("acts.dat")
    rows = x.reshape(6, 4)
    expected = {
        "acts.zarr": ("resid", rows),
        "both.zarr": ("activations", np.concatenate([rows, -rows])),
        "bfloat16.zarr": ("activations", rows),
        "hidden.zarr": ("label", [7, 7, 7, 8, 8, 8]),
        "raw.zarr": ("activations", raw.reshape(256, 768)),
    }

    for arguments in (*recipes("importing.md", "import"), *recipes("importing.md", "convert")):
        outcome = run_cli(*arguments)
        assert outcome.code == 0, outcome.err

    for store, (name, values) in expected.items():
        np.testing.assert_array_equal(read_store(store)[name].astype("f4"), values)
    assert sorted(read_store("train.zarr")["source_row"]) == [1, 2, 4, 5]
    assert sorted(read_store("mixed.zarr")["source_store"]) == [0] * 5 + [1] * 5
