"""What the daemon gives back once its calls have ended."""

from actfeed_storage.order import permutation
from tests.daemons import eventually, serve
from tests.server.calls import Caller, requests_for


def test_the_permutations_that_ended_calls_used_are_given_back(store):
    kept = permutation._table.cache
    with serve({"acts": store}) as daemon, Caller(daemon.address) as caller:
        kept["used"] = permutation._table(1 << 10, 0)
        caller.ask("GetRowIds", *requests_for("acts")["GetRowIds"])
        eventually(lambda: "used" not in kept)
