import io
import json
import shutil
import zipfile

import datasets
import numpy as np
import pytest
import torch
import transformers
import zarr
from PIL import Image

import actfeed
from actfeed.errors import ActfeedWarning, Error, InvalidArgumentError, StoreExistsError
from tests.client.harvest.other_models import SMALL, TOKENS, built, dino, picture, save_pictures
from tests.support import run_cli
from tests.tiny_models import assert_same_store, hooked, read_store

LAYER = "encoder.layer.1"


def harvest(path, images, crop=True, **options):
    model, processor = dino(crop)
    options = {"hooks": f"x={LAYER}", "batch_size": 4, **options}
    actfeed.harvest(model, path, images=images, processor=processor, **options)
    return read_store(path)


def alone(images, model, processor, layer=LAYER):
    return [hooked(model, layer, **processor(images=[x], return_tensors="pt"))[0] for x in images]


def assert_forward_pass(store, images, crop=True):
    expected = alone(images, *dino(crop))
    np.testing.assert_allclose(store["x"], torch.cat(expected), atol=1e-5)
    lengths = list(map(len, expected))
    assert store["doc"].tolist() == np.repeat(range(len(images)), lengths).tolist()
    assert store["position"].tolist() == [place for n in lengths for place in range(n)]
    assert store["ends"].tolist() == np.cumsum(lengths).tolist()


@pytest.mark.parametrize("crop", [True, False])
def test_a_folder_gives_each_image_the_rows_that_it_has_alone(tmp_path, crop):
    paths = save_pictures(tmp_path / "photos", 12)
    store = harvest(tmp_path / "s", tmp_path / "photos", crop, keep_field="folder")
    assert_forward_pass(store, list(map(Image.open, paths)), crop)
    assert len(set(np.diff(store["ends"]))) == (1 if crop else 3)
    assert store.keys() == {"x", "norm", "doc", "position", "folder", "ends"}
    assert store["folder"].tolist() == (store["doc"] >= 6).tolist()
    assert json.loads((tmp_path / "s/doc/files.json").read_text()) == list(map(str, paths))
    assert set(zarr.open_group(tmp_path / "s", mode="r").array_keys()) == store.keys() - {"ends"}
    assert run_cli("verify", tmp_path / "s").code == 0


def test_files_are_read_as_a_viewer_shows_them(tmp_path):
    wide, exif = picture(0, (30, 12)), Image.Exif()
    exif[0x0112] = 6
    grey = np.asarray(wide.convert("L"))
    wide.rotate(90, expand=True).save(tmp_path / "0.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "1.png")
    wide.convert("P").save(tmp_path / "2.gif")
    wide.convert("RGBA").save(tmp_path / "3 é.PNG")
    wide.convert("CMYK").save(tmp_path / "4.tiff")
    picture(1, (1, 1)).save(tmp_path / "10.bmp")
    (tmp_path / "._0.png").write_text("macOS leaves these")
    (tmp_path / "labels.csv").write_text("a,b")
    with pytest.warns(ActfeedWarning, match="skipped 1 .*labels.csv"):
        store = harvest(tmp_path / ".s", tmp_path, crop=False)
    shown = [wide, wide.convert("L"), wide.convert("P"), wide, wide, picture(1, (1, 1))]
    assert_forward_pass(store, [image.convert("RGB") for image in shown], crop=False)


def test_lists_datasets_and_records_give_the_rows_of_the_folder(tmp_path):
    paths = save_pictures(tmp_path / "photos", 4)
    images = list(map(Image.open, paths))
    table = datasets.Dataset.from_dict({"photo": images, "label": [5, 6, 7, 8]})
    lines = [json.dumps({"photo": str(path.relative_to(tmp_path))}) for path in paths]
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    zipped = [{"bytes": None, "path": f"zip://{path.name}::{tmp_path}/a.zip"} for path in paths]
    for number, (given, options) in enumerate(
        [
            (paths, {}),
            (images, {}),
            (map(np.asarray, images), {}),
            ([path.read_bytes() for path in paths], {}),
            (zipped, {}),
            ("photo", {"documents": table.to_iterable_dataset()}),
            ("photo", {"files": tmp_path / "c.jsonl"}),
            ("photo", {"documents": table, "keep_field": "label"}),
        ]
    ):
        assert_forward_pass(store := harvest(tmp_path / str(number), given, **options), images)
    assert store["label"].tolist() == (store["doc"] + 5).tolist()


def test_the_command_takes_a_folder_or_a_datasets_field(tmp_path):
    paths = save_pictures(tmp_path / "photos", 4)
    for part in dino():
        part.save_pretrained(tmp_path / "model")
    table = datasets.Dataset.from_dict({"photo": [picture(0), None, picture(1)]})
    table.save_to_disk(tmp_path / "saved")
    command = ["harvest", tmp_path / "model", "--hook", f"x={LAYER}", "-o"]
    folders = [word for name in ("cat", "dog") for word in ("--images", tmp_path / "photos" / name)]
    assert run_cli(*command, tmp_path / "a", *folders).code == 0
    assert_forward_pass(read_store(tmp_path / "a"), list(map(Image.open, paths)))
    with pytest.warns(ActfeedWarning, match="document 1 is null"):
        actfeed.harvest(
            tmp_path / "model", tmp_path / "b", hooks=f"x={LAYER}", documents=table, images="photo"
        )
    assert set(read_store(tmp_path / "b")["doc"]) == {0, 2}
    wrong = run_cli(*command, tmp_path / "c", "--dataset", tmp_path / "saved", "--images", "image")
    assert "has no field 'image'; it has 'photo'; name the right one with --images" in wrong.err


def test_images_are_shuffled_filtered_and_given_more_hooks_as_texts_are(tmp_path):
    folder = tmp_path / "photos"
    save_pictures(folder, 12)
    whole = harvest(tmp_path / "whole", folder, False, hooks=[f"x={LAYER}", "y=embeddings"])
    options = {"crop": False, "shuffle_documents": 3, "where": "position > 0"}
    harvest(tmp_path / "s", folder, max_rows=31, **options)
    with pytest.raises(InvalidArgumentError, match="corpus and options again"):
        actfeed.harvest(dino()[0], tmp_path / "s", hooks="y=embeddings", add=True)
    harvest(tmp_path / "s", folder, hooks="y=embeddings", add=True, **options)
    store = harvest(tmp_path / "s", folder, **options)
    order = np.argsort(store["doc"], kind="stable")
    assert order.tolist() != sorted(order)
    for name in ("x", "y", "doc", "position"):
        np.testing.assert_allclose(
            store[name][order], whole[name][whole["position"] > 0], atol=1e-5
        )


def test_a_damaged_file_is_named_and_the_harvest_goes_on_once_it_is_mended(tmp_path):
    paths = save_pictures(folder := tmp_path / "photos", 12)
    harvest(tmp_path / "whole", folder, shard_rows=20)
    good = paths[9].read_bytes()
    for bad in (good[:400], b""):
        paths[9].write_bytes(bad)
        with pytest.raises(InvalidArgumentError, match=r"dog/9\.png is damaged"):
            harvest(tmp_path / "s", folder, shard_rows=20)
    paths[9].write_bytes(good)
    harvest(tmp_path / "s", shutil.move(folder, tmp_path / "moved"), shard_rows=20)
    assert_same_store(tmp_path / "s", tmp_path / "whole")


def test_other_images_or_another_processor_cannot_extend_a_store(tmp_path):
    for n in range(3):
        picture(n).save(tmp_path / f"{n}.bmp")
    paths = sorted(tmp_path.glob("*.bmp"))
    harvest(tmp_path / "s", paths[:2])
    with pytest.raises(StoreExistsError, match="processor is"):
        harvest(tmp_path / "s", paths, crop=False)
    picture(7).save(paths[0])
    with pytest.raises(StoreExistsError, match="other documents"):
        harvest(tmp_path / "s", paths)
    harvest(tmp_path / "s", [picture(0)], overwrite=True)
    assert not (tmp_path / "s/doc/files.json").exists()


def test_clip_runs_its_vision_tower_alone(tmp_path):
    vision = {**SMALL, "image_size": 12, "patch_size": 4}
    model = built("CLIPModel", text_config={**SMALL, **TOKENS}, vision_config=vision)
    processor, layer, images = dino()[1], "vision_model.encoder.layers.1", [picture(0), picture(1)]
    actfeed.harvest(model, tmp_path / "s", hooks=f"x={layer}", images=images, processor=processor)
    inputs = {**processor(images=images, return_tensors="pt"), "input_ids": torch.tensor([[5]])}
    expected = hooked(model, layer, **inputs).flatten(0, 1)
    np.testing.assert_allclose(read_store(tmp_path / "s")["x"], expected, atol=1e-5)


def test_patches_that_pad_an_image_are_not_stored(tmp_path):
    model = built("Siglip2VisionModel", **SMALL, patch_size=4, num_patches=16)
    processor = transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=16)
    layer = next(name for name, _ in model.named_modules() if name.endswith("layers.1"))
    images = [picture(0, size) for size in ((20, 20), (50, 10), (30, 20))]
    actfeed.harvest(model, tmp_path / "s", hooks=f"x={layer}", images=images, processor=processor)
    inputs = processor(images=images, return_tensors="pt")
    expected = hooked(model, layer, **inputs)[inputs["pixel_attention_mask"].bool()]
    assert len(expected) < 3 * 16
    np.testing.assert_allclose(read_store(tmp_path / "s")["x"], expected, atol=1e-5)


def test_a_convolutional_model_needs_its_feature_axis(tmp_path):
    model = built("ResNetModel", embedding_size=4, hidden_sizes=[6], depths=[1])
    job = {"hooks": "x=encoder", "images": [picture(0), picture(1)], "processor": dino()[1]}
    with pytest.raises(InvalidArgumentError, match="feature_axis=1"):
        actfeed.harvest(model, tmp_path / "s", **job)
    actfeed.harvest(model, tmp_path / "s", feature_axis=1, **job)
    inputs = job["processor"](images=job["images"], return_tensors="pt")
    expected = hooked(model, "encoder.stages.0", **inputs).movedim(1, -1).flatten(0, 2)
    np.testing.assert_allclose(read_store(tmp_path / "s")["x"], expected, atol=1e-5)


def test_the_image_on_which_the_model_fails_is_named(tmp_path):
    model, processor = dino()

    def fail(_, inputs):
        if (inputs[0].flatten(2).std(2) < 1e-4).any():
            raise ArithmeticError("flat")

    model.embeddings.register_forward_pre_hook(fail)
    images = [picture(0), Image.new("RGB", (9, 9)), picture(1)]
    with pytest.raises(InvalidArgumentError, match=r"on document 1 \(ArithmeticError: flat\)"):
        actfeed.harvest(model, tmp_path / "s", hooks=LAYER, images=images, processor=processor)


def _floats():
    Image.new("F", (9, 9)).save(file := io.BytesIO(), "TIFF")
    return file.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "nowhere"}, "there is no file nowhere"),
        ({"images": [torch.zeros(3, 9, 9)]}, "ready go in samples="),
        ({"images": [_floats()]}, "32-bit pixels"),
        ({"images": "photo", "documents": ["text"]}, "has no field 'photo'"),
        ({"images": [picture(0)], "documents": [{}]}, "names one field"),
        ({"images": [picture(0)], "audio": "a"}, "either images or audio"),
        ({"images": [picture(0)], "pack": True}, "cannot go with images"),
        ({"images": [picture(0)], "hooks": [LAYER, "embeddings.patch_embeddings"]}, "separate"),
    ],
)
def test_what_cannot_be_harvested_is_refused(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        harvest(tmp_path / "s", **options)


def test_the_frames_that_are_not_read_are_pointed_out(tmp_path):
    first = picture(0, (30, 12))
    first.save(tmp_path / "stack.tiff", save_all=True, append_images=[picture(1, (30, 12))])
    with pytest.warns(ActfeedWarning, match="stack.tiff has several frames"):
        assert_forward_pass(harvest(tmp_path / "s", [tmp_path / "stack.tiff"]), [first])
