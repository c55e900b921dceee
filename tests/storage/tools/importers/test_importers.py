import json
import os
import pickle

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from actfeed._core.arrays import to_numpy
from actfeed._torch.files import load_torch_file
from actfeed_proto.errors import (
    ActfeedWarning,
    InvalidArgumentError,
    StorageError,
    StoreExistsError,
)
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.importers.importing import import_store
from actfeed_storage.tools.importers.inputs import Join, Settings
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.rows import WriteOptions
from tests.storage.tools.importers.helpers import Trap, save, tensor, values
from tests.support import rows_for


@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_npy_rows_arrive_with_their_norms_in_any_order_of_bytes(source, imported, stored):
    np.save(source / "a.npy", stored(values(50, 6)))
    got = imported(source / "a.npy")
    assert got.keys() == {"activations", "norm", None}
    np.testing.assert_array_equal(got["activations"], values(50, 6), strict=True)
    np.testing.assert_allclose(got["norm"], np.linalg.norm(values(50, 6), axis=1), rtol=1e-6)
    assert (got["norm"].dtype, got[None]) == (np.float32, [])


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_the_type_is_kept_bit_for_bit(source, imported, suffix, dtype):
    x = (tensor(9, 4) / 7).to(getattr(torch, dtype))
    got = imported(save({"resid": x}, source / f"a{suffix}"))
    assert got["resid"].dtype.name == dtype
    assert got["resid"].tobytes() == to_numpy(x, "x").tobytes()
    np.testing.assert_allclose(got["norm"], x.float().norm(dim=1), rtol=1e-6)


def test_norms_survive_squares_that_overflow(source, imported):
    np.save(source / "a.npy", np.full((2, 4), 1e30, "f4"))
    np.testing.assert_allclose(imported(source)["norm"], [2e30, 2e30], rtol=1e-6)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pt_view_gives_its_own_values(source, imported, zipped):
    x = torch.nn.Parameter(tensor(8, 12).T[2:, ::2])
    torch.save(x, source / "a.pt", _use_new_zipfile_serialization=zipped)
    np.testing.assert_array_equal(imported(source)["activations"], x.detach())


def test_a_folder_is_read_in_natural_order_past_stray_files(source, imported, notes):
    for index, number in enumerate([1, 2, 10, 100]):
        np.save(source / f"part {number}.npy", values(5, 4, start=5 * index))
        np.save(source / f"tokens_{number}.npy", np.arange(5) + 5 * index)
    np.save(source / "part 3.npy", np.empty((0, 4), "f4"))
    np.save(source / "tokens_3.npy", np.empty(0, np.int64))
    for name in ("README.md", ".DS_Store", "._part 1.npy", "metadata.json", "Thumbs.db"):
        (source / name).write_bytes(b"\0\5\26\7")
    got = imported(source)
    np.testing.assert_array_equal(got["activations"], values(20, 4))
    assert got["token"].tolist() == list(range(20))
    assert [note.partition(": ")[2] for note in notes] == [
        "'README.md', 'Thumbs.db', 'metadata.json'"
    ]


def test_three_axes_are_sequences_unless_they_are_said_to_be_layers(source, imported, notes):
    np.save(source / "a.npy", values(4, 5, 6))
    got = imported(source)
    np.testing.assert_array_equal(got["activations"], values(20, 6))
    assert got[None] == [5, 10, 15, 20]
    assert (5 * got["doc"] + got["position"]).tolist() == list(range(20))
    assert "layers=True" in notes[0]
    got = imported(source, layers=True, overwrite=True)
    np.testing.assert_array_equal(got["activations_3"], values(4, 5, 6)[:, 3])
    assert ("activations_3_norm" in got, "doc" in got, got[None]) == (True, False, [])


def test_padding_is_dropped_on_either_side(source, imported, notes):
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    x = tensor(4, 5, 6).masked_fill(mask[..., None] == 0, torch.nan)
    tensors = {"h/0": x, "input_ids": torch.arange(20).view(4, 5), "attention_mask": mask}
    tensors |= {"label": torch.tensor([7, 8, 9, 6]), "mean": torch.zeros(6)}
    got = imported(save(tensors, source / "a.safetensors"))
    kept = np.flatnonzero(mask)
    np.testing.assert_array_equal(got["h.0"], rows_for(kept, 6))
    assert got["token"].tolist() == kept.tolist()
    assert got["doc"].tolist() == [0] * 3 + [2] * 4 + [3] * 5
    assert got["label"].tolist() == [7] * 3 + [9] * 4 + [6] * 5
    assert got["position"].tolist() == [0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 4]
    assert got[None] == [3, 7, 12]
    assert all(word in " ".join(notes) for word in ("'mean'", "8 masked", "'h/0' is stored as"))


def test_token_ids_settle_which_axes_are_rows(source, imported):
    tensors = {"z": tensor(2, 3, 4, 5), "tokens": torch.arange(6).view(2, 3)}
    got = imported(save(tensors, source / "a.pt"))
    np.testing.assert_array_equal(got["z"], values(6, 4, 5))
    assert got[None] == [3, 6]


def test_a_mask_applies_to_plain_rows_too(source, imported):
    mask = torch.arange(20) % 7 > 3
    got = imported(save({"x": tensor(20, 4), "mask": mask}, source / "a.pt"))
    np.testing.assert_array_equal(got["x"], values(20, 4)[mask])


@pytest.mark.parametrize("name", ["a.npy", "a.pt"])
def test_pickles_are_refused_without_being_run(source, imported, name):
    trap = Trap(source / "ran")
    if name == "a.npy":
        np.save(source / name, np.array([trap], object))
    else:
        torch.save({"x": tensor(2, 2), "extra": trap}, source / name)
    with pytest.raises(InvalidArgumentError, match=f"{name} holds .*pickled"):
        imported(source)
    assert not (source / "ran").exists()


@pytest.mark.parametrize("name", ["a.npy", "a.pt", "a.safetensors"])
@pytest.mark.parametrize("size", [0, 40, -9])
def test_a_file_cut_short_is_named_before_anything_is_written(source, imported, name, size):
    path = source / name
    np.save(path, values(50, 4)) if name == "a.npy" else save({"x": tensor(50, 4)}, path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises((InvalidArgumentError, StorageError), match=name):
        imported(source)
    assert not (source.parent / "out.zarr").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "found nothing to import"),
        ({"1.pt": tensor(2, 4), "2.pt": tensor(2, 5)}, r"float32\[5\].*2.pt.*float32\[4\].*1.pt"),
        ({"1.pt": tensor(2, 4), "2.pt": tensor(2, 4).half()}, "float16"),
        ({"1.pt": tensor(2, 4), "1.safetensors": {"x": tensor(2, 4)}}, "two formats"),
        ({"1.pt": tensor(2, 4), "tokens_2.pt": torch.arange(2)}, "do not pair"),
        ({"1.pt": torch.zeros(4)}, "no activations"),
        ({"1.pt": torch.zeros(0, 4)}, "no rows"),
        ({"1.pt": [tensor(2, 4)]}, "list of tensors"),
        ({"1.pt": {"x": tensor(2, 3, 4), "tokens": torch.arange(6)}}, "one for each row"),
        ({"1.pt": {"x": tensor(2, 4), "mask": torch.tensor([0, -1e9])}}, "additive"),
        ({"1.pt": {"a/b": tensor(2, 4), "a.b": tensor(2, 4)}}, "both be stored"),
    ],
)
def test_what_cannot_be_one_store_is_refused(source, imported, files, message):
    for name, content in files.items():
        save(content, source / name)
    with pytest.raises(InvalidArgumentError, match=message):
        imported(source)


def test_a_store_is_not_resumed_from_files_that_changed(source, imported):
    np.save(source / "a.npy", values(9, 4))
    imported(source)
    np.save(source / "a.npy", values(9, 4, start=1))
    os.utime(source / "a.npy", (1, 1))
    with pytest.raises(StoreExistsError, match="source_files"):
        imported(source)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_llamascopium_hooks_line_up_in_the_order_of_their_numbers(source, imported, suffix):
    attention_mask = torch.tensor([1, 1, 1, 0]).repeat(2, 3, 1)
    mask = torch.tensor([0, 1, 1, 0]).repeat(2, 3, 1)
    for index, (shard, chunk) in enumerate([(0, 0), (0, 1), (2, 0), (10, 0)]):
        tokens = 24 * index + torch.arange(24).view(2, 3, 4)
        for sign, hook in ((1, "blocks.0.in"), (-1, "blocks.0.out")):
            path = source / hook / f"shard-{shard}-chunk-{chunk:08}{suffix}"
            x = sign * tensor(2, 3, 4, 5, start=24 * index)
            save(
                {"activation": x, "tokens": tokens, "mask": mask, "attention_mask": attention_mask},
                path,
            )
            path.with_suffix(".meta.json").write_text("[]")
    got = imported(source)
    kept = np.array([row for row in range(96) if row % 4 in (1, 2)])
    np.testing.assert_array_equal(got["blocks.0.in"], rows_for(kept, 5))
    np.testing.assert_array_equal(got["blocks.0.out"], -rows_for(kept, 5))
    assert got["token"].tolist() == (4 * got["doc"] + got["position"]).tolist() == kept.tolist()
    assert "blocks.0.out_norm" in got
    path.unlink()
    with pytest.raises(InvalidArgumentError, match=f"blocks.0.out has no match.*{path.name}"):
        imported(source, overwrite=True)
    assert len(imported(source / "blocks.0.out", overwrite=True)["blocks.0.out"]) == 36


def test_activault_files_pair_by_uuid(source, imported):
    (source / "cfg.json").write_text("{}")
    for index, uuid in enumerate(["0f-11", "a3-22", "b0-33"]):
        for sign, hook in ((1, "mlp.pre"), (-1, "mlp.post")):
            path = source / hook / f"{uuid}--{5 + sign * index}_0.saved.pt"
            states = sign * tensor(2, 4, 5, start=8 * index)
            tokens = 8 * index + torch.arange(8).view(2, 4)
            save({"states": states, "input_ids": tokens, "tensor_bytes": 224}, path)
            (source / hook / "metadata.json").write_text("{}")
    got = imported(source)
    np.testing.assert_array_equal(got["mlp.pre"], values(24, 5))
    np.testing.assert_array_equal(got["mlp.post"], -values(24, 5))
    assert (got["token"].tolist(), got[None]) == (list(range(24)), [4, 8, 12, 16, 20, 24])
    save({"states": states, "input_ids": tokens + 1}, path)
    with pytest.raises(InvalidArgumentError, match="different tokens"):
        imported(source, overwrite=True)


SAEV_NAMES = [
    ("d_model", "n_examples", "content_tokens_per_example", "max_tokens_per_shard"),
    ("d_model", "n_ex", "patches_per_ex", "patches_per_shard"),
    ("d_vit", "n_imgs", "n_patches_per_img", "n_patches_per_shard"),
    ("d_vit", "n_imgs", "n_patches_per_img", "max_patches_per_shard"),
]


def write_saev(folder, names=SAEV_NAMES[0], encoding="utf-8", **changes):
    """Five examples of two layers and 1 + 3 tokens, two to a shard."""
    x = values(6, 2, 4, 3)
    for shard in range(3):
        x[2 * shard : 2 * shard + 2].tofile(folder / f"acts{shard:06}.bin")
    metadata = {"layers": [-2, 11], "cls_token": True, "ckpt": "ViT-B/16"}
    metadata["data"] = pickle.dumps(Trap(folder / "ran")).hex()
    metadata |= dict(zip(names, (3, 5, 3, 19), strict=True)) | changes
    (folder / "metadata.json").write_text(json.dumps(metadata), encoding)
    if names != SAEV_NAMES[2]:
        shards = [{"name": f"acts{n:06}.bin", names[1]: c} for n, c in enumerate([2, 2, 1])]
        (folder / "shards.json").write_text(json.dumps(shards), encoding)
    return x[:5]


@pytest.mark.parametrize(
    ("names", "encoding"),
    list(zip(SAEV_NAMES, ["utf-8", "utf-8-sig", "utf-16", "utf-8"], strict=True)),
)
def test_saev_gives_an_array_a_layer_without_the_unused_tail(source, imported, names, encoding):
    x = write_saev(source, names, encoding)
    np.arange(15, dtype=np.uint8).tofile(source / "labels.bin")
    got = imported(source)
    np.testing.assert_array_equal(got["layer_-2"], x[:, 0].reshape(20, 3))
    np.testing.assert_array_equal(got["layer_11"], x[:, 1].reshape(20, 3))
    assert got["special"].tolist() == (got["position"] == 0).tolist() == [True, 0, 0, 0] * 5
    assert got["label"].reshape(5, 4).tolist() == [[-1, n, n + 1, n + 2] for n in range(0, 15, 3)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_examples": 9}, "lists 5 of 9 examples"),
        ({"d_model": 2}, "describes shards of"),
        ({"d_model": "wide"}, "d_model .* is not a whole number"),
        ({"cls_token": None}, "cls_token"),
        ({"layers": [3, 3]}, "layers"),
    ],
)
def test_saev_metadata_that_does_not_fit_is_refused(source, imported, changes, message):
    write_saev(source, **changes)
    with pytest.raises(InvalidArgumentError, match=message):
        imported(source)


def write_saelens(folder, tokens):
    columns = {"blocks.0.hook_mlp_out": values(9, 4, 5)}
    features = {"blocks.0.hook_mlp_out": datasets.Array2D((4, 5), "float32")}
    if tokens:
        columns["token_ids"] = np.arange(36).reshape(9, 4)
        features["token_ids"] = datasets.Sequence(datasets.Value("int32"), length=4)
    cache = datasets.Dataset.from_dict(columns, datasets.Features(features))
    cache.save_to_disk(folder, num_shards=2)
    return json.loads((folder / "state.json").read_text())


@pytest.mark.parametrize("tokens", [True, False])
def test_saelens_files_are_read_in_the_listed_order(source, imported, monkeypatch, tokens):
    monkeypatch.setattr(datasets.config, "DEFAULT_MAX_BATCH_SIZE", 2)
    state = write_saelens(source, tokens)
    (source / state["_data_files"][0]["filename"]).rename(source / "z.arrow")
    state["_data_files"][0]["filename"] = "z.arrow"
    (source / "state.json").write_text(json.dumps(state))
    got = imported(source)
    np.testing.assert_array_equal(got["blocks.0.hook_mlp_out"], values(36, 5))
    assert got[None] == list(range(4, 37, 4))
    assert got["token"].tolist() == list(range(36)) if tokens else "token" not in got


def test_a_saelens_cache_must_be_whole_and_within_its_folder(source, imported):
    state = write_saelens(source, tokens=True)
    last = source / state["_data_files"][1]["filename"]
    last.write_bytes(last.read_bytes()[:-8])
    with pytest.raises(InvalidArgumentError, match=f"{last.name}.*cut short"):
        imported(source)
    (source / "state.json").write_text(json.dumps({"_data_files": [{"filename": "../a.arrow"}]}))
    with pytest.raises(InvalidArgumentError, match="not the name of a file in its folder"):
        imported(source)


def hook_files(folder):
    for sign, name in ((1, "mlp_in"), (-1, "mlp_out")):
        for part in range(2):
            np.save(folder / f"{name}_{part}.npy", sign * values(5, 4, start=5 * part))


@pytest.mark.parametrize(
    "names",
    [("mlp_in_0", "mlp_out_0"), ("layer_3", "layer_4"), ("blocks.0.hook_z", "blocks.1.hook_z")],
)
def test_files_named_after_different_hooks_are_joined_only_when_told(source, imported, names):
    for name in names:
        np.save(source / f"{name}.npy", values(5, 4))
    with pytest.raises(InvalidArgumentError, match=f"different hooks.*{names[1]}"):
        imported(source)
    assert len(imported(source, join=Join.ALL)["activations"]) == 10


@pytest.mark.parametrize("names", [("wiki", "code"), ("resid_0", "resid_1"), ("a_3_0", "a_4_0")])
def test_joining_files_that_may_be_hooks_is_noted(source, imported, notes, names):
    for name in names:
        np.save(source / f"{name}.npy", values(5, 4))
    assert len(imported(source)["activations"]) == 10
    assert f"'{names[1]}.npy'" in notes[0]


def test_files_of_different_hooks_become_arrays_side_by_side(source, imported):
    hook_files(source)
    got = imported(source, join=Join.NONE)
    np.testing.assert_array_equal(got["mlp_out_1"], -values(5, 4, start=5))
    for part in range(2):
        np.save(source / f"tokens_{part}.npy", np.arange(5) + 5 * part)
    got = imported(source, join=Join.NUMBERED, overwrite=True)
    np.testing.assert_array_equal(got["mlp_in"], values(10, 4))
    np.testing.assert_array_equal(got["mlp_out"], -values(10, 4))
    assert got["token"].tolist() == list(range(10))
    np.save(source / "mlp_out_1.npy", values(4, 4))
    with pytest.raises(InvalidArgumentError, match=r"mlp_out_1\.npy holds 4 rows"):
        imported(source, join=Join.NUMBERED)
    (source / "mlp_out_1.npy").unlink()
    with pytest.raises(InvalidArgumentError, match=r"no file of its number .* 'mlp_out'"):
        imported(source, join=Join.NUMBERED)


def test_a_tensor_with_heads_does_not_push_another_out(source, imported):
    got = imported(save({"resid": tensor(2, 3, 8), "z": tensor(2, 3, 4, 5)}, source / "a.pt"))
    np.testing.assert_array_equal(got["resid"], values(6, 8))
    np.testing.assert_array_equal(got["z"], values(6, 4, 5))


@pytest.mark.parametrize("rival", [(2, 4, 3, 3), (8, 64), (5, 4, 8)])
def test_tensors_with_other_rows_need_token_ids_or_a_choice(source, imported, notes, rival):
    tensors = {"resid": tensor(2, 3, 8), "rival": tensor(*rival)}
    if rival == (5, 4, 8):
        tensors["resid"] = tensor(2, 30, 1)
    path = save(tensors, source / "a.pt")
    wanted = tensors["resid"].flatten(0, 1)
    with pytest.raises(InvalidArgumentError, match=r"'resid' .*'rival' .*not have the same rows"):
        imported(path)
    np.testing.assert_array_equal(imported(path, arrays=["resid"])["resid"], wanted)
    save(tensors | {"tokens": torch.arange(len(wanted)).view(2, -1)}, path)
    np.testing.assert_array_equal(imported(path, overwrite=True)["resid"], wanted)
    assert "'rival'" in " ".join(notes)


@pytest.mark.parametrize(
    ("shapes", "doubtful"),
    [
        ({"x": (4, 4, 6), "tokens": (4, 4)}, "x"),
        ({"x": (2, 4, 4, 6), "tokens": (2, 4)}, "x"),
        ({"x": (6, 4, 6), "mean": (6,)}, "mean"),
        ({"x": (6, 6), "mean": (6,)}, "mean"),
        ({"x": (2, 6, 6), "pooled": (2, 6)}, "pooled"),
        ({"x": (2, 6, 6), "tokens": (2, 6), "label": (2,)}, None),
        ({"x": (1, 4, 1, 6), "tokens": (1, 4)}, None),
    ],
)
def test_axes_that_equal_sizes_leave_in_doubt_are_noted(source, imported, notes, shapes, doubtful):
    tensors = {n: torch.ones(s, dtype=int if n == "tokens" else None) for n, s in shapes.items()}
    imported(save(tensors, source / "a.pt"))
    said = [note.split("'")[1] for note in notes if "in doubt" in note]
    assert said == ([doubtful] if doubtful else [])


def test_keys_that_are_not_tensors_are_noted_or_recorded(source, imported, notes, tmp_path):
    tensors = {"x": tensor(3, 4), "tokens": torch.arange(3)}
    imported(save(tensors | {"texts": ["a"], "cfg": {"model_name": "org/m"}}, source / "a.pt"))
    assert "left out, since they are not tensors: 'texts'" in notes
    assert open_store(tmp_path / "out.zarr").provenance["tokenizer"] == "org/m"
    save_file(tensors, source / "b.safetensors", {"model": "org/m", "tokenizer": "org/t"})
    imported(source / "b.safetensors", overwrite=True)
    assert open_store(tmp_path / "out.zarr").provenance["tokenizer"] == "org/t"
    save(tensors | {"model": "org/other"}, source / "c.pt")
    (source / "b.safetensors").unlink()
    imported(source, overwrite=True)
    assert "tokenizer" not in open_store(tmp_path / "out.zarr").provenance
    assert "more than one model" in " ".join(notes)


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"1.pt": {"a.b": tensor(2, 4), "a": {"b": tensor(2, 4)}}}, {}, "named 'a.b'"),
        ({"1.pt": {"x": tensor(2, 3, 4), "x_0": tensor(2, 4)}}, {"layers": True}, "named 'x_0'"),
        ({"1.pt": {"x": tensor(2, 4), "mask": torch.tensor([0, -1])}}, {}, "additive"),
        (
            {"1.pt": {"x": tensor(2, 4), "tokens": torch.arange(2)}, "tokens_1.pt": torch.ones(2)},
            {},
            "differ in 'tokens'",
        ),
        ({"1.pt": tensor(2, 4)}, {"arrays": ["y"]}, "no tensor 'y'"),
        ({"1.pt": tensor(2, 3, 4)}, {"pad_token": 0}, "no sequences of token ids"),
        ({"1.pt": tensor(2, 3, 4)}, {"pad_left": True}, "needs the padding's id"),
        ({"chunk-00000000.pt": {"activation": tensor(2, 3, 4)}}, {"join": Join.ALL}, "out join="),
    ],
)
def test_nothing_is_replaced_or_ignored_in_silence(source, imported, files, settings, message):
    for name, content in files.items():
        save(content, source / name)
    with pytest.raises(InvalidArgumentError, match=message):
        imported(source, **settings)


def test_options_without_effect_are_noted(source, imported, notes):
    path = save({"x": tensor(2, 3, 4, 5, 6), "tokens": torch.arange(6).view(2, 3)}, source / "a.pt")
    imported(path, layers=True, join=Join.ALL, pad_token=9)
    assert [n.split("=")[0] for n in notes if "no effect" in n] == ["join", "pad_token", "layers"]


def write_llamascopium(folder, tokens, masks=("mask", "attention_mask"), **more):
    """Padding is 0 and the BOS is 1."""
    tokens = torch.tensor(tokens)
    tensors = {"activation": tensor(*tokens.shape, 7), "tokens": tokens, **more}
    return save(
        tensors | {name: (tokens > 1).int() for name in masks}, folder / "chunk-00000000.pt"
    )


@pytest.mark.parametrize("masks", [("mask", "attention_mask"), ("mask",)])
@pytest.mark.parametrize(
    ("tokens", "positions"),
    [
        ([[1, 5, 6, 0, 0], [1, 5, 1, 6, 7]], [1, 2, 1, 3, 4]),
        ([[0, 0, 1, 5, 6], [1, 5, 6, 7, 8]], [1, 2, 1, 2, 3, 4]),
        ([[0, 0, 5, 6, 7], [5, 6, 7, 8, 9]], [0, 1, 2, 0, 1, 2, 3, 4]),
    ],
)
def test_llamascopium_positions_count_a_masked_bos(source, imported, tokens, positions, masks):
    write_llamascopium(source, tokens, masks)
    got = imported(source)
    assert got["position"].tolist() == positions
    np.testing.assert_array_equal(got["source"], rows_for(np.flatnonzero(np.array(tokens) > 1), 7))


def test_padding_without_a_mask_is_noted_until_its_id_is_given(source, imported, notes):
    write_llamascopium(source, [[1, 5, 6, 7, 0], [1, 5, 0, 6, 7]], masks=())
    assert (len(imported(source)["token"]), "have no mask" in notes[0]) == (10, True)
    write_llamascopium(source, [[0, 5, 0, 0, 0], [0, 5, 0, 6, 7]], masks=())
    notes.clear()
    imported(source, overwrite=True)
    assert "token id (0) with which sequences end" in notes[0]
    got = imported(source, pad_token=0, overwrite=True)
    assert (got["token"].tolist(), got[None]) == ([0, 5, 0, 5, 0, 6, 7], [2, 7])
    write_llamascopium(source, [[0, 0, 0, 5, 6], [0, 5, 0, 6, 7]], masks=())
    imported(source, pad_token=0, overwrite=True)
    assert "pad_left=True" in " ".join(notes)
    got = imported(source, pad_token=0, pad_left=True, overwrite=True)
    assert (got["token"].tolist(), got["position"].tolist()) == (
        [5, 6, 5, 0, 6, 7],
        [0, 1, 0, 1, 2, 3],
    )


def test_hooks_whose_columns_hold_nan_line_up(source, imported):
    for hook in "ab":
        write_llamascopium(source / hook, [[1, 5, 6]], loss=torch.tensor([[torch.nan, 2, 3]]))
    assert imported(source)["loss"].tolist() == [2, 3]


@pytest.mark.parametrize("tool", ["Llamascopium", "sidecar", "Activault", "SAELens"])
def test_a_cache_names_its_tokenizer_and_its_stray_files(source, imported, notes, tmp_path, tool):
    record = {"model_name": "org/m"}
    if tool == "Llamascopium":
        write_llamascopium(source / "h", [[1, 5]], meta=[[record]])
    elif tool == "sidecar":
        path = write_llamascopium(source / "h", [[1, 5]])
        path.with_suffix(".meta.json").write_text(json.dumps([record]))
    elif tool == "Activault":
        tensors = {"states": tensor(1, 2, 4), "input_ids": torch.tensor([[1, 5]])}
        save(tensors, source / "h" / "0f--1_0.saved.pt")
        (source / "cfg.json").write_text(json.dumps({"transformer_config": record}))
    else:
        write_saelens(source, tokens=True)
        (source / "cache_activations_runner_cfg.json").write_text(json.dumps(record))
    stray = "stray.arrow" if tool == "SAELens" else "h/stray.pt"
    (source / stray).touch()
    imported(source)
    assert open_store(tmp_path / "out.zarr").provenance["tokenizer"] == "org/m"
    assert f"'{stray}'" in notes[0]


@pytest.mark.parametrize(("value", "dtype"), [(3e38, "f4"), (1e39, "f8")])
def test_a_finite_row_gets_an_infinite_norm_only_with_a_warning(source, tmp_path, value, dtype):
    np.save(source / "a.npy", np.array([[value] * 4, [1] * 4], dtype))
    task = Task(tmp_path / "out.zarr", WriteOptions(allow_nonfinite=True))
    with pytest.warns(ActfeedWarning, match="finite, but its norm overflows"):
        import_store([str(source)], task, load_torch_file, Settings())
    assert open_store(task.root).reader("norm").read_rows(0, 2).tolist() == [np.inf, 2]


@pytest.mark.parametrize("arrays", [(), ["x"]])
@pytest.mark.parametrize(
    ("name", "kept"),
    [("attention_masks", [0, 1, 3]), ("key_padding_mask", [2, 4, 5]), ("padding_mask", range(6))],
)
def test_a_mask_of_another_name_is_applied_or_noted(source, imported, notes, arrays, name, kept):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
    got = imported(save({"x": tensor(2, 3, 4), name: mask}, source / "a.pt"), arrays=arrays)
    np.testing.assert_array_equal(got["x"], rows_for(np.array(kept), 4))
    assert (name in got) == ("not applied" in " ".join(notes)) == (name == "padding_mask")


@pytest.mark.parametrize(("first", "noted"), [(5, True), (0, False)])
def test_short_padding_on_the_left_is_noted(source, imported, notes, first, noted):
    write_llamascopium(source, [[0, 5, 6, 7, 0], [first, 6, 7, 8, 9]], masks=())
    imported(source, pad_token=0)
    assert ("pad_left=True" in " ".join(notes)) == noted


def test_one_file_without_a_mask_is_noted(source, imported, notes):
    write_llamascopium(source, [[1, 5, 0]], masks=()).rename(source / "chunk-00000001.pt")
    write_llamascopium(source, [[1, 5, 0]])
    assert imported(source)["token"].tolist() == [5, 1, 5, 0]
    assert "have no mask" in " ".join(notes)


def test_a_nested_mask_is_noted(source, imported, notes):
    inputs = {"attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])}
    imported(save({"x": tensor(2, 3, 4), "inputs": inputs}, source / "a.pt"))
    assert "'inputs.attention_mask' is stored, not applied" in " ".join(notes)


@pytest.mark.parametrize("stem", ["hidden_states_", "encoder."])
def test_files_whose_numbers_may_count_layers_are_joined_with_a_note(source, imported, notes, stem):
    for number in (3, 4):
        np.save(source / f"{stem}{number}.npy", values(5, 4))
    assert (len(imported(source)["norm"]), "as one hook" in notes[0]) == (10, True)
