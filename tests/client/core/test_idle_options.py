import pytest

import actfeed
from actfeed.errors import ActfeedWarning


@pytest.mark.parametrize(
    ("name", "value", "others"),
    [
        ("dtype", "float16", {"arrays": "token"}),
        ("seed", 3, {"shuffle": False}),
        ("name", "run", {}),
        ("token", "x" * 32, {}),
        ("tls", True, {}),
    ],
)
def test_an_option_without_effect_is_named_at_the_callers_line(store, name, value, others):
    with pytest.warns(ActfeedWarning, match=f"{name}= has no effect") as seen:
        actfeed.Feed(store, **{name: value}, **others).close()
    assert [warning.filename for warning in seen] == [__file__]


def test_a_mixture_names_only_the_options_that_no_source_uses(store):
    def mix(*sources, **options):
        actfeed.Mixture(sources, weights=[1] * len(sources), batch_size=8, **options).close()

    ordered, filtered = {"source": store, "shuffle": False}, {"source": store, "where": "token > 0"}
    mix(ordered, filtered, seed=3, where="token > 1")
    with pytest.warns(ActfeedWarning, match="seed= has no effect"):
        mix(ordered, seed=3)
    with pytest.warns(ActfeedWarning, match="where= has no effect"):
        mix(filtered, where="token > 1")
    with pytest.warns(ActfeedWarning, match="where= has no effect"):
        actfeed.Aligned({"a": filtered}, where="token > 1").close()
