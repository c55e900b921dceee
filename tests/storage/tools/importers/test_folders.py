"""Labels beside activations, a file for each prompt, and files with no header."""

import json

import numpy as np
import pytest
import torch

from actfeed_proto.errors import InvalidArgumentError, StorageError
from actfeed_storage.base.dtypes import DTYPES
from tests.storage.tools.importers.helpers import save, tensor, values


@pytest.mark.parametrize("one_for_all", [False, True])
@pytest.mark.parametrize("shape", [(6,), (6, 2)])
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_labels_beside_activations_become_a_column(source, imported, one_for_all, shape, suffix):
    x, y = values(6, 2, 4), np.arange(np.prod(shape)).reshape(shape)
    for number, part in ((2, np.s_[:4]), (10, np.s_[4:])):
        (np.save if suffix == ".npy" else np.savez)(source / f"X_{number}{suffix}", x[part])
        np.save(source / "y.npy", y) if one_for_all else np.save(source / f"y_{number}", y[part])
    got = imported(source)
    np.testing.assert_array_equal(got["activations"], values(12, 4))
    assert got["y"].tolist() == np.repeat(y, 12 // y.size).tolist()


def test_labels_that_do_not_add_up_are_refused(source, imported):
    for number in range(2):
        np.save(source / f"acts_{number}.npy", values(5, 4))
    np.save(source / "labels.npy", np.arange(9))
    with pytest.raises(InvalidArgumentError, match=r"labels.npy has 9 entries and they have 10"):
        imported(source)


def test_a_container_beside_tensor_files_is_left_out(source, imported, notes):
    np.save(source / "acts.npy", values(5, 4))
    np.savez(source / "pca.npz", values(3, 4))
    (source / "texts.parquet").touch()
    np.testing.assert_array_equal(imported(source)["activations"], values(5, 4))
    assert [note.partition(": ")[2] for note in notes] == ["'pca.npz', 'texts.parquet'"]


@pytest.mark.parametrize("layers", [False, True])
def test_each_of_vllms_files_is_a_sequence(source, imported, notes, layers):
    x = tensor(10, 3, 4)
    for name, (start, stop) in {"a1-0": (0, 3), "b-7f": (3, 4), "c": (4, 4), "d": (4, 10)}.items():
        tensors = {"hidden_states": x[start:stop], "token_ids": torch.arange(start, stop)}
        tensors |= {"loss_mask": torch.ones(stop - start)} if layers else {}
        save(tensors, source / f"cmpl-{name}.safetensors")
    got = imported(source, layers=layers)
    np.testing.assert_array_equal(
        got["hidden_states_2"] if layers else got["hidden_states"][:, 2], x[:, 2]
    )
    assert (got["token"].tolist(), got[None]) == (list(range(10)), [3, 4, 10])
    assert got["doc"].tolist() == [0, 0, 0, 1, 3, 3, 3, 3, 3, 3]
    assert got["position"].tolist() == [0, 1, 2, 0, 0, 1, 2, 3, 4, 5]
    assert notes == ["each file is read as one sequence, as vLLM saves a prompt"]


def test_raw_files_take_their_type_and_shape_from_the_options(source, imported, notes):
    x = (values(5, 2, 4) / 7).astype(DTYPES["bfloat16"])
    for number, part in enumerate((x[:3], x[3:])):
        part.tofile(source / f"acts{number}.dat")
    np.arange(16).tofile(source / "labels.dat")
    np.save(source / "tokens.npy", np.arange(10).reshape(5, 2))
    with pytest.raises(InvalidArgumentError, match=r"no header, give its type with view_as="):
        imported(source)
    with pytest.raises(InvalidArgumentError, match="does not say its type"):
        imported(source, raw_shape=(2, 4))
    with pytest.raises(InvalidArgumentError, match="48 bytes, which is not a multiple of the 10"):
        imported(source, raw_shape=(5,), view_as="bfloat16")
    with pytest.raises(InvalidArgumentError, match="has a header of its own"):
        imported(source / "tokens.npy", raw_shape=(4,), view_as="bfloat16")
    got = imported(source, raw_shape=(2, 4), view_as="bfloat16")
    assert (got["activations"].dtype, got["activations"].tobytes()) == (x.dtype, x.tobytes())
    assert (got["token"].tolist(), got[None]) == (list(range(10)), [2, 4, 6, 8, 10])
    assert [note.partition(": ")[2] for note in notes] == ["'labels.dat'"]


def write_crosscoder(root, **changes):
    """Two hooks of nine rows, in shards of five and four."""
    x = (values(9, 4) / 7).astype(DTYPES["bfloat16"])
    config = {"total_size": 9, "shard_count": 2, "d_model": 4, "shuffle_shards": False}
    config |= {"store_tokens": True, "store_sequence_ranges": True} | changes
    for hook, rows, dtype in (("a_out", x, "torch.bfloat16"), ("b_out", -x.astype("f4"), None)):
        (root / hook).mkdir()
        (root / hook / "config.json").write_text(json.dumps(config))
        torch.save(torch.zeros(4), root / hook / "mean.pt")
        for number, part in enumerate((rows[:5], rows[5:])):
            part.tofile(root / hook / f"shard_{number}.memmap")
            meta = {"shape": part.shape} | ({"dtype": dtype} if dtype else {})
            (root / hook / f"shard_{number}.meta").write_text(json.dumps(meta))
    torch.save(torch.arange(9), root / "tokens.pt")
    torch.save(torch.tensor([0, 2, 5, 5, 6, 9]), root / "sequence_ranges.pt")
    return x


@pytest.mark.parametrize("folder", ["", "a_out"])
def test_crosscoder_shards_keep_their_tokens_and_sequences(source, imported, notes, folder):
    x = write_crosscoder(source)
    got = imported(source / folder)
    assert (got["a_out"].dtype, got["a_out"].tobytes()) == (x.dtype, x.tobytes())
    if not folder:
        np.testing.assert_array_equal(got["b_out"], -x.astype("f4"), strict=True)
    assert (got["token"].tolist(), got[None], notes) == (list(range(9)), [2, 5, 6, 9], [])
    assert got["doc"].tolist() == [0, 0, 1, 1, 1, 3, 4, 4, 4]
    assert got["position"].tolist() == [0, 1, 0, 1, 2, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "damage", "message"),
    [
        ({"shuffle_shards": True}, None, "each shuffled in an order of their own"),
        ({"total_size": 11}, None, "holds 9 rows, but its metadata counts 11"),
        ({"shard_count": 3}, None, "shard_2.meta"),
        ({"shard_count": "2"}, None, "no whole number under 'shard_count'"),
        ({}, "a_out/shard_1.memmap", "has 6 bytes, but shard_1.meta describes 32"),
        ({}, "tokens.pt", "3 ids for 9 rows"),
        ({}, "sequence_ranges.pt", "do not divide"),
    ],
)
def test_a_crosscoder_cache_that_does_not_fit_is_refused(
    source, imported, changes, damage, message
):
    write_crosscoder(source, **changes)
    if damage and damage.endswith(".pt"):
        torch.save(torch.tensor([0, 4, 9]), source / damage)
    elif damage:
        (source / damage).write_bytes(bytes(6))
    with pytest.raises((InvalidArgumentError, StorageError), match=message):
        imported(source)


def test_a_file_with_fewer_batch_axes_holds_further_rows_and_no_labels(source, imported):
    np.save(source / "train.npy", values(2, 2, 3, 8))
    np.save(source / "val.npy", values(2, 2, 8, start=12))
    np.testing.assert_array_equal(imported(source)["activations"], values(16, 8))


def test_an_archive_beside_npy_activations_is_not_their_mask(source, imported, notes):
    np.save(source / "acts.npy", values(2, 3, 8))
    np.savez(source / "mask.npz", np.eye(2, 3))
    np.testing.assert_array_equal(imported(source)["activations"], values(6, 8))
    assert any("'mask.npz'" in note for note in notes)
