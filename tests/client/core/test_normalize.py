import json

import numpy as np
import pytest
import torch
import zarr

import actfeed
from actfeed._core import factors as core_factors
from actfeed.errors import ActfeedWarning

RNG = np.random.default_rng(0)
ROWS = {
    "layer.0": (RNG.normal(3, 2, (2000, 8)) * np.arange(1, 9)).astype("f4"),
    "layer.1": RNG.normal(-1, 40, (2000, 8)).astype("f4"),
}
TRAIN = np.arange(2000) % 4 > 0
devices = pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)],
)


def append(path, scale=1):
    with actfeed.Writer(path, "a") as writer:
        scaled = {name: rows * scale for name, rows in ROWS.items()}
        writer.append({**scaled, "weight": np.full(2000, 0.3, "f4")})
    return path


@pytest.fixture
def feed(tmp_path, open_feed):
    defaults = {"source": append(tmp_path / "s"), "server": None, "arrays": "layer.0"}
    return lambda **options: open_feed(**{**defaults, **options})


@devices
@pytest.mark.parametrize("subset", [None, TRAIN])
def test_each_mode_scales_the_selected_rows_of_each_layer(feed, subset, device):
    def epoch(mode):
        options = {"arrays": {"x": list(ROWS)}, "subset": subset, "device": device}
        rows = torch.cat([batch["x"] for batch in feed(normalize=mode, **options)])
        assert rows.device.type == device
        return rows.cpu().double()

    def close(values, expected):
        np.testing.assert_allclose(values, expected, atol=1e-5)

    close(epoch("unit_mean_squared_norm").square().sum(-1).mean(0), 1)
    close(epoch("mean_norm_sqrt_d").norm(dim=-1).mean(0), 8**0.5)
    close(epoch("standardize").mean(0), 0)
    close(epoch("standardize").std(0, correction=0), 1)


@devices
def test_validation_is_scaled_as_training_is_and_columns_are_left_alone(feed, device):
    train = feed(subset=TRAIN, normalize="standardize")
    arrays = ["layer.0", "weight", "row_id"]
    held_out = feed(
        subset=~TRAIN, arrays=arrays, normalize=train.factors, dtype=torch.float16, device=device
    )
    rows = ROWS["layer.0"]
    for batch in [*held_out, held_out.gather([0, 1])]:
        expected = (rows[batch["row_id"].cpu()] - rows[TRAIN].mean(0)) / rows[TRAIN].std(0)
        np.testing.assert_allclose(batch["layer.0"].cpu(), expected, atol=3e-3)
        assert (batch["layer.0"].dtype, batch["weight"].dtype) == (torch.float16, torch.float32)
        assert (batch["weight"] == 0.3).all()
    with pytest.raises(ValueError, match=r"no Factors for array 'layer\.1'"):
        feed(arrays="layer.1", normalize=train.factors)


def test_factors_travel_in_the_state(feed, tmp_path):
    first = feed(normalize="mean_norm_sqrt_d")
    state = json.loads(json.dumps(first.state_dict()))
    assert list(state["factors"]) == ["layer.0"]
    append(tmp_path / "s", scale=10)
    resumed = feed(normalize="mean_norm_sqrt_d")
    assert resumed.factors != first.factors
    resumed.load_state_dict(state)
    assert resumed.factors == first.factors
    assert torch.equal(next(iter(resumed)), next(iter(first)))


def test_a_large_subset_is_sampled_unless_exact_moments_are_asked_for(feed, monkeypatch):
    monkeypatch.setattr(core_factors, "_EXACT_BYTES", 0)
    monkeypatch.setattr(core_factors, "_SAMPLE_ROWS", 200)
    train = feed(subset=TRAIN, normalize="standardize")
    sampled, exact = train.moments(sample=200), train.moments()
    assert (sampled.sampled, sampled.rows, exact.sampled, exact.rows) == (True, 200, False, 1500)
    np.testing.assert_allclose(exact.variance, ROWS["layer.0"][TRAIN].astype("f8").var(0))
    assert train.factors["layer.0"] == actfeed.Factors.from_moments(sampled, "standardize")
    # Another rank, which opens later, must not pick up the exact ones.
    assert feed(subset=TRAIN, normalize="standardize").factors == train.factors


@pytest.fixture
def small_is_large(monkeypatch):
    """`TRAIN` of one layer is just small enough to be exact."""
    monkeypatch.setattr(core_factors, "_EXACT_BYTES", 1500 * 32)
    monkeypatch.setattr(core_factors, "_SAMPLE_ROWS", 200)


def factors_of(feed, **options):
    return feed(normalize="standardize", **options).factors["layer.0"]


@pytest.mark.usefixtures("small_is_large")
def test_factors_do_not_depend_on_the_other_arrays(feed):
    exact = actfeed.Factors.from_moments(feed(subset=TRAIN).moments(), "standardize")
    for arrays in ["layer.0", [*ROWS, "row_id"], {"x": list(ROWS)}]:
        assert factors_of(feed, subset=TRAIN, arrays=arrays) == exact


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize(("name", "sample"), [("acts[1]", 200), ("stored[1]", None)])
def test_a_layer_is_sampled_since_the_writer_gathers_whole_arrays(feed, tmp_path, name, sample):
    rows = ROWS["layer.0"]
    with actfeed.Writer(tmp_path / "layers") as writer:
        writer.append({"acts": np.stack([rows, -rows], axis=1), "stored[1]": rows})
    layer = feed(source=tmp_path / "layers", arrays=name, normalize="standardize")
    expected = actfeed.Factors.from_moments(layer.moments(sample=sample), "standardize")
    assert layer.factors[name] == expected


@pytest.mark.usefixtures("small_is_large")
def test_a_commit_keeps_its_exact_factors_however_its_rows_are_named(feed, tmp_path):
    path, options = tmp_path / "items", {"source": tmp_path / "items"}
    with actfeed.Writer(path) as writer:
        writer.append(ROWS, lengths=[100] * 20)
        writer.commit()
        exact = factors_of(feed, **options)  # The store is not finished.
    np.testing.assert_allclose(exact.shift, ROWS["layer.0"].astype("f8").mean(0))
    for same in [
        {},
        {"subset": np.ones(2000, bool)},
        {"where": "row_id >= 0"},
        {"unit": "items"},
        {"unit": "items", "subset": np.ones(20, bool)},
    ]:
        assert factors_of(feed, **options, **same) == exact
    for _ in range(2):
        with actfeed.Writer(path, "a") as writer:
            writer.append({name: 2 * rows for name, rows in ROWS.items()}, lengths=[2000])
    assert factors_of(feed, **options, store_rows=2000) == exact
    assert factors_of(feed, **options, where="row_id < 2000") == exact
    for file in path.glob("layer.0/moments-*"):
        file.unlink()
    with pytest.warns(ActfeedWarning, match="lacks its writer's moments"):
        again = factors_of(feed, **options, store_rows=2000)
    np.testing.assert_allclose(again.scale, exact.scale, rtol=1e-12)


@pytest.mark.usefixtures("small_is_large")
def test_factors_of_another_programs_store_do_not_depend_on_the_cache(feed, tmp_path):
    path = tmp_path / "foreign.zarr"
    zarr.open_group(path, mode="w").create_array("layer.0", data=ROWS["layer.0"], chunks=(64, 8))
    before = factors_of(feed, source=path)
    assert not feed(source=path).moments().sampled
    assert factors_of(feed, source=path) == before
    with actfeed.Mixture([path], weights=[1], batch_size=8, normalize="standardize") as mixture:
        np.testing.assert_allclose(mixture.factors["layer.0"].scale, before.scale, rtol=1e-12)


def test_a_state_keeps_its_factors_over_given_ones_and_nan_equals_nan(feed):
    def given(shift):
        return {"layer.0": actfeed.Factors(torch.tensor(shift), torch.tensor(1.0))}

    assert given(np.nan) == given(np.nan) != given(1.0)
    feed(normalize=given(np.nan)).load_state_dict(feed(normalize=given(np.nan)).state_dict())
    resumed = feed(normalize=given(2.0))
    with pytest.warns(ActfeedWarning, match="other normalize factors"):
        resumed.load_state_dict(feed(normalize=given(1.0)).state_dict())
    assert resumed.factors == given(1.0)


def test_moments_take_a_column_and_explain_any_other_name(feed):
    opened = feed(arrays={"stack": list(ROWS), "row_id": "row_id"})
    assert opened.moments("weight").mean == pytest.approx(0.3)
    for name, message in [
        ("row_id", "is not stored"),
        ("stack", r"key of the batch.*layer\.0.*layer\.1"),
        ("absent", r"'absent'.*layer\.0"),
    ]:
        with pytest.raises(actfeed.Error, match=message):
            opened.moments(name)
