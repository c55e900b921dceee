"""Whatever a client sends, it gets an answer or a typed error, and the daemon is left as it was."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import actfeed
from actfeed_proto.errors import Error, InvalidArgumentError, UnavailableError
from actfeed_proto.v1 import actfeed_pb2 as pb
from tests.daemons import eventually, serve
from tests.server.calls import Caller, credit, requests_for, start
from tests.support import rows_for

MEMORY = 64 << 20
EXAMPLES = int(os.environ.get("ACTFEED_TEST_EXAMPLES", 100))
GOOD = requests_for("acts")
WORDS = ["acts", "x", "token", "row_id", "x[0]", "ids", "bits", "prefix", "token > 5", "../x", "\0"]
EDGES = [0, 1, 2, 3, 7, 8, 999, 1000, 1001, 1 << 20, 1 << 31, 1 << 40, 1 << 62, 1 << 63]


def numbers(bits):
    edges = [edge for edge in EDGES if edge < 1 << bits] + [(1 << bits) - 1]
    return st.sampled_from(edges) | st.integers(0, 50)


INT64S = st.lists(numbers(64), max_size=5).map(lambda ids: np.array(ids, np.uint64).tobytes())
VALUES = {
    "TYPE_STRING": st.sampled_from(WORDS) | st.text(max_size=8) | st.just("é" * 20_000),
    "TYPE_BYTES": INT64S | st.binary(max_size=12),
    "TYPE_UINT64": numbers(64),
    "TYPE_UINT32": numbers(32),
    "TYPE_ENUM": st.integers(-1, 5),
    "TYPE_BOOL": st.booleans(),
    "TYPE_DOUBLE": st.floats(),
}


def leaves(descriptor):
    """The path to each plain field, so that a field added to the protocol is tried too."""
    for field in descriptor.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            yield (
                field.name,
                st.dictionaries(VALUES["TYPE_STRING"], VALUES["TYPE_STRING"], max_size=2),
            )
        elif field.message_type:
            yield from ((field.name, *path) for path in leaves(field.message_type))
        else:
            [values] = [v for name, v in VALUES.items() if getattr(field, name) == field.type]
            yield field.name, values


@st.composite
def mutated(draw, good, *parts):
    """`good` with a few fields changed: one that is wrong throughout would fail the first check."""
    message = type(good).FromString(good.SerializeToString())
    paths = [path for path in leaves(good.DESCRIPTOR) if not parts or path[0] in parts]
    for *parents, name, values in draw(st.lists(st.sampled_from(paths), max_size=4)):
        holder = message
        for parent in parents:
            holder = getattr(holder, parent)
            holder = holder.add() if hasattr(holder, "add") else holder
        if hasattr(getattr(holder, name), "extend"):
            getattr(holder, name).extend(draw(st.lists(values, max_size=3)))
        elif hasattr(getattr(holder, name), "update"):
            getattr(holder, name).update(draw(values))
        else:
            setattr(holder, name, draw(values))
    return message


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    path = tmp_path_factory.mktemp("items") / "acts.zarr"
    with actfeed.Writer(path, chunk_rows=64) as writer:
        ids = np.arange(1000)
        writer.append({"x": rows_for(ids), "token": ids}, lengths=[5, 45] * 20)
    with serve({"acts": path}, MEMORY) as daemon, Caller(daemon.address) as caller:
        yield caller
        eventually(lambda: not daemon.service.calls.current())
        daemon.engine.results.drop_unused(1 << 60)
        assert daemon.engine.budget.usage().reserved == 0
        assert caller.ask("Stream", *GOOD["Stream"])


def assert_answered_or_typed(caller, method, requests):
    tracemalloc.start()
    try:
        caller.ask(method, *requests)
    except Error as error:
        failure = error
    else:
        return
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEMORY
    # A bare Error is a fault of the daemon's own, and Unavailable is a crash or a hang.
    assert type(failure) is not Error
    assert not isinstance(failure, UnavailableError)
    assert "actfeed-error" in dict(failure.__cause__.trailing_metadata())


@pytest.mark.parametrize("method", [method for method in GOOD if method != "Stream"])
@settings(max_examples=EXAMPLES // 2)
@given(data=st.data())
def test_a_request_with_wild_fields(caller, method, data):
    assert_answered_or_typed(caller, method, [data.draw(mutated(GOOD[method][0]))])


@settings(max_examples=EXAMPLES)
@given(
    mutated(start(), "start") | mutated(start(ring_slots=4), "start"),
    st.lists(mutated(credit(parcels=2), "credit") | st.just(credit(slots=[0, 0])), max_size=2),
)
def test_a_stream_with_wild_fields(caller, first, credits):
    assert_answered_or_typed(caller, "Stream", [first, *credits])


@settings(max_examples=EXAMPLES)
@given(st.sampled_from([*GOOD, "ListStores"]), st.data())
def test_bytes_that_are_not_the_request(caller, method, data):
    good = st.sampled_from([r.SerializeToString() for rs in GOOD.values() for r in rs])
    cut = st.builds(lambda text, at, junk: text[:at] + junk, good, st.integers(0, 40), st.binary())
    assert_answered_or_typed(caller, method, data.draw(st.lists(good | cut, max_size=3)))


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([], "ended before its StreamRequest"),
        ([b"\xff"], "not a valid StreamRequest"),
        ([credit(parcels=1)], "first request must be its start"),
        ([start(), start("another")], "only credits"),
        ([start(), pb.StreamRequest()], "only credits"),
    ],
)
def test_a_stream_out_of_order_is_told_the_rule(caller, requests, message):
    with pytest.raises(InvalidArgumentError, match=message):
        caller.ask("Stream", *requests)
