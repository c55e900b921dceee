import os

import pytest
import zarr

from actfeed_storage.derived.subsets import subset_info
from actfeed_storage.read.opening import open_store
from tests.storage.zarrs import numbered, write_array
from tests.support import run_cli, write_store


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_bad_chunk_is_listed_with_its_rows(tmp_path, compression):
    path = write_store(tmp_path / "s", 250, 256, shard_rows=64, compression=compression)
    code, out, _ = run_cli("verify", path)
    assert (code, out.endswith(" chunks checked, 0 bad\n")) == (0, True)
    flip(path / "x/c/0/0", 20)
    (path / "x/c/3/0").unlink()
    flip(path / "token/c/1", 2)
    code, out, _ = run_cli("verify", path)
    assert code == 1
    first, second, third, summary = out.splitlines()
    assert first == f"{path}/x/c/0/0: array 'x', rows 0 to 15: fails its checksum"
    assert second == f"{path}/x/c/3/0: array 'x', rows 192 to 249: is missing"
    assert third.startswith(f"{path}/token/c/1: array 'token', rows 64 to ")
    assert summary.endswith(" 6 bad")


def test_damage_that_only_other_zarr_readers_would_meet_is_listed(tmp_path):
    path = write_store(tmp_path / "s", 100, shard_rows=64)
    flip(path / "x/c/1/0", -10)
    os.truncate(path / "token/zarr.json", 10)
    code, out, _ = run_cli("verify", path)
    assert code == 1
    assert "x/c/1/0: array 'x', rows 64 to 99: has a damaged or missing shard index" in out
    assert "token/zarr.json: array 'token': is missing, damaged" in out


def test_a_lost_subset_is_listed(tmp_path):
    path = write_store(tmp_path / "s", 100)
    run_cli("subset", path, "late", "--where", "token > 50")
    assert run_cli("verify", path).code == 0
    (file,) = path.rglob(subset_info(open_store(path), "late").digest)
    file.unlink()
    code, out, _ = run_cli("verify", path)
    assert (code, "which holds subset 'late', is damaged or missing" in out) == (1, True)


def test_other_programs_arrays_of_every_length_are_checked(tmp_path):
    write_array(tmp_path, numbered((10, 4)), (4, 2), "acts")
    write_array(tmp_path, numbered((3,)), (3,), "mean")
    zarr.create_array(str(tmp_path), name="text", shape=(10,), dtype=str)
    (tmp_path / "acts/c/1/1").unlink()
    code, out, err = run_cli("verify", tmp_path, "--missing-chunks", "fill")
    assert (code, out) == (0, "4 chunks checked, 0 bad; arrays not checked: 1\n")
    assert "not checked: array 'text' has the type" in err
    os.truncate(tmp_path / "mean/c/0", 5)
    code, out, _ = run_cli("verify", tmp_path)
    assert code == 1
    assert "acts/c/1/1: array 'acts', rows 4 to 7: is missing" in out
    assert "mean/c/0: array 'mean', rows 0 to 2: is cut short" in out


def test_a_file_that_cannot_be_read_does_not_end_the_check(tmp_path):
    write_array(tmp_path, numbered((8, 4)), (4, 4))
    (tmp_path / "c/0/0").unlink()
    (tmp_path / "c/0/0").symlink_to("0")
    code, out, _ = run_cli("verify", tmp_path)
    assert code == 1
    assert f"rows 0 to 3: cannot read {tmp_path}/c/0/0" in out
    assert out.endswith("2 chunks checked, 1 bad\n")


def test_a_path_stays_text_and_a_missing_store_is_an_error(tmp_path):
    path = write_store(tmp_path / "[red]\x1b[2J", 10)
    (path / "x/c/0/0").unlink()
    assert r"[red]\x1b[2J/x/c/0/0" in run_cli("verify", path).out
    code, _, err = run_cli("verify", tmp_path / "nothing")
    assert (code, "there is no store" in err) == (1, True)
