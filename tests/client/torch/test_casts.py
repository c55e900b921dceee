import math

import pytest
import torch

import actfeed
from actfeed.errors import InvalidArgumentError

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture
def stored(tmp_path):
    """Writes a row of two equal values for each value."""

    def write(values, dtype="float32"):
        rows = torch.tensor(values, dtype=torch.float64)[:, None].repeat(1, 2)
        with actfeed.Writer(tmp_path / "s", allow_nonfinite=True) as writer:
            writer.append({"x": rows.to(getattr(torch, dtype))}, lengths=[1] * len(rows))
        return tmp_path / "s"

    return write


def scaled_by(scale, shift=0.0):
    return {"x": actfeed.Factors(*torch.tensor([shift, scale], dtype=torch.float64))}


@devices
@pytest.mark.parametrize(
    ("kind", "value", "options"),
    [
        ("bfloat16", 1e5, {"dtype": "float16"}),
        ("float32", -65520, {"dtype": "float16"}),
        ("float32", 3.4e38, {"dtype": "bfloat16"}),
        ("float64", 1e39, {"dtype": "float32"}),
        ("float16", 465, {"dtype": "float8_e4m3fn"}),
        ("float8_e5m2", -512, {"dtype": "float8_e4m3fn"}),
        ("float16", 61440, {"dtype": "float8_e5m2"}),
        ("float16", 1000, {"normalize": scaled_by(100)}),
        ("float8_e4m3fn", 256, {"normalize": scaled_by(2)}),
        ("float32", 1e38, {"normalize": scaled_by(10)}),
        ("float32", 3e38, {"normalize": scaled_by(0.1, -2e38)}),
        ("float64", 1e308, {"normalize": scaled_by(10)}),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(stored, kind, value, options, device):
    path = stored([1, math.nan, value], kind)
    with actfeed.Feed(path, batch_size=3, device=device, **options) as feed:
        assert feed.gather([0, 1]).float()[:, 0].isnan().tolist() == [False, True]
        for read in [lambda: feed.gather([2]), lambda: next(iter(feed))]:
            with pytest.raises(InvalidArgumentError, match=r"'x' holds .* does not fit"):
                read()


@devices
@pytest.mark.parametrize(("dtype", "value"), [("float16", 65519), ("float8_e4m3fn", 464)])
def test_rounding_and_what_was_never_finite_pass(stored, dtype, value, device):
    values = [value, -value, math.inf, -math.inf, math.nan]
    with actfeed.Feed(stored(values), dtype=dtype, shuffle=False, device=device) as feed:
        expected = torch.tensor(values, device=device).to(getattr(torch, dtype)).float()
        torch.testing.assert_close(next(iter(feed)).float()[:, 0], expected, equal_nan=True)


def test_factors_beyond_float32_still_normalise(stored):
    with actfeed.Feed(stored([0, 2.0**-140]), normalize="standardize", shuffle=False) as feed:
        assert next(iter(feed))[:, 0].tolist() == [-1, 1]


def test_factors_that_make_nan_are_an_error(stored):
    feed = actfeed.Feed(stored([1]), normalize=scaled_by(math.nan))
    with feed, pytest.raises(InvalidArgumentError, match="check the factors"):
        next(iter(feed))


@pytest.mark.parametrize("unit", ["rows", "items", "mixture"])
def test_the_error_comes_at_its_own_batch_and_a_seek_passes_it(stored, unit):
    path = stored([1e5 if row == 601 else row for row in range(800)])
    options = {"batch_size": 2, "shuffle": False, "dtype": "float16"}
    with (
        actfeed.Mixture([path], weights=[1], **options)
        if unit == "mixture"
        else actfeed.Feed(path, unit=unit, **options)
    ) as feed:
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match="holds 100000"):
                list(feed.iter_steps(400))
            assert feed.step == 300
        feed.seek(301)
        assert len(list(feed)) == 99


def test_a_partial_batch_that_is_skipped_is_no_error(stored):
    with actfeed.Feed(stored([1, 2, 1e5]), batch_size=2, shuffle=False, dtype="float16") as feed:
        assert [x[:, 0].tolist() for x in feed.iter_steps(3)] == [[1, 2]] * 3
