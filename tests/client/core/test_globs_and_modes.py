import numpy as np
import pytest
import torch

import actfeed
from actfeed.errors import InvalidArgumentError, MismatchError, NotFoundError
from tests.daemons import serve

RNG = np.random.default_rng(0)
OUTPUTS, INPUTS = ["h.2", "h.10"], ["h.2.input", "h.10.input"]
ROWS = {
    name: RNG.normal(place, 2 + place, (200, 4)).astype("f4")
    for place, name in enumerate(sorted(OUTPUTS + INPUTS))
}
PAIR = {"x": "h.*.input", "y": "h.*"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    path = tmp_path_factory.mktemp("layers") / "s"
    with actfeed.Writer(path) as writer:
        writer.append({**ROWS, "token": np.arange(200)})
    with serve({"acts": path}) as running:
        yield running


@pytest.fixture
def whole(open_feed):
    return lambda **options: next(iter(open_feed(batch_size=200, shuffle=False, **options)))


def stack(names):
    return np.stack([ROWS[name] for name in names], 1)


@pytest.mark.parametrize("follow", [False, True])
def test_a_glob_stacks_its_matches_in_the_order_of_their_numbers(whole, follow):
    np.testing.assert_array_equal(whole(arrays="h.*", follow=follow), stack(OUTPUTS))
    batch = whole(arrays={"one": "h.?", "all": ["h.*.input", "h.2"]}, follow=follow)
    np.testing.assert_array_equal(batch["one"], stack(["h.2"]))
    np.testing.assert_array_equal(batch["all"], stack([*INPUTS, "h.2"]))


def test_a_glob_in_a_list_gives_a_key_for_each_match(whole):
    batch = whole(arrays=["h.*", "row_id", "h.*.input[1]"])
    assert list(batch) == [*OUTPUTS, "row_id", "h.2.input[1]", "h.10.input[1]"]
    np.testing.assert_array_equal(batch["h.10"], ROWS["h.10"])
    np.testing.assert_array_equal(batch["h.2.input[1]"], ROWS["h.2.input"][:, 1])


def test_a_glob_that_matches_nothing_lists_the_arrays(open_feed):
    with pytest.raises(NotFoundError, match=r"no array matches 'h\*'.*'h\.10'"):
        open_feed(arrays="h*")


def assert_standard(rows):
    np.testing.assert_allclose(rows.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(rows.std(0, correction=0), 1, atol=1e-5)


def test_each_key_has_its_own_mode(whole):
    batch = whole(arrays=PAIR, normalize={"x": "standardize", "y": "mean_norm_sqrt_d"})
    assert_standard(batch["x"])
    np.testing.assert_allclose(batch["y"].norm(dim=-1).mean(0), 2, atol=1e-5)
    batch = whole(arrays={"t": "token", **PAIR}, normalize={"x": None, "y": "standardize"})
    np.testing.assert_array_equal(batch["x"], stack(INPUTS))
    assert_standard(batch["y"])


def test_modes_travel_in_the_state_and_in_the_factors(open_feed):
    modes = {"x": None, "y": "standardize"}
    first, resumed = (open_feed(arrays=PAIR, normalize=modes) for _ in range(2))
    given = open_feed(arrays=PAIR, normalize=first.factors)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    given.seek(1)
    swapped = open_feed(arrays=PAIR, normalize={"y": None, "x": "standardize"})
    with pytest.raises(MismatchError, match=r"h\.10: standardize"):
        swapped.load_state_dict(first.state_dict())
    expected = next(iter(first))
    for feed in (resumed, given):
        torch.testing.assert_close(next(iter(feed)), expected, rtol=0, atol=0)


def test_a_mixture_scales_each_key_by_the_moments_of_all_its_sources(daemon):
    halves = [{"source": "acts", "where": where} for where in ("token < 100", "token >= 100")]
    options = {"arrays": PAIR, "normalize": {"x": None, "y": "standardize"}, "batch_size": 200}
    with actfeed.Mixture(halves, weights=[1, 1], server=daemon.address, **options) as mixture:
        (batch,) = mixture
        np.testing.assert_array_equal(batch["x"], stack(INPUTS)[mixture.row_ids(0)[1]])
    assert_standard(batch["y"])


def test_aligned_stores_take_a_mode_or_factors_for_each_store(daemon):
    stores = {"a": "acts", "b": "acts"}
    options = {"server": daemon.address, "arrays": "h.2", "shuffle": False}
    with (
        actfeed.Aligned(stores, normalize={"a": "standardize", "b": None}, **options) as first,
        actfeed.Aligned(stores, normalize=first.factors, **options) as given,
    ):
        for (batch,) in (first, given):
            assert_standard(batch["a"])
            np.testing.assert_array_equal(batch["b"], ROWS["h.2"])


@pytest.mark.parametrize(
    ("arrays", "normalize", "message"),
    [
        (PAIR, {"x": "standardize"}, "activations under 'x', 'y'"),
        (PAIR, {"x": None, "y": None, "z": None}, "modes for 'x', 'y', 'z'"),
        (PAIR, {"x": None, "y": "unit"}, r"normalize\['y'\] must be None or one of"),
        ({"x": "h.2", "y": "h.*"}, {"x": None, "y": "standardize"}, "'h.2' both None and"),
    ],
)
def test_modes_that_do_not_fit_the_batch_are_refused(open_feed, arrays, normalize, message):
    with pytest.raises(InvalidArgumentError, match=message):
        open_feed(arrays=arrays, normalize=normalize)
