"""Stores whose rows encode their own ids, so that a wrong gather shows."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

import actfeed
from actfeed_cli.main import main


def rows_for(ids, width=16):
    """The float32 rows that `write_store` puts at these ids."""
    ids = np.asarray(ids, np.int64)[:, None]
    return np.where(np.arange(width) % 2, ids * 31 % 1009 + np.arange(width), ids).astype("f4")


def write_store(path, rows=1000, width=16, *, mode="x", **options):
    """Add `rows` rows of `x` (see `rows_for`) and `token` (the row id modulo 997)."""
    if mode != "a" or not Path(path, "zarr.json").exists():  # A store keeps its own layout.
        options = {"chunk_rows": 16, "shard_rows": 4096, **options}
    with actfeed.Writer(path, mode, **options) as writer:
        ids = np.arange(writer.num_rows, writer.num_rows + rows)
        writer.append({"x": rows_for(ids, width), "token": (ids % 997).astype(np.int32)})
    return path


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run_cli(*arguments):
    """Run the `actfeed` command in this process."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return Outcome(code, out.getvalue(), err.getvalue())


def ids_of(batches):
    """The row ids of each batch of `x` and `row_id`, once its rows are found to be right."""
    listed = []
    for batch in batches:
        rows = batch["x"].numpy()
        np.testing.assert_array_equal(rows, rows_for(batch["row_id"], rows.shape[1]))
        listed.append(batch["row_id"].tolist())
    return listed
