import subprocess
import sys

SCRIPT = """
import json, sys
import numpy as np
sys.modules["torch"] = None  # Importing it now fails.
from actfeed._core import blend
from actfeed._core.mix import open_mix
from actfeed._core.source import Ranks
from actfeed._core.steps import Steps, source_of
from actfeed._core.store import open_source

class Scaled:
    copies, expands = True, False
    def __init__(self, source):
        self.factors = source.factors["x"]
    def __call__(self, arrays, lengths):
        return (arrays[0] - self.factors.shift) * self.factors.scale

def opener(arguments, share):
    return open_source(ranks, share, **arguments).map(Scaled)

def mixture():
    pair = {"a": "acts", "b": "acts"}
    members = [{"source": pair, "where": "token < 100"}, {"source": pair}]
    shared = {"server": sys.argv[1], "normalize": "standardize"}
    source = open_mix(opener, ranks.share, members, shared, [1, 3], 40, seed=0)
    places = blend.places(source.source_ids, 2)
    joined = source.map(lambda values: blend.interleave([v["b"] for v in values], places))
    return Steps(joined, ranks, drop_last=False)

ranks = Ranks(1, 2)
with mixture() as first, mixture() as resumed:
    list(first.iter_steps(8))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    factors = source_of(first).members[0].factors["b"]["x"]
    for batch in resumed.iter_steps(5):
        stored = (batch / factors.scale + factors.shift)[:, 0].round()
        np.testing.assert_array_equal(stored, source_of(first).row_ids(resumed.step - 1)[1][20:])
    print(resumed.step, resumed.epoch)
"""


def test_the_core_zips_mixes_maps_and_resumes_without_torch(daemon):
    command = [sys.executable, "-c", SCRIPT, daemon.address]
    assert subprocess.check_output(command, text=True) == "13 1\n"
