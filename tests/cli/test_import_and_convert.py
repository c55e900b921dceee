import os
import subprocess
import sys

import numpy as np
import pytest

from actfeed_storage.read.opening import open_store
from tests.support import rows_for, run_cli, write_store

LAYOUT = ("--chunk-rows", 8, "--shard-rows", 64)

# Runs the command, killed at a chosen rename if one is named, and reports on the process.
PROBE = """
import atexit, itertools, os, re, signal, sys
from actfeed_cli.main import main

suffix, fatal, renames = os.environ["KILL_SUFFIX"], int(os.environ["KILL_AT"]), itertools.count(1)

def audit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(suffix) and next(renames) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

@atexit.register
def report():
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    print("torch" in sys.modules, peak)

os.fsync = os.fstat  # A kill loses nothing that is in the page cache.
sys.addaudithook(audit)
main(sys.argv[1:])
"""


def probe(*arguments, kill=("", 0)):
    environment = {**os.environ, "KILL_SUFFIX": kill[0], "KILL_AT": str(kill[1])}
    command = [sys.executable, "-c", PROBE, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == (-9 if kill[1] else 0), done.stderr
    return done.stdout.split()[-2:]


def torchrun(*commands):
    """Run each command on two ranks, in one launch because a launch takes seconds."""
    script = "".join(
        f"with suppress(SystemExit): main({list(map(str, command))!r})\n" for command in commands
    )
    script = "import os; os.fsync = os.fstat\n" + script
    script = "from contextlib import suppress; from actfeed_cli.main import main\n" + script
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    launch += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", sys.executable, "-c", script]
    done = subprocess.run(launch, capture_output=True, text=True)
    assert (done.returncode, "error:" in done.stderr) == (0, False), done.stderr
    return done.stdout


def contents(path):
    store = open_store(path)
    assert store.finished
    arrays = {name: store.reader(name).read_rows(0, store.rows).tolist() for name in store.arrays}
    return arrays, store.item_ends(store.items).tolist() if store.items else None


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    for index, part in enumerate(rows_for(range(1500)).reshape(3, 50, 10, 16)):
        np.save(tmp_path / "files" / f"{index}.npy", part)
    return tmp_path / "files"


def test_import_reports_what_it_made_and_keeps_names_as_text(tmp_path, files):
    outcome = run_cli("import", files, tmp_path / "[red]\x1b.zarr", "--dtype", "float16")
    assert outcome.code == 0
    assert "[red]\\x1b.zarr holds 1,500 rows in 150 items of 'activations'" in outcome.out
    assert "note: " in outcome.err
    assert "1500/1500" in outcome.err
    assert open_store(tmp_path / "[red]\x1b.zarr").arrays["activations"].dtype == "float16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("import absent out", "there is nothing at"),
        ("import in.zarr out", "actfeed convert"),
        ("import files in.zarr", "--overwrite"),
        ("import files files", "not a store that actfeed wrote"),
        ("import files out --dtype int8", "floating-point"),
        ("convert in.zarr out --seed 3", "add --shuffle"),
        ("convert in.zarr out --array y", "no array 'y'"),
        ("convert in.zarr out --subset train", "no subset 'train'"),
        ("convert in.zarr out --memory lots", "--memory"),
        ("convert in.zarr out --compression gzip", "zstd"),
    ],
)
def test_mistakes_get_a_message(tmp_path, files, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_store("in.zarr", 10)
    outcome = run_cli(*arguments.split())
    assert (outcome.code, (tmp_path / "out").exists()) == (1, False)
    assert message in outcome.err


@pytest.mark.slow
def test_killed_commands_resume_under_two_ranks_to_the_same_stores(tmp_path, files, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("import", files, "in.zarr", *LAYOUT)
    importing = ("import", files, "imported.zarr", *LAYOUT)
    probe(*importing, kill=("imported.zarr/zarr.json", 5))
    assert 0 < open_store("imported.zarr").rows < 1500

    settings = ("--shuffle", "--seed", 5, "--where", "position > 0", *LAYOUT)
    run_cli("convert", "in.zarr", "whole.zarr", *settings)
    shuffling = ("convert", "in.zarr", "out.zarr", *settings, "--memory", "32KiB")
    probe(*shuffling, kill=(".run", 4))
    probe(*shuffling, kill=("out.zarr/zarr.json", 5))
    assert 0 < open_store("out.zarr").rows < 1350
    for run in sorted(tmp_path.glob("out.zarr.shuffle/*.run"))[:5]:
        run.unlink()  # So that both ranks have runs to write.

    assert torchrun(importing, shuffling).count(" holds ") == 2
    assert contents("imported.zarr") == contents("in.zarr")
    assert contents("out.zarr") == contents("whole.zarr")
    assert not (tmp_path / "out.zarr.shuffle").exists()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_source_and_npy_needs_no_torch(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (80_000, 1024)).flush()
    loaded, peak = probe("import", tmp_path / "big.npy", tmp_path / "a.zarr")
    assert (loaded, int(peak) < 280_000) == ("False", True)
    arguments = (tmp_path / "a.zarr", tmp_path / "b.zarr", "--shuffle", "--memory", "64MiB")
    loaded, peak = probe("convert", *arguments)
    assert (loaded, int(peak) < 200_000) == ("False", True)
    for file in tmp_path.rglob("*"):
        if file.is_file():
            file.unlink()


def test_the_flags_that_an_import_suggests_choose_hooks_and_drop_padding(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("mlp_in", "mlp_out"):
        np.save(source / f"{name}.npy", np.ones((2, 4, 8), "f4"))
    np.save(source / "tokens.npy", np.array([[0, 0, 0, 5], [5, 6, 7, 8]]))
    command = ("import", source, tmp_path / "out", "--overwrite")
    assert "--join numbered" in run_cli(*command).err
    assert "--pad-token and --pad-left" in run_cli(*command, "--join", "none").err
    done = run_cli(*command, "--join", "none", "--array", "mlp_out", "--pad-token", 0, "--pad-left")
    assert "5 rows in 2 items of 'doc', 'mlp_out', 'norm', 'position', 'token'" in done.out


def test_row_ids_are_not_an_array_to_copy(store, tmp_path):
    outcome = run_cli("convert", store, tmp_path / "copy", "--array", "x", "--array", "row_id")
    assert outcome.code
    assert "'row_id' is not stored" in outcome.err
