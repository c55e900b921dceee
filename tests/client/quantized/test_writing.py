"""What a quantising writer stores, refuses and reports."""

import contextlib
import json

import ml_dtypes
import numpy as np
import pytest
import torch.distributed as dist
import zarr

import actfeed
from actfeed.errors import ActfeedWarning, InvalidArgumentError
from actfeed_storage.read.opening import open_store
from tests.quantized import LAYOUT, activations, assert_same_bits, read, served, write
from tests.ranks import run_ranks
from tests.support import run_cli

pytestmark = pytest.mark.filterwarnings("ignore:.*of its variance at 4 bits")


def facts(path):
    return {
        each["name"]: each for each in json.loads(run_cli("info", path, "--json").out)["arrays"]
    }


def stored(path):
    return zarr.open_group(path, mode="r")["x"][:]


@pytest.mark.parametrize("bits", [8, 6, 4])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1,), "f4"), ((33,), ml_dtypes.bfloat16), ((64,), "f2"), ((3, 23), "f8")],
)
def test_rows_of_any_width_come_back_as_the_formula_says(tmp_path, bits, shape, dtype):
    x, column = activations(300, shape, dtype), np.linspace(0, 1, 300)
    integers = np.arange(600).reshape(300, 2)
    path = write(tmp_path / "s", {"x": x, "column": column, "integers": integers}, bits)
    assert_same_bits(read(path), served(x, bits))
    assert_same_bits(read(path, "column"), column)
    assert_same_bits(read(path, "integers"), integers)
    values = x[0].size
    assert stored(path).shape == (300, 2 * -(-values // 32) + -(-values * bits // 8))
    assert facts(path)["x"]["bytes"] == stored(path).nbytes
    assert (
        json.loads((path / "zarr.json").read_text())["attributes"]["actfeed"]["format_version"] == 2
    )
    assert run_cli("verify", path).code == 0


@pytest.mark.parametrize("bits", [8, 4])
def test_constant_rows_and_zeros_are_exact_and_the_largest_float16_stays_finite(tmp_path, bits):
    constant, zeros = np.full((50, 40), 0.1, "f4"), np.zeros((50, 40), "f2")
    extreme = np.where(np.arange(50)[:, None] % 3, 65504, -65504).astype("f2") + zeros
    path = write(tmp_path / "s", {"x": constant, "zeros": zeros, "extreme": extreme}, bits)
    assert_same_bits(read(path), constant)
    assert_same_bits(read(path, "zeros"), zeros)
    np.testing.assert_allclose(read(path, "extreme").astype("f4"), extreme, rtol=0.3)
    assert facts(path)["x"]["quantization_error"] == 0


def test_one_row_is_its_own_centre(tmp_path):
    x = activations(1)
    assert_same_bits(read(write(tmp_path / "s", {"x": x}, 4)), x)
    assert "too few rows to tell" in run_cli("info", tmp_path / "s").out


@pytest.mark.parametrize("cuts", [[1, 2, 4095, 4096, 4097], [3000, 5000], range(0, 6000, 333)])
def test_the_bytes_do_not_depend_on_how_appends_are_cut(tmp_path, cuts):
    x = activations(6000)
    with actfeed.Writer(tmp_path / "cut", quantize=6, **LAYOUT) as writer:
        for piece in np.split(x.copy(), cuts):
            writer.append({"x": piece})
            piece[...] = 0
    assert_same_bits(stored(tmp_path / "cut"), stored(write(tmp_path / "whole", {"x": x}, 6)))
    assert_same_bits(read(tmp_path / "cut"), served(x, 6))


def _write_columns(path, cuts):
    rank = dist.get_rank()
    with actfeed.Writer(path, quantize=6, group=dist.group.WORLD, **LAYOUT) as writer:
        for rows in np.split(activations(9000), cuts):
            own = rows[:, 35 * rank : 35 * rank + 35]
            pieces = actfeed.Pieces(own, rows.shape, [(0, 35 * rank)], [(0, 0)], [own.shape])
            writer.append({"x": pieces})


def _write_both_ways(folder):
    _write_columns(folder / "whole", [])
    _write_columns(folder / "cut", [100, 3000, 8000])


def test_ranks_that_split_a_group_of_values_write_the_bytes_of_one(tmp_path):
    run_ranks(2, _write_both_ways, tmp_path)
    alone = write(tmp_path / "alone", {"x": activations(9000)}, 6)
    for name in ("whole", "cut"):
        assert_same_bits(stored(tmp_path / name), stored(alone))
        assert_same_bits(read(tmp_path / name), read(alone))
        errors = [facts(path)["x"]["quantization_error"] for path in (tmp_path / name, alone)]
        assert errors[0] == pytest.approx(errors[1], rel=0.2)


def test_an_early_commit_fixes_the_centre_and_a_later_writer_keeps_it(tmp_path):
    x = activations(900)
    with actfeed.Writer(path := tmp_path / "s", quantize=8, **LAYOUT) as writer:
        writer.append({"x": x[:250]})
        writer.commit()
        assert_same_bits(read(path), served(x[:250], 8))
        writer.append({"x": x[250:500]})
    write(path, {"x": x[500:700]}, None, "a")
    with pytest.warns(ActfeedWarning, match="quantize.* the store keeps its 8 bits"):
        write(path, {"x": x[700:]}, 4, "a")
    assert_same_bits(read(path), served(x, 8, centre_rows=250))


def test_an_exception_keeps_the_rows_that_were_waiting_for_a_centre(tmp_path):
    x = activations(90)
    with contextlib.suppress(KeyError), actfeed.Writer(tmp_path / "s", quantize=8) as writer:
        writer.append({"x": x})
        raise KeyError
    assert_same_bits(read(tmp_path / "s"), served(x, 8))


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN or inf"), (-np.inf, "NaN or inf"), (3e38, "a value beyond")],
)
def test_what_cannot_be_quantised_is_refused_and_nothing_is_lost(tmp_path, value, message):
    x = activations(20, dtype="f4")
    bad = x.copy()
    bad[7, 69] = value
    with actfeed.Writer(tmp_path / "s", quantize=8, allow_nonfinite=True) as writer:
        writer.append({"x": x})
        with pytest.raises(InvalidArgumentError, match=f"'x', row 27 holds {message}"):
            writer.append({"x": bad})
    assert_same_bits(read(tmp_path / "s"), served(x, 8))


@pytest.mark.parametrize("bits", [0, 5, 16, "8", 8.0, True])
def test_other_bits_are_refused(tmp_path, bits):
    with pytest.raises(InvalidArgumentError, match="give 8, 6 or 4"):
        actfeed.Writer(tmp_path / "s", quantize=bits)


def test_float8_is_refused_and_a_store_without_activations_warns(tmp_path):
    with pytest.raises(InvalidArgumentError, match="too narrow to quantise"):
        write(tmp_path / "s", {"x": np.ones((3, 4), ml_dtypes.float8_e4m3fn)}, 4)
    with pytest.warns(ActfeedWarning, match="quantize.*floats with two axes or more"):
        write(tmp_path / "s", {"column": np.ones(3)}, 4)


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_the_reported_loss_is_that_of_the_usual_rows(tmp_path, bits):
    x = activations(20_000, dtype="f4")
    x[::100] = activations(200, dtype="f4")[1]
    x[::100, 0] = 1e6  # Nearly all of the variance, and it is kept almost exactly.
    path = write(tmp_path / "s", {"x": x}, bits)
    usual = np.arange(len(x)) % 100 > 0
    lost = np.square(read(path) - x)[usual].mean(0).sum() / x[usual].var(0).sum()
    assert facts(path)["x"]["quantization_error"] == pytest.approx(lost, rel=0.1)
    assert f"{100 * facts(path)['x']['quantization_error']:.2g}%" in run_cli("info", path).out


def test_a_loss_above_one_percent_is_warned_of_once(tmp_path):
    x = activations(3000)

    def write_in_three_commits():
        with actfeed.Writer(tmp_path / "s", quantize=4) as writer:
            for piece in np.split(x, 3):
                writer.append({"x": piece})
                writer.commit()

    with pytest.warns(ActfeedWarning, match=r"'x' .* loses 1\.\d% .* larger quantize") as seen:
        write_in_three_commits()
    assert len(seen) == 1


@pytest.mark.parametrize("damage", ["missing", "damaged"])
def test_a_lost_centre_is_named(tmp_path, damage):
    path = write(tmp_path / "s", {"x": activations(50)}, 8)
    (centre,) = (path / "x").glob("centre-*")
    centre.unlink() if damage == "missing" else centre.write_bytes(bytes(280))
    outcome = run_cli("verify", path)
    assert outcome.code
    assert f"{centre.name} is {damage}" in "".join(outcome[1:]).replace("\n", "")


def test_import_and_convert_quantise_as_a_writer_does(tmp_path):
    x = activations(6000)
    np.save(tmp_path / "x.npy", x)
    exact, small, again = (tmp_path / name for name in ("exact", "small", "again"))
    assert run_cli("import", tmp_path / "x.npy", small, "--quantize", 6).code == 0
    name, norm = open_store(small).arrays
    assert_same_bits(read(small, name), served(x, 6))
    np.testing.assert_allclose(read(small, norm), np.linalg.norm(x.astype("f8"), axis=1), 1e-6)
    assert run_cli("convert", write(exact, {"x": x}, None), again, "--quantize", 6).code == 0
    assert_same_bits(read(again), served(x, 6))
    refused = run_cli("convert", exact, again, "--quantize", 8)
    assert refused.code
    assert "quantize" in refused.err
    assert run_cli("convert", again, tmp_path / "wide").code == 0
    assert_same_bits(stored(tmp_path / "wide"), served(x, 6))


def test_a_copy_says_what_its_sources_had_lost_already(tmp_path):
    x = activations(300, (2, 40))
    small = write(tmp_path / "small", {"x": x, "token": np.arange(300)}, 4)
    exact = write(tmp_path / "exact", {"x": x, "token": np.arange(300)}, None)
    lost = {"bits": 4, "error": facts(small)["x"]["quantization_error"]}
    cases = [
        ([small], [], "unless you give --quantize", {"x": lost}),
        ([small], ["--array", "x[1]", "--quantize", 8], "only the further loss", {"x_1": lost}),
        ([exact, small], ["--shuffle"], "'x' lost precision", [{}, {"x": lost}]),
        ([small], ["--array", "token"], None, None),
    ]
    for number, (sources, options, note, recorded) in enumerate(cases):
        said = " ".join(run_cli("convert", *sources, tmp_path / str(number), *options).err.split())
        (step,) = open_store(tmp_path / str(number)).provenance["converted"]
        assert note in said if note else "quantised" not in said
        assert step.get("source_quantization") == recorded
