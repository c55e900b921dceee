"""`python -m benchmarks [NAME...]`: each benchmark in a process of its own, one after another."""

import subprocess
import sys

_SERVING = ("resident", "network", "cold", "gil", "ranks", "opening", "following", "mixing")
_WRITING = ("write", "bucket", "commits", "harvest")
NAMES = (*_SERVING, "weights", "quantized", "filter", *_WRITING, "sparse_conv")

for name in sys.argv[1:] or NAMES:
    print(f"\n{name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
