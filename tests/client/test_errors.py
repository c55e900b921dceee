import pickle
import traceback

import pytest

import actfeed
from actfeed_proto import errors

KINDS = [kind for name, kind in vars(errors).items() if name.endswith(("Error", "Warning"))]


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_shows_and_pickles_under_its_public_name(kind):
    assert getattr(actfeed.errors, kind.__name__) is kind
    shown = traceback.format_exception_only(kind("why"))
    assert shown == [f"actfeed.errors.{kind.__name__}: why\n"]
    copy = pickle.loads(pickle.dumps(kind("why")))
    assert (type(copy), str(copy)) == (kind, "why")
