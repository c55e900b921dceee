import datasets
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers

import actfeed
from actfeed.errors import ActfeedWarning, InvalidArgumentError
from tests.client.harvest.other_models import RATE, SMALL, built, save_sounds, sound, whisper
from tests.tiny_models import hooked, read_store

LAYER = "model.encoder.layers.1"


def harvest(path, audio, **options):
    model, processor = whisper()
    options = {"hooks": f"x={LAYER}", **options}
    actfeed.harvest(model, path, audio=audio, processor=processor, **options)
    return read_store(path)


def heard(wave):
    """The rows of the model's own pass over each two seconds, less those of its padding."""
    model, processor = whisper()
    rows = []
    for start in range(0, len(wave), 2 * RATE):
        part = wave[start : start + 2 * RATE]
        inputs = processor(part, sampling_rate=RATE, return_tensors="pt")
        value = hooked(model, LAYER, **inputs, decoder_input_ids=torch.tensor([[1]]))
        rows.append(value[0, : -(-len(part) // 320)])
    return torch.cat(rows)


def test_whisper_hears_any_length_in_windows_and_stores_no_padding(tmp_path):
    lengths = [5000, 2 * RATE, 2 * RATE + 1, 0, 5 * RATE + 320]
    save_sounds(tmp_path / "clips", lengths)
    with pytest.warns(ActfeedWarning, match=r"3\.wav is too short"):
        store = harvest(tmp_path / "s", tmp_path / "clips", batch_size=3)
    expected = [heard(sound(n, samples)) for n, samples in enumerate(lengths) if samples]
    np.testing.assert_allclose(store["x"], torch.cat(expected), atol=1e-5)
    assert np.diff(store["ends"], prepend=0).tolist() == [16, 100, 100, 1, 100, 100, 51]
    starts = store["position"] == 0
    assert store["doc"][starts].tolist() == [0, 1, 2, 2, 4, 4, 4]
    assert store["window_start"][starts].tolist() == [0, 0, 0, 2, 0, 2, 4]


def test_a_harvest_goes_on_from_the_middle_of_a_recording(tmp_path):
    paths = save_sounds(tmp_path / "clips", [9 * RATE, 3000])
    harvest(tmp_path / "s", paths, max_rows=330, batch_size=2)
    store = harvest(tmp_path / "s", paths, batch_size=2)
    expected = torch.cat([heard(sound(0, 9 * RATE)), heard(sound(1, 3000))])
    np.testing.assert_allclose(store["x"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.WAV", 44_100, 2), ("a.flac", 8000, 1), ("a.mp3", 22_050, 2), ("a.ogg", 48_000, 1)],
)
def test_other_formats_rates_and_channels_are_converted(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, sound(0, (3 * rate + 7, channels)), rate)
    wave = soundfile.read(tmp_path / name, dtype="float32", always_2d=True)[0].mean(1)
    expected = heard(soxr.resample(wave, rate, RATE)[: len(wave) * RATE // rate])
    # A window is resampled alone, which changes a few samples at its edges.
    np.testing.assert_allclose(harvest(tmp_path / "s", tmp_path / name)["x"], expected, atol=2e-3)


def test_a_datasets_field_and_arrays_are_taken(tmp_path):
    paths = save_sounds(tmp_path / "clips", [3000, 3 * RATE])
    records = {"clip": [{"bytes": path.read_bytes(), "path": None} for path in paths]}
    table = datasets.Dataset.from_dict(records).cast_column("clip", datasets.Audio())
    waves = [sound(0, 3000), sound(1, 3 * RATE)]
    arrays = [{"array": wave, "sampling_rate": RATE} for wave in waves]
    for store in (
        harvest(tmp_path / "a", "clip", documents=table),
        harvest(tmp_path / "b", arrays),
    ):
        np.testing.assert_allclose(store["x"], torch.cat(list(map(heard, waves))), atol=1e-5)


def test_wav2vec2_is_never_given_padding_and_runs_once_for_each_length(tmp_path):
    front = {"conv_dim": [4, 4], "conv_stride": [20, 16], "conv_kernel": [40, 19]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = built("Wav2Vec2Model", **SMALL, **front, **positions)
    processor, lengths = transformers.Wav2Vec2FeatureExtractor(), [4000, 4000, 719, 30 * RATE + 900]
    save_sounds(tmp_path / "clips", lengths)
    seen, job = [], {"hooks": "x=encoder.layers.1", "audio": tmp_path / "clips"}
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape)):
        actfeed.harvest(model, tmp_path / "s", processor=processor, **job)
    assert [shape for shape in seen if shape[1] <= 4000] == [(2, 4000), (1, 719), (1, 900)]
    waves = [sound(n, samples) for n, samples in enumerate(lengths)]
    waves[3:] = np.split(waves[3], [30 * RATE])
    inputs = (processor(wave, sampling_rate=RATE, return_tensors="pt") for wave in waves)
    expected = torch.cat([hooked(model, "encoder.layers.1", **each)[0] for each in inputs])
    np.testing.assert_allclose(read_store(tmp_path / "s")["x"], expected, atol=1e-5)


def test_padding_that_no_mask_marks_is_pointed_out_and_no_audio_is_cut_off(tmp_path):
    sizes = {"max_length": 32, "num_mel_bins": 16}
    model = built("ASTModel", **SMALL, **sizes)
    job = {"hooks": "x=embeddings", "audio": save_sounds(tmp_path, [12_000])}
    with pytest.warns(ActfeedWarning, match="0.335 seconds long, and gives no mask"):
        actfeed.harvest(
            model, tmp_path / "s", processor=transformers.ASTFeatureExtractor(**sizes), **job
        )
    assert np.unique(read_store(tmp_path / "s")["window_start"]).tolist() == [0, 0.335, 0.67]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio": [b"RIFF and no more"]}, "cannot decode document 0"),
        ({"audio": [sound(0, 999)]}, "a dict with a sampling_rate"),
        ({"audio": [b""], "hooks": "model.encoder.conv2"}, "pass feature_axis=1"),
        ({"audio": [b""], "hooks": "model.decoder.layers.0"}, "name that with target_field"),
    ],
)
def test_what_cannot_be_harvested_is_refused(tmp_path, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        harvest(tmp_path / "s", **options)
