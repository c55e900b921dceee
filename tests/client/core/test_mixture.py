import contextlib
import inspect
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import actfeed
from actfeed._core import blend
from actfeed._core.store import open_source
from actfeed.errors import MismatchError
from tests.daemons import serve
from tests.support import ids_of, write_store

ARRAYS = ["x", "row_id", "source_id"]
SOURCES = [
    {"source": "acts", "where": "token < 100", "store_rows": 500},
    {"source": "acts", "subset": range(100, 400)},
    {"source": "acts", "subset": range(400, 1000), "shuffle": actfeed.Window(rows=200)},
]


@pytest.fixture
def mix(daemon):
    with contextlib.ExitStack() as stack:

        def opener(sources=SOURCES, **options):
            defaults = {"server": daemon.address, "arrays": ARRAYS, "batch_size": 50}
            options = {"weights": [0.1, 0.3, 0.6], **defaults, **options}
            return stack.enter_context(actfeed.Mixture(sources, **options))

        yield opener


def test_every_batch_has_exact_counts_and_says_where_each_row_is_from(mix):
    mixture = mix()
    assert (mixture.counts, len(mixture)) == ((5, 15, 30), 20)
    for batch in mixture.iter_steps(45):
        sources, rows = mixture.row_ids(mixture.step - 1)
        assert ids_of([batch]) == [rows.tolist()]
        assert batch["source_id"].bincount().tolist() == [5, 15, 30]
        assert torch.equal(batch["source_id"], sources)
        assert torch.equal(sources, (rows >= 100).long() + (rows >= 400))
        batch["source_id"].zero_()


def test_a_large_source_carries_on_while_a_small_one_repeats(mix):
    mixture = mix(SOURCES[::2], weights=[1, 1], batch_size=40)
    epochs = [np.concatenate(ids_of(mixture)) for _ in range(6)]
    assert (mixture.epoch, mixture.step) == (6, 30)
    assert epochs[0][::2].tolist() != epochs[1][::2].tolist()
    assert np.bincount(np.concatenate(epochs)).tolist() == [6] * 100 + [0] * 300 + [1] * 600


def test_the_order_is_pinned(mix):
    assert blend.counts([1, 1, 1], 3, 8) == (3, 3, 2)
    assert blend.source_ids([1, 2, 4]).tolist() == [2, 1, 2, 0, 2, 1, 2]
    assert mix(seed=7).row_ids(3)[1][:6].tolist() == [402, 119, 413, 400, 53, 186]


def test_one_store_given_twice_is_shuffled_twice(mix):
    _, rows = mix(["acts", "acts"], weights=[1, 1]).row_ids(0)
    assert not torch.equal(rows[::2], rows[1::2])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(300, 5000), st.data())
def test_counts_follow_the_weights_in_a_batch_and_in_any_slice(weights, size, data):
    counts = np.array(blend.counts(weights, len(weights), size))
    assert counts.sum() == size
    assert np.abs(counts - size * np.array(weights) / sum(weights)).max() < 1
    low, high = sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size))))
    found = np.bincount(blend.source_ids(counts)[low:high], minlength=len(counts))
    assert (np.abs(found - counts * (high - low) / size) <= 1 + len(counts) * counts / size).all()


@pytest.mark.parametrize(("batch_size", "world_size"), [(50, 3), (10, 7), (7, 8)])
def test_ranks_join_to_the_one_rank_batch_after_a_resume(mix, batch_size, world_size):
    whole = mix(batch_size=batch_size)
    whole.seek(len(whole) - 2)
    state, slices = json.loads(json.dumps(whole.state_dict())), []
    expected = ids_of(whole.iter_steps(4))
    for rank in range(world_size):
        with mix(batch_size=batch_size, rank=rank, world_size=world_size) as part:
            part.load_state_dict(state)
            slices.append(ids_of(part.iter_steps(4)))
            assert part.state_dict() == whole.state_dict()
    assert [np.concatenate(step).tolist() for step in zip(*slices, strict=True)] == expected


def test_an_append_does_not_disturb_a_resume(tmp_path, store, mix):
    sources = [write_store(tmp_path / "s", 200), store]
    first = mix(sources, weights=[1, 1], server=None, normalize="standardize")
    first.seek(11)
    write_store(tmp_path / "s", 300, mode="a")
    resumed = mix(sources, weights=[1, 1], server=None, normalize="standardize")
    resumed.load_state_dict(first.state_dict())
    assert (resumed.step, resumed.epoch, resumed.fingerprint) == (11, 1, first.fingerprint)
    torch.testing.assert_close(list(resumed), list(first), rtol=0, atol=0)


def test_state_of_another_mixture_is_refused_and_changes_nothing(mix, open_feed):
    mixture = mix()
    before = mixture.state_dict()
    for other, message in [
        (mix(weights=[1, 1, 1]), r"counts \[17, 17, 16\]"),
        (mix(seed=1), "source 0: .*seed"),
        (mix([*SOURCES[:2], "acts"]), "source 2: "),
        (open_feed(), "not a state of actfeed.Mixture"),
    ]:
        other.seek(5)
        with pytest.raises(actfeed.Error, match=message):
            mixture.load_state_dict(other.state_dict())
    assert mixture.state_dict() == before


def test_normalize_scales_all_sources_alike_by_the_mixtures_moments(mix):
    mixture = mix(normalize="standardize")
    batches = list(mixture)  # Every row of every source, once.
    x, rows = (torch.cat([batch[key] for batch in batches]) for key in ("x", "row_id"))
    torch.testing.assert_close(x.mean(0), torch.zeros(16), atol=1e-4, rtol=0)
    torch.testing.assert_close(x.var(0, correction=0), torch.ones(16), atol=1e-4, rtol=0)
    factors = mixture.factors["x"]
    assert torch.equal((x / factors.scale + factors.shift)[:, 0].round().long(), rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool])
def test_stores_with_other_array_names_mix_bit_for_bit(tmp_path, mix, dtype):
    data = {name: (9 * torch.rand(40, 2, 3)).floor().to(dtype) for name in "ab"}
    for name, rows in data.items():
        with actfeed.Writer(tmp_path / name) as writer:
            writer.append({name: rows})
    sources = [{"source": tmp_path / name, "arrays": name} for name in data]
    mixture = mix(sources, weights=[1, 3], server=None, arrays=None, batch_size=8)
    expected = [data["ab"[source]][row] for source, row in zip(*mixture.row_ids(0), strict=True)]
    batch = next(iter(mixture))
    assert (batch.dtype, batch.tolist()) == (dtype, [row.tolist() for row in expected])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "each of 3 sources"),
        ({"weights": [1, 0, 1]}, "positive"),
        ({"weights": [1, float("nan"), 1]}, "positive"),
        ({"weights": [1, 500, 499]}, "source 0 would get no row.*batch_size of 1000"),
        ({"batch_size": 1010}, "source 0: it must give 101 rows to each batch, but selects 100"),
        ({"sources": "acts"}, "must be a list"),
        ({"sources": ["acts", "acts", "nope"]}, "source 2: .*no store named"),
        ({"sources": ["acts", "acts", {"where": "token > 0"}]}, "names no store"),
        ({"sources": [{"source": "acts", "rank": 1}] * 3}, "'rank' cannot differ"),
        ({"sources": ["acts", "acts", {"source": "acts", "arrays": "token"}]}, "2 gives int32"),
        ({"colour": 1}, "no argument 'colour'"),
        ({"unit": "items"}, "source 0: .*has no items"),
    ],
)
def test_bad_input_is_refused(mix, options, message):
    with pytest.raises(actfeed.Error, match=message):
        mix(**options)


def test_a_source_may_be_aligned_stores(tmp_path, store, mix):
    with serve({"a": store, "b": write_store(tmp_path / "b", width=4)}) as daemon:
        pair = {"wide": "a", "narrow": "b"}
        sources = [{**source, "source": pair} for source in SOURCES]
        whole, half = (mix(sources, server=daemon.address, rank=0, world_size=n) for n in (1, 2))
        whole.seek(19)
        half.load_state_dict(whole.state_dict())
        for batch in half.iter_steps(3):
            sources, rows = whole.row_ids(half.step - 1)
            assert ids_of([batch["wide"], batch["narrow"]]) == [rows[:25].tolist()] * 2
            assert torch.equal(batch["source_id"], sources[:25])
        with pytest.raises(MismatchError, match=r"float32 \[16\].*float32 \[4\]"):
            mix(["a", "b"], weights=[1, 1], server=daemon.address)


def test_an_aligned_source_takes_its_own_match(tmp_path, store, mix):
    with serve({"a": store, "b": write_store(tmp_path / "b", width=4)}) as daemon:

        def opened(match):
            source = {"source": {"wide": "a", "narrow": "b"}, "match": match}
            return mix([source], weights=[1], server=daemon.address)

        assert opened(None).counts == opened(["token"]).counts
        with pytest.raises(MismatchError, match=r"source 0: .*not aligned"):
            opened("x")


def test_normalize_passes_over_an_aligned_store_that_gives_only_a_column(mix):
    tokens = {"source": "acts", "arrays": "token", "normalize": None}
    sources = [{"source": {"x": {"source": "acts", "arrays": "x"}, "token": tokens}}] * 2
    options = {"weights": [1, 1], "arrays": None}
    plain, scaled = mix(sources, **options), mix(sources, normalize="standardize", **options)
    before, after = next(iter(plain)), next(iter(scaled))
    assert scaled.factors["token"] == {}
    assert torch.equal(before["token"], after["token"])
    assert not torch.equal(before["x"], after["x"])


@pytest.mark.parametrize(
    ("base", "stores", "options"),
    [("Mixture", ["acts"] * 2, {"weights": [1, 1]}), ("Aligned", {"a": "acts", "b": "acts"}, {})],
)
def test_a_subclass_saves_and_loads_states_under_its_own_name(daemon, base, stores, options):
    subclass = type("Mine", (getattr(actfeed, base),), {})
    with subclass(stores, server=daemon.address, arrays="x", batch_size=10, **options) as feed:
        feed.seek(3)
        state = feed.state_dict()
        feed.seek(0)
        feed.load_state_dict(state)
        assert (state["kind"], feed.step, feed.state_dict()) == ("Mine", 3, state)


def test_a_source_has_the_defaults_of_a_feed():
    feed, core = (inspect.signature(each).parameters for each in (actfeed.Feed, open_source))
    shared = core.keys() - {"ranks", "share"}
    assert {n: core[n].default for n in shared} == {n: feed[n].default for n in shared}
