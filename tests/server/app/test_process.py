"""What the daemon gives back once its calls have ended."""

import subprocess
import sys


def test_the_permutations_that_ended_calls_used_are_given_back():
    code = """
import tracemalloc
import numpy as np
from actfeed_server.app.process import release_memory, tune_process
from actfeed_storage.order.permutation import Permutation
tune_process()
tracemalloc.start()
Permutation(1 << 18, 0)(np.arange(1))
print(tracemalloc.get_traced_memory()[0] >> 20)
release_memory()
print(tracemalloc.get_traced_memory()[0] >> 20)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "0"]
